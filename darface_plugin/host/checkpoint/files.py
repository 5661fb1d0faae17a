"""The files in a run's output directory, and the protocol by which all ranks replace their checkpoints atomically.

Each rank first writes a pending file, `checkpoint_gpu_R.pt.epochE` or `checkpoint_gpu_R.pt.epochE_imageN`. When all
ranks have done so, rank 0 renames its own. That rename is the commit point: before it the old set of files is complete,
and after it the new set is. Then the other ranks rename theirs. A resumed run completes any interrupted renames.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from darface_plugin._utils import distributed
from darface_plugin._utils.files import atomic_write
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.heads.adapter import HeadAdapter
from darface_plugin.models.tensor_files import load_without_code
from darface_plugin.models.weights import read_weights
from darface_plugin.plugin.batch_norm import count_trained_batches

STATE_KEY = "darface"
"""The checkpoint entry that holds everything that this package adds to the host's state."""

FORMAT_VERSION = 3
"""The version of the STATE_KEY entry. Every release must read every earlier version.

Version 2 added `record` and `anchor`. Version 3 added `plugin` and `epoch_image_count`.
"""

MODEL_FILE = "model.pt"
RESOLVED_CONFIG_FILE = "resolved_config.json"
RESTART_REMEDY = "Restore the files from a backup, or start in another directory with --set init_from=model.pt."
HOST_CHECKPOINT_KEYS = {"epoch", "global_step", "state_dict_backbone", "state_dict_softmax_fc", "state_optimizer"}

_CHECKPOINT_PREFIX = "checkpoint_gpu_"
_WEIGHTS_SUFFIXES = {".pt", ".pth", ".ckpt", ".tar", ".safetensors"}


class Progress(NamedTuple):
    """How far a run had trained when it wrote a checkpoint. It identifies the files that belong to one save."""

    epoch: int
    """The number of finished epochs."""
    image_count: int = 0
    """The number of images of the next epoch that were trained on, over all ranks."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> Progress:
        """Read the progress of a checkpoint of any format, including the host's own."""
        return cls(checkpoint["epoch"], checkpoint.get(STATE_KEY, {}).get("epoch_image_count", 0))

    @property
    def pending_suffix(self) -> str:
        """The suffix of this save's files until they are committed."""
        return f".epoch{self.epoch}_image{self.image_count}" if self.image_count else f".epoch{self.epoch}"

    def __str__(self) -> str:
        return f"epoch {self.epoch} and {self.image_count:,} images" if self.image_count else f"epoch {self.epoch}"


def get_checkpoint_path(output_directory: Path, rank: int) -> Path:
    """Return the path of the checkpoint of `rank`."""
    return output_directory / f"{_CHECKPOINT_PREFIX}{rank}.pt"


def list_checkpoints(output_directory: Path) -> dict[int, Path]:
    """Return the committed checkpoint files, by rank."""
    paths = {}
    for path in output_directory.glob(f"{_CHECKPOINT_PREFIX}*.pt"):
        rank = path.stem.removeprefix(_CHECKPOINT_PREFIX)
        if rank.isdigit():
            paths[int(rank)] = path
    return paths


def has_saved_state(output_directory: Path, init_from: object) -> bool:
    """Return whether the directory holds a checkpoint, or weights other than `model.pt` and `init_from`.

    A fork may save under any name. Subdirectories are searched only if a run has used the directory.
    """
    if list_checkpoints(output_directory):
        return True
    paths = list(output_directory.glob("*"))
    if any((output_directory / name).exists() for name in (RESOLVED_CONFIG_FILE, "training.log")):
        paths += output_directory.glob("*/*")
    excluded_paths = {(output_directory / MODEL_FILE).resolve(), Path(str(init_from)).resolve()}
    return any(path.suffix.lower() in _WEIGHTS_SUFFIXES and path.resolve() not in excluded_paths for path in paths)


