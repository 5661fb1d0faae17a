"""`darface eval`."""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Callable, Optional

import typer

from darface_plugin._utils.files import check_destination, make_writable_directory
from darface_plugin.cli.options import (
    Aligned,
    Bgr,
    Host,
    ModelChannels,
    ModelMeans,
    ModelStds,
    Network,
    parse_preprocessing_per_model,
)
from darface_plugin.errors import make_input_error

if TYPE_CHECKING:
    from darface_plugin.evaluation.report import Report
    from darface_plugin.models.loading import Embed

Protocol = Callable[..., "Report"]
"""Takes `embed`, `model` and `progress`, and evaluates one model."""

DEFAULT_FOLDER_SIDES = (16,)


def evaluate(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="PyTorch weights, safetensors or ONNX.")],
    gallery: Annotated[
        Optional[Path], typer.Option(metavar="DIR", help="The enrolled faces: one subdirectory or image per identity.")
    ] = None,
    probes: Annotated[
        Optional[Path], typer.Option(metavar="DIR", help="The faces to look up: one subdirectory per identity.")
    ] = None,
    gallery_model: Annotated[
        Optional[Path],
        typer.Option(metavar="FILE", help="The model that embeds the gallery.", show_default="each MODEL"),
    ] = None,
    fpir: Annotated[
        Optional[float],
        typer.Option(
            metavar="RATE", help="The fraction of non-enrolled probes that a lookup may accept.", show_default="0.01"
        ),
    ] = None,
    tracks: Annotated[
        Optional[Path], typer.Option(metavar="DIR", help="Video tracks from darface align. Needs no labels.")
    ] = None,
    pairs: Annotated[
        Optional[list[Path]], typer.Option(metavar="FILE", help="A .bin pair set, such as lfw.bin. May be repeated.")
    ] = None,
    folder: Annotated[
        Optional[Path],
        typer.Option(metavar="DIR", help="One subdirectory per identity, or clean/ and other conditions of those."),
    ] = None,
    tinyface: Annotated[Optional[Path], typer.Option(metavar="DIR", help="TinyFace, official or aligned.")] = None,
    ijb: Annotated[Optional[Path], typer.Option(metavar="DIR", help="IJB-B or IJB-C: loose_crop/ and meta/.")] = None,
    fuse: Annotated[
        bool, typer.Option("--fuse", help="Pool each innermost directory of --probes, or each half of a track.")
    ] = False,
    robustness: Annotated[
        bool, typer.Option("--robustness", help="Add the conditions random warp and worst warp to --folder.")
    ] = False,
    warp_probes: Annotated[
        Optional[int], typer.Option(metavar="N", min=1, help="The probes that --robustness warps.", show_default="300")
    ] = None,
    network: Network = None,
    mean: ModelMeans = None,
    std: ModelStds = None,
    channels: ModelChannels = None,
    bgr: Bgr = False,
    aligned: Aligned = False,
    downsample: Annotated[
        Optional[str],
        typer.Option(
            metavar="8,16", help="Also evaluate at these sides in pixels, or none.", show_default="16 for --folder"
        ),
    ] = None,
    json: Annotated[Optional[Path], typer.Option(metavar="FILE", help="Write the results to this file.")] = None,
    plots: Annotated[Optional[Path], typer.Option(metavar="DIR", help="Write the plots here.")] = None,
    errors: Annotated[
        Optional[Path], typer.Option(metavar="DIR", help="Write each probe's best match and the worst errors here.")
    ] = None,
    host: Host = None,
) -> None:
    """Compare models on a gallery and probes, video tracks, pair sets, a directory of identities, TinyFace or IJB."""
    if (gallery or probes or gallery_model) and not (gallery and probes):
        raise make_input_error("eval", "--gallery and --probes together", "not both", "Pass both directories.")
    if not (gallery or tracks or pairs or folder or tinyface or ijb):
        expected = "--gallery, --tracks, --pairs, --folder, --tinyface or --ijb"
        raise make_input_error("eval", expected, "none of them", "Pass at least one benchmark.")
    for option, is_given, requirement, is_met in (
        ("--downsample", downsample is not None, "--pairs or --folder", pairs or folder),
        ("--fuse", fuse, "--gallery or --tracks", gallery or tracks),
        ("--errors", errors, "--gallery and --probes", gallery),
        ("--fpir", fpir is not None, "--gallery and --probes", gallery),
        ("--robustness", robustness, "--folder", folder),
        ("--warp-probes", warp_probes, "--robustness", robustness),
    ):
        if is_given and not is_met:
            raise make_input_error(option, f"{requirement} with it", "no such option", f"Add that, or omit {option}.")
    sides = parse_sides(downsample)
    model_paths = [*models, gallery_model] if gallery_model else models
    preprocessing_options = parse_preprocessing_per_model(model_paths, mean, std, channels, bgr)

    from darface_plugin.data.pairs import load_pairs
    from darface_plugin.evaluation.embedding import name_downsample_conditions
    from darface_plugin.evaluation.folder import DEFAULT_WARP_PROBE_COUNT, FaceSet, evaluate_folder
    from darface_plugin.evaluation.gallery import GallerySet, evaluate_gallery
    from darface_plugin.evaluation.ijb import IJB, evaluate_ijb
    from darface_plugin.evaluation.lookup import DEFAULT_FPIR, FPIR_VALIDATOR
    from darface_plugin.evaluation.pairs import check_pairs, evaluate_pairs
    from darface_plugin.evaluation.tinyface import TinyFace, evaluate_tinyface
    from darface_plugin.evaluation.track_set import TrackSet
    from darface_plugin.evaluation.tracks import (
        check_no_training_faces,
        check_tracks,
        evaluate_tracks,
        exclude_training_tracks,
        get_footage_records,
    )
    from darface_plugin.models import load_model

    loaded_models = {}
    for path, options in preprocessing_options.items():
        loaded_models[path] = load_model(path, network=network, host=host, **options)
        typer.echo(loaded_models[path].format_description())
    embedders: dict[str, Embed] = {name: loaded_models[path] for name, path in assign_short_names(models).items()}
    intervals = len(embedders) > 1

    # Every input and output is validated before the first image is embedded.
    name_downsample_conditions(sides or ())
    target_fpir = DEFAULT_FPIR if fpir is None else fpir
    FPIR_VALIDATOR.check("--fpir", target_fpir, "Write 0.01 for 1%.")
    footage_records = get_footage_records(loaded_models.values())
    for labelled_directory in filter(None, (gallery, probes, folder)):
        check_no_training_faces(labelled_directory, footage_records)
    protocols: list[Protocol] = []
    gallery_set = GallerySet.from_folders(gallery, probes, aligned=aligned) if gallery and probes else None
    if tracks:
        track_set = exclude_training_tracks(TrackSet.from_folder(tracks), footage_records)
        check_tracks(track_set)
        protocols.append(partial(evaluate_tracks, tracks=track_set, fuse=fuse, intervals=intervals))
    for name, path in assign_short_names(pairs or []).items():
        pair_set = load_pairs(path)
        check_pairs(pair_set, str(path))
        protocols.append(partial(evaluate_pairs, pairs=pair_set, name=name, downsample=sides or ()))
    if folder:
        face_set = FaceSet.from_folder(folder, aligned=aligned)
        folder_sides = DEFAULT_FOLDER_SIDES if sides is None else sides
        warps: dict[str, Any] = {"robustness": robustness, "warp_probes": warp_probes or DEFAULT_WARP_PROBE_COUNT}
        protocols.append(
            partial(evaluate_folder, faces=face_set, downsample=folder_sides, intervals=intervals, **warps)
        )
    if tinyface:
        protocols.append(partial(evaluate_tinyface, faces=TinyFace.from_folder(tinyface)))
    if ijb:
        protocols.append(partial(evaluate_ijb, ijb=IJB.from_folder(ijb)))
    if json:
        check_destination("--json", json, [*model_paths, *(pairs or ())])
    for option, directory in (("--plots", plots), ("--errors", errors)):
        if directory:
            _prepare_image_directory(option, directory, [gallery, probes, folder])

    error_directories = assign_error_directories(errors, list(embedders)) if errors else {}
    if gallery_set:
        enrolled = None
        if gallery_model:
            enrolled = gallery_set.embed_gallery(
                loaded_models[gallery_model], f"{gallery_model.stem}, gallery", progress=True
            )

        def evaluate_lookup(embed: "Embed", *, model: str, progress: bool) -> "Report":
            return evaluate_gallery(
                embed,
                gallery_set,
                model=model,
                enrolled=enrolled,
                fuse=fuse,
                fpir=target_fpir,
                errors_directory=error_directories.get(model),
                intervals=intervals,
                progress=progress,
            )

        protocols.insert(0, evaluate_lookup)

    report = _run_protocols(protocols, embedders, json)
    for directory in error_directories.values():
        typer.echo(f"Wrote {directory}")
    if plots:
        from darface_plugin.evaluation.plots import write_plots  # Deferred: matplotlib is slow to import.

        for path in write_plots(report.curves, plots):
            typer.echo(f"Wrote {path}")


