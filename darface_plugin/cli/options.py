"""Options and output that several commands share."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from darface_plugin._utils.overrides import parse_value
from darface_plugin.errors import make_input_error

_MEAN_HELP = "The value that is subtracted from each pixel, in grey levels."
_STD_HELP = "The value that each pixel is then divided by."
_PREPROCESSING_DEFAULT = "from the file, or 127.5"

Config = Annotated[Path, typer.Argument(help="An arcface_torch config file, in any directory.")]
Arguments = Annotated[
    Optional[list[str]], typer.Argument(metavar="[-- ARGS]", help="Arguments for the training script.")
]
Overrides = Annotated[Optional[list[str]], typer.Option("--set", metavar="KEY=VALUE", help="Override a setting.")]
Script = Annotated[Optional[Path], typer.Option(help="The training script.", show_default="train_v2.py, or train.py")]
Host = Annotated[
    Optional[Path], typer.Option(metavar="DIR", help="The arcface_torch directory.", show_default="working directory")
]
Network = Annotated[
    Optional[str],
    typer.Option(metavar="NAME", help="The network of a weights file.", show_default="inferred from the weights"),
]
Aligned = Annotated[bool, typer.Option("--aligned", help="Skip the check that the faces are aligned.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output file even if it is unrelated.")]

# For a command with one model.
Mean = Annotated[Optional[str], typer.Option(metavar="M|R,G,B", help=_MEAN_HELP, show_default=_PREPROCESSING_DEFAULT)]
Std = Annotated[Optional[str], typer.Option(metavar="S|R,G,B", help=_STD_HELP, show_default=_PREPROCESSING_DEFAULT)]
Bgr = Annotated[bool, typer.Option("--bgr", help="Feed BGR instead of RGB.")]


def _make_per_model_option(name: str, metavar: str, description: str, default: str = _PREPROCESSING_DEFAULT) -> Any:
    help_text = f"{description} With MODEL=, for that model only. Repeatable."
    return typer.Option(name, metavar=f"[MODEL=]{metavar}", help=help_text, show_default=default)


# For a command with several models, together with `Bgr`.
ModelMeans = Annotated[Optional[list[str]], _make_per_model_option("--mean", "M", _MEAN_HELP)]
ModelStds = Annotated[Optional[list[str]], _make_per_model_option("--std", "S", _STD_HELP)]
ModelChannels = Annotated[
    Optional[list[str]], _make_per_model_option("--channels", "RGB|BGR", "The channel order.", "from the file, or RGB")
]


def parse_preprocessing(mean: Optional[str], std: Optional[str], bgr: bool) -> dict[str, Any]:
    """Parse `Mean`, `Std` and `Bgr` into the keyword arguments `mean`, `std` and `bgr` of `load_model`."""
    return {
        "mean": parse_value(mean) if mean else None,
        "std": parse_value(std) if std else None,
        "bgr": True if bgr else None,
    }


def parse_preprocessing_per_model(
    paths: Sequence[Path],
    means: Optional[list[str]],
    stds: Optional[list[str]],
    channels: Optional[list[str]],
    bgr: bool,
) -> dict[Path, dict[str, Any]]:
    """Parse the preprocessing options of a command that has several models.

    A plain value applies to every model. `MODEL=VALUE` applies to one model and takes precedence. MODEL is the model's
    path, or a unique file name, stem or parent directory name. `bgr` is the same as `--channels BGR`.

    Returns:
        For each of `paths`, the keyword arguments `mean`, `std` and `bgr` of `load_model`.

    Raises:
        DArFaceError: If a MODEL does not identify exactly one file, two values conflict, or a channel order is invalid.
    """
    channel_items = [*(channels or []), "BGR"] if bgr else channels
    mean_by_path = _assign_values("--mean", means, paths)
    std_by_path = _assign_values("--std", stds, paths)
    channel_order_by_path = _assign_values("--channels", channel_items, paths)
    options_by_path = {}
    for path in paths:
        options = parse_preprocessing(mean_by_path[path], std_by_path[path], bgr=False)
        channel_order = channel_order_by_path[path]
        if channel_order is not None:
            if channel_order.upper() not in ("RGB", "BGR"):
                raise make_input_error("--channels", "RGB or BGR", repr(channel_order), "Correct it, or leave it out.")
            options["bgr"] = channel_order.upper() == "BGR"
        options_by_path[path] = options
    return options_by_path


def _assign_values(option: str, items: Optional[list[str]], paths: Sequence[Path]) -> dict[Path, Optional[str]]:
    """Return the unparsed value of `option` for each of `paths`, or None where it has none."""
    values: dict[Optional[Path], str] = {}  # The key is a resolved path, or None for all models.
    for item in items or ():
        model_name, separator, value = (part.strip() for part in item.rpartition("="))
        if not value:
            raise make_input_error(option, "VALUE or MODEL=VALUE", repr(item), "Add the value.")
        target = _find_model(option, model_name, paths) if separator else None
        if values.setdefault(target, value).upper() != value.upper():
            received = f"{values[target]!r} and {value!r} for {model_name or 'all models'}"
            raise make_input_error(option, "one value", received, f"Name each model, as in {paths[0].name}={value}.")
    return {path: values.get(path.resolve(), values.get(None)) for path in paths}


def _find_model(option: str, model_name: str, paths: Sequence[Path]) -> Path:
    """Return the resolved path of the one model that `model_name` identifies."""
    named_path = Path(model_name).resolve()
    if any(path.resolve() == named_path for path in paths):
        return named_path
    matches = {path.resolve() for path in paths if model_name in (path.name, path.stem, path.absolute().parent.name)}
    if len(matches) != 1:
        received = f"{model_name!r}, which matches {len(matches)} models"
        remedy = f"Use one of these paths: {', '.join(map(str, paths))}."
        raise make_input_error(option, "MODEL=VALUE for one model", received, remedy)
    return matches.pop()


def print_host_device() -> None:
    """Print the type of device that a host script uses, on rank 0. Standard output is left to the script."""
    import torch

    from darface_plugin._utils import distributed

    # Querying a GPU's index or name would initialize CUDA before the script has selected its device.
    if distributed.is_main_process():
        print(f"Device: {'cuda' if torch.cuda.is_available() else 'cpu'}.", file=sys.stderr, flush=True)