def check_resume_is_lossless(output_directory: Path, num_epoch: int) -> None:
    """Raise a DArFaceError if resuming would overwrite a `model.pt` that is newer than the checkpoint."""
    checkpoint_path = get_checkpoint_path(output_directory, 0)
    model_path = output_directory / MODEL_FILE
    checkpoint = read_checkpoint(checkpoint_path)
    progress = Progress.from_checkpoint(checkpoint)
    started_epoch_count = progress.epoch + (progress.image_count > 0)
    if started_epoch_count > num_epoch:
        expected = f"at least the {started_epoch_count} epochs that the checkpoint has trained"
        raise make_input_error("num_epoch", expected, num_epoch, "Increase it.")
    try:
        model_weights = read_weights(model_path)
    except DArFaceError:  # The file is missing, or the unmodified host was killed while writing it.
        return

    checkpoint_weights = checkpoint["state_dict_backbone"]
    tensor_pairs = zip(model_weights.values(), checkpoint_weights.values())
    if len(model_weights) == len(checkpoint_weights) and all(torch.equal(*pair) for pair in tensor_pairs):
        return
    if checkpoint_batch_count := count_trained_batches(checkpoint_weights):
        is_model_older = count_trained_batches(model_weights) < checkpoint_batch_count
    else:
        is_model_older = model_path.stat().st_mtime < checkpoint_path.stat().st_mtime
    if not is_model_older:
        raise make_input_error(
            str(model_path),
            f"the model of {checkpoint_path.name}",
            "a newer or unrelated model, which would be overwritten",
            f"To continue from it, start a new run with --set init_from={model_path}. "
            f"To continue from the checkpoint, move it out of {output_directory}.",
        )


def lock_output_directory(output_directory: Path) -> IO[bytes]:
    """Lock the directory until the returned file is closed, and delete the temporary files of an interrupted save."""
    import fcntl

    output_directory.mkdir(parents=True, exist_ok=True)
    lock_file = (output_directory / ".lock").open("ab")
    try:
        # Unlike flock, lockf is not inherited by loader workers, which can outlive a killed run.
        fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # Any other error means a file system without locks.
            lock_file.close()
            received = f"{output_directory}, which is in use by another run"
            remedy = "Wait for that run to end, or choose another directory with --set output=DIR."
            raise make_input_error("output", "an unused directory", received, remedy) from None
    for prefix in (MODEL_FILE, _CHECKPOINT_PREFIX):
        for temporary_path in output_directory.glob(f".{prefix}*.tmp"):
            temporary_path.unlink()
    return lock_file


def write_checkpoint(checkpoint: dict[str, Any], output_directory: Path) -> None:
    """Replace the checkpoints of all ranks atomically. Every rank must call this."""
    rank = distributed.get_rank()
    final_path = get_checkpoint_path(output_directory, rank)
    pending_path = final_path.with_name(final_path.name + Progress.from_checkpoint(checkpoint).pending_suffix)
    write_error = None
    try:
        with atomic_write(pending_path) as file:
            torch.save(checkpoint, file)
    except DArFaceError as error:
        write_error = error
    if distributed.all_reduce_max(write_error is not None):
        pending_path.unlink(missing_ok=True)
        raise write_error or DArFaceError("Another rank could not write its checkpoint. The previous one is unchanged.")

    if rank == 0:
        os.replace(pending_path, final_path)
    distributed.wait_for_all_ranks()
    if rank > 0:
        os.replace(pending_path, final_path)

    # A run that was killed during its very first save leaves pending files that no resume cleans up.
    for stale_path in output_directory.glob(f"{final_path.name}.epoch*"):
        stale_path.unlink()
    if rank == 0:
        for shard_rank, path in list_checkpoints(output_directory).items():
            if shard_rank >= distributed.get_world_size():
                path.unlink()  # A shard of a run on more ranks. Its classes are now in the other files.


def complete_pending_save(output_directory: Path, committed: Progress) -> None:
    """Rename the pending files of the `committed` save, and delete all others. Every rank must call this."""
    for pending_path in list(output_directory.glob(f"{_CHECKPOINT_PREFIX}*.pt.epoch*")):
        with contextlib.suppress(FileNotFoundError):  # Another rank has already handled the file.
            if pending_path.suffix == committed.pending_suffix:
                os.replace(pending_path, pending_path.with_suffix(""))
            else:
                pending_path.unlink()
    distributed.wait_for_all_ranks()