def parse_sides(text: Optional[str]) -> Optional[list[int]]:
    """Parse the value of `--downsample`: "8,16" gives [8, 16], and "none" gives []."""
    if text is None:
        return None
    if text.lower() == "none":
        return []
    try:
        return [int(side) for side in text.replace(",", " ").split()]
    except ValueError:
        raise make_input_error("--downsample", "sides in pixels", repr(text), "Example: --downsample 8,16.") from None


def assign_short_names(paths: list[Path]) -> dict[str, Path]:
    """Name each path by its stem, or by its directory if the stem is "model". If two names clash, use full paths."""
    paths = list(dict.fromkeys(paths))
    names = []
    for path in paths:
        directory_name = Path(os.path.abspath(path)).parent.name
        names.append(directory_name if path.stem == "model" and directory_name else path.stem)
    if len(set(names)) < len(names):
        names = [str(path) for path in paths]
    return dict(zip(names, paths))


def assign_error_directories(root: Path, model_names: list[str]) -> dict[str, Path]:
    """Return one subdirectory of `root` per model. They are numbered if the sanitised names are not distinct."""
    directory_names = [re.sub(r"[^\w.-]+", "_", name).strip(".") or "model" for name in model_names]
    if len({name.casefold() for name in directory_names}) < len(directory_names):
        directory_names = [f"{number}_{name}" for number, name in enumerate(directory_names, 1)]
    return {model_name: root / name for model_name, name in zip(model_names, directory_names)}


