"""`darface align`."""

import contextlib
from pathlib import Path
from typing import Annotated, Optional

import typer

from darface_plugin.alignment import DEFAULT_FRAMES_PER_TRACK, AlignmentOptions
from darface_plugin.errors import make_input_error


def _parse_aspect_ratio(text: str) -> float:
    width, _, height = text.replace("/", ":").partition(":")
    with contextlib.suppress(ValueError, ZeroDivisionError):
        ratio = float(width) / float(height or 1)
        if 0.25 <= ratio <= 4:
            return ratio
    raise make_input_error("--aspect-ratio", "WIDTH:HEIGHT from 1:4 to 4:1", repr(text), "Most cameras have 16:9.")


def align(
    source: Annotated[Path, typer.Argument(help="A directory of photos and videos, flat or nested, or one file.")],
    out: Annotated[Path, typer.Argument(help="The output directory, for 112 x 112 PNG files and a manifest.")],
    detector: Annotated[
        Optional[Path],
        typer.Option(metavar="FILE", help="An SCRFD detector in ONNX format.", show_default="from insightface's packs"),
    ] = None,
    all_faces: Annotated[
        bool, typer.Option("--all-faces", help="Write every face of a photo, not only the largest.")
    ] = False,
    keep_all: Annotated[
        bool, typer.Option("--keep-all", help="Write the centre crop of a photo with no face.")
    ] = False,
    frames_per_track: Annotated[
        int, typer.Option(metavar="N", min=1, help="The maximum number of frames to write for each track.")
    ] = DEFAULT_FRAMES_PER_TRACK,
    detection_size: Annotated[
        Optional[int],
        typer.Option(
            metavar="PIXELS",
            min=128,
            max=8192,
            help="The longer side of the detector's input. A larger size finds smaller faces and takes longer.",
            show_default="640 for video, up to 4096 for photos",
        ),
    ] = None,
    aspect_ratio: Annotated[
        Optional[str],
        typer.Option(metavar="W:H", help="The shape of video frames, such as 16:9.", show_default="as declared"),
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete OUT/.replaced, and the tracks of videos that are gone.")
    ] = False,
) -> None:
    """Detect and align the faces of photos and videos. The faces of a video are grouped into tracks."""
    from darface_plugin.alignment.pipeline import align_source
    from darface_plugin.data.folders import CONTACT_SHEET

    ratio = None if aspect_ratio is None else _parse_aspect_ratio(aspect_ratio)
    options = AlignmentOptions(all_faces, keep_all, frames_per_track, detection_size, ratio, prune)
    summary = align_source(source, out, detector, options)
    for line in summary.lines:
        typer.echo(line.encode("utf-8", "backslashreplace").decode())
    if not summary.output_count:
        remedy = "See the failures above. For small faces in large frames, pass a larger --detection-size."
        raise make_input_error(str(source), "photos or videos with faces", "none", remedy)
    typer.echo(f"Check the alignment in {out / CONTACT_SHEET}.")