def read_checkpoint(path: Path, *, tensors: bool = True) -> dict[str, Any]:
    """Read one rank's checkpoint onto the CPU without executing code. With `tensors=False`, only shapes are read."""
    try:
        checkpoint, foreign_names = load_without_code(path, tensors=tensors)
    except Exception as error:  # A corrupt pickle can raise almost any exception type.
        received = "a damaged file" if path.exists() else "no such file"
        raise make_input_error(str(path), "a checkpoint", received, RESTART_REMEDY) from error
    if foreign_names:
        received = f"a file that holds other objects, such as {foreign_names[0]}"
        raise make_input_error(str(path), "a checkpoint", received, RESTART_REMEDY)
    if not isinstance(checkpoint, dict) or not HOST_CHECKPOINT_KEYS.issubset(checkpoint):
        expected = f"a checkpoint with {', '.join(sorted(HOST_CHECKPOINT_KEYS))}"
        raise make_input_error(str(path), expected, "other content", RESTART_REMEDY)
    version = checkpoint.get(STATE_KEY, {}).get("format", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise make_input_error(str(path), f"format {FORMAT_VERSION} or older", version, "Upgrade darface-plugin.")
    return checkpoint


class Shard(NamedTuple):
    """The checkpoint for one rank."""

    checkpoint: dict[str, Any]
    is_resharded: bool
    """Whether it was assembled from the files of a different number of ranks."""


def read_shard(output_directory: Path, head: Any, num_classes: int) -> Shard:
    """Read the checkpoint for this rank's `head`. Every rank must call this.

    If the number of ranks is unchanged, each rank reads only its own file, so no shared file system is needed.
    """
    path = get_checkpoint_path(output_directory, distributed.get_rank())
    checkpoint = read_checkpoint(path) if distributed.get_rank() == 0 else None
    own_progress = Progress(-1, -1) if checkpoint is None else Progress.from_checkpoint(checkpoint)
    progress = Progress(*map(distributed.all_reduce_max, own_progress))  # That of rank 0, on every rank.
    complete_pending_save(output_directory, progress)
    if checkpoint is None and path.exists():
        checkpoint = read_checkpoint(path)

    if not hasattr(head, "class_start") or len(HeadAdapter(head).matrix) != head.num_local:
        # The head is not sharded by class, so every rank can use rank 0's.
        if checkpoint is None:
            return Shard(read_checkpoint(get_checkpoint_path(output_directory, 0)), is_resharded=True)
        return Shard(checkpoint, is_resharded=False)

    class_range = range(head.class_start, head.class_start + head.num_local)
    is_mismatched = (
        checkpoint is None
        or Progress.from_checkpoint(checkpoint) != progress
        or len(_get_centres(checkpoint)) != len(class_range)
    )
    needs_resharding = distributed.all_reduce_max(is_mismatched)
    if checkpoint is not None and not needs_resharding:
        return Shard(checkpoint, is_resharded=False)
    del checkpoint  # Frees its memory before the other files are read.
    return Shard(_reshard_checkpoint(output_directory, progress, class_range, num_classes), is_resharded=True)


def _get_centres(checkpoint: dict[str, Any]) -> torch.Tensor:
    return checkpoint["state_dict_softmax_fc"]["weight"]


def _find_per_class_tensors(checkpoint: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Return the dict and key of each tensor with one row per class: the centres and their optimizer state."""
    optimizer_state = checkpoint["state_optimizer"]
    head_parameter_ids = optimizer_state["param_groups"][-1]["params"]  # The host puts the head's group last.
    states = [checkpoint["state_dict_softmax_fc"]]
    states += [optimizer_state["state"].get(parameter_id, {}) for parameter_id in head_parameter_ids]
    shape = _get_centres(checkpoint).shape
    locations = []
    for state in states:
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == shape:
                locations.append((state, key))
    return locations


def _reshard_checkpoint(
    output_directory: Path, progress: Progress, class_range: range, num_classes: int
) -> dict[str, Any]:
    """Read the files one at a time and keep the rows of `class_range`. All other state is rank 0's, as in model.pt."""
    slices_by_file: list[list[torch.Tensor]] = []
    class_count = 0
    merged: dict[str, Any] = {}
    while class_count < num_classes:
        path = get_checkpoint_path(output_directory, len(slices_by_file))
        if not path.exists():
            break
        checkpoint = read_checkpoint(path)
        file_progress = Progress.from_checkpoint(checkpoint)
        if file_progress != progress:
            raise make_input_error(str(path), f"{progress}, like rank 0's file", file_progress, RESTART_REMEDY)
        merged = merged or checkpoint
        rows = slice(max(class_range.start - class_count, 0), max(class_range.stop - class_count, 0))
        slices_by_file.append([state[key][rows].clone() for state, key in _find_per_class_tensors(checkpoint)])
        class_count += len(_get_centres(checkpoint))

    if class_count != num_classes:
        received = f"{class_count} in {len(slices_by_file)} files"
        remedy = "Resume with the num_classes of that run, and with all of its checkpoint files in this directory."
        raise make_input_error(f"Checkpoints in {output_directory}", f"{num_classes} classes", received, remedy)
    for (state, key), slices in zip(_find_per_class_tensors(merged), zip(*slices_by_file)):
        state[key] = torch.cat(slices)
    return merged