def _prepare_image_directory(option: str, directory: Path, input_directories: list[Optional[Path]]) -> None:
    """Create an output directory for images. Inside an input directory, a later run would read them as faces."""
    for input_directory in filter(None, input_directories):
        if directory.resolve().is_relative_to(input_directory.resolve()):
            raise make_input_error(option, f"a directory outside {input_directory}", directory, "Choose another one.")
    make_writable_directory(directory)


def _run_protocols(protocols: list[Protocol], embedders: "dict[str, Embed]", json_path: Optional[Path]) -> "Report":
    """Evaluate every model on every protocol. The results so far are printed and saved even if a model fails."""
    from darface_plugin.evaluation.report import Report, create_console, summarize_seeds, table, write_json

    report = Report()
    try:
        for evaluate_model in protocols:
            for name, embed in embedders.items():
                report.extend(evaluate_model(embed, model=name, progress=True))
    finally:
        console = create_console()
        if report.rows:
            report.add_differences()
            console.print(table(report.rows))
        for note in report.notes:
            console.print(note)
        summary = summarize_seeds(report.rows)
        if any("deviation" in row for row in summary):
            console.print("\nThe mean ± standard deviation over seeds:", table(summary))
        if json_path and report.rows:
            write_json(report.rows, json_path)
            typer.echo(f"Wrote {json_path}")
    if not report.rows:
        raise make_input_error("eval", "enough pairs for one result", "too few", "Evaluate on more faces.")
    return report
