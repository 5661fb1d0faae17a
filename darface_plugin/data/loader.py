"""The training loader. It yields arcface_torch's batches, decodes them faster, and tolerates damaged images."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler, default_collate

from darface_plugin._utils.imports import import_opencv
from darface_plugin._utils.validators import check_label
from darface_plugin.data.images import read_face, to_model_input
from darface_plugin.data.source import Source
from darface_plugin.errors import DArFaceError, make_input_error

cv2 = import_opencv()

logger = logging.getLogger(__name__)

MAX_DAMAGED_SHARE = 0.01
TOLERATED_DAMAGE_COUNT = 5
"""Damaged images per epoch that are always tolerated, so that one bad file does not stop a tiny dataset."""
WORKER_TIMEOUT_SECONDS = 300
"""This must expire before the other ranks' collective does, which under NCCL takes 600 seconds."""

_MIN_DAMAGE_SAMPLE_SIZE = 10_000  # The damaged share is computed over at least this many images, or the whole epoch.
_MAX_DECODE_ATTEMPTS = 20


class EpochSampler(Sampler):
    """Yields `(index, is_mirrored)` for one rank. Both depend only on the arguments and the epoch.

    They equal arcface_torch's. There, batches go to the workers in turn, and each worker draws the flips from its own
    seed, which is the same in every epoch.

    Attributes:
        start_batch: The index of the first batch to yield. The images of earlier batches are never read.
    """

    def __init__(self, size: int, batch_size: int, rank: int, world_size: int, seed: int, num_workers: int) -> None:
        self.size = size
        self.batch_size = batch_size
        self.rank = rank
        self.world_size = world_size
        self.seed = seed
        self.generator_count = max(num_workers, 1)
        self.epoch = 0
        self.start_batch = 0

    def set_epoch(self, epoch: int) -> None:
        """Select the order of the next iteration, which then starts at its first batch.

        Args:
            epoch: The number of the epoch, from 0.
        """
        self.epoch = epoch
        self.start_batch = 0

    def __len__(self) -> int:
        return -(-self.size // self.world_size)

    def __iter__(self) -> Iterator[tuple[int, bool]]:
        order = torch.randperm(self.size, generator=_make_generator(self.seed + self.epoch), dtype=torch.int32)
        first_seed = self.seed + self.generator_count * self.rank
        flip_generators = [_make_generator(first_seed + worker_id) for worker_id in range(self.generator_count)]
        for batch_index, start in enumerate(range(0, len(self), self.batch_size)):
            stop = min(start + self.batch_size, len(self))
            # The flips of a skipped batch are drawn too, to advance the generator.
            flips = torch.rand(stop - start, generator=flip_generators[batch_index % self.generator_count]) < 0.5
            if batch_index >= self.start_batch:
                positions = (torch.arange(start, stop) * self.world_size + self.rank) % self.size
                yield from zip(order[positions].tolist(), flips.tolist())


def _make_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


class _Sample(NamedTuple):
    image: torch.Tensor | None  # None if no replacement could be decoded either.
    label: int
    image_index: int
    error: str  # Why the requested image was replaced, or "".


class _Batch(NamedTuple):
    """Errors are passed as data: a worker does not share the run's log, and its exceptions arrive as tracebacks."""

    images: torch.Tensor | None
    labels: list[int]
    image_indices: list[int]
    errors: list[str]


class _FaceDataset(Dataset):
    def __init__(self, source: Source, image_size: int) -> None:
        self.source = source
        self.image_size = image_size

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, key: tuple[int, bool]) -> _Sample:
        requested_index, is_mirrored = key
        index = requested_index
        first_error = ""
        for attempt in range(_MAX_DECODE_ATTEMPTS):
            try:
                image, label = read_face(self.source, index, self.image_size)
            except DArFaceError as error:
                first_error = first_error or str(error)
                index = random.Random(requested_index * _MAX_DECODE_ATTEMPTS + attempt).randrange(len(self))
                continue
            if is_mirrored:
                image = cv2.flip(image, 1)
            return _Sample(torch.from_numpy(image), label, index, first_error)
        return _Sample(None, 0, index, first_error)


def _collate_samples(samples: list[_Sample]) -> _Batch:
    images, labels, image_indices, errors = zip(*samples)
    stacked_images = None if any(image is None for image in images) else default_collate(list(images))
    return _Batch(stacked_images, list(labels), list(image_indices), [error for error in errors if error])


def _initialize_worker(ignored_signals: tuple[signal.Signals, ...], worker_id: int) -> None:
    cv2.setNumThreads(0)  # OpenCV's thread pool does not survive a fork.
    gc.freeze()  # Nor does an onnxruntime session's, and garbage-collecting the parent's session would hang.
    if ignored_signals:
        signal.pthread_sigmask(signal.SIG_BLOCK, ignored_signals)
        threading.Thread(target=_exit_on_parent_signal, args=(ignored_signals,), daemon=True).start()


def _exit_on_parent_signal(signals: tuple[signal.Signals, ...]) -> None:
    """Discard `signals` unless the parent sent them: DataLoader and multiprocessing stop a worker with SIGTERM."""
    parent_pid = getattr(multiprocessing.parent_process(), "pid", None)
    while signal.sigwaitinfo(signals).si_pid != parent_pid:
        pass
    os._exit(0)


class FaceLoader(DataLoader):
    """Yields shuffled, randomly mirrored batches: float32 images (N, 3, size, size) in [-1, 1] and int64 labels (N,).

    Call `loader.sampler.set_epoch(epoch)` before each epoch. A damaged image is logged and replaced by another image,
    with that image's label.

    Args:
        source: The dataset, as `open_source` returns it.
        batch_size: The number of images per batch, on this rank. An incomplete last batch is dropped.
        num_classes: The number of classes. Every label must be in [0, `num_classes`).
        device: The device that the batches are copied to.
        rank: The rank of this process.
        world_size: The number of ranks that share the dataset.
        seed: The seed of the order and the flips. It must be equal on all ranks.
        num_workers: The number of decoding processes. With 0, the calling process decodes.
        size: The side of the images, in pixels.
        multiprocessing_context: The start method of the workers, such as "fork".

    Attributes:
        worker_ignored_signals: Signals that the workers survive, on Linux. A job scheduler signals every process of a
            job, and a dead worker would raise an error in the training process before that could save a checkpoint.

    Raises:
        DArFaceError: If `rank`, `num_workers` or `batch_size` is out of range. During iteration, if a label is out of
            range or more than 1% of the images are damaged.
    """

    sampler: EpochSampler

    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        num_classes: int,
        device: torch.device | str = "cpu",
        rank: int = 0,
        world_size: int = 1,
        seed: int = 2048,
        num_workers: int = 2,
        size: int = 112,
        multiprocessing_context: str | None = None,
    ) -> None:
        if not 0 <= rank < world_size:
            remedy = "Pass this process's rank and the world size."
            raise make_input_error("rank", f"0 to {world_size - 1}", rank, remedy)
        if num_workers < 0:
            raise make_input_error("num_workers", "0 or more", num_workers, "Use 0 to decode in the main process.")
        sampler = EpochSampler(len(source), batch_size, rank, world_size, seed, num_workers)
        if not 0 < batch_size <= len(sampler):
            expected = f"1 to {len(sampler):,}, one rank's share of the {len(source):,} images"
            raise make_input_error("batch_size", expected, batch_size, "Change batch_size or add images.")
        self.source = source
        self.num_classes = num_classes
        self.device = torch.device(device)
        self.worker_ignored_signals: tuple[signal.Signals, ...] = ()
        self._logged_errors: set[str] = set()
        super().__init__(
            _FaceDataset(source, size),
            batch_size,
            sampler=sampler,
            num_workers=num_workers,
            collate_fn=_collate_samples,
            pin_memory=self.device.type == "cuda",
            drop_last=True,
            timeout=WORKER_TIMEOUT_SECONDS if num_workers else 0,
            multiprocessing_context=multiprocessing_context,
        )

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:  # type: ignore[override]
        batches = self._validate_batches(self._start_workers())
        if self.device.type == "cuda":
            batches = _prefetch_batches(batches, self.device)
        return ((to_model_input(images.to(self.device)), labels.to(self.device)) for images, labels in batches)

    def _start_workers(self) -> Iterable[_Batch]:
        self.worker_init_fn = partial(_initialize_worker, self.worker_ignored_signals)
        if not self.worker_ignored_signals:
            return super().__iter__()
        # The workers inherit the signal mask, which protects them until `_initialize_worker` has run.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.worker_ignored_signals)
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def _validate_batches(self, batches: Iterable[_Batch]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Log the damaged images of each batch.

        Yields:
            The uint8 images and the labels.

        Raises:
            DArFaceError: If too many images are damaged, or a label is out of range.
        """
        image_count = 0
        damaged_count = 0
        for batch in batches:
            image_count += len(batch.labels)
            damaged_count += len(batch.errors)
            for error in batch.errors:
                if error not in self._logged_errors:
                    self._logged_errors.add(error)
                    logger.warning("Training on another image in place of %s", error)
            sample_size = max(image_count, min(len(self.sampler), _MIN_DAMAGE_SAMPLE_SIZE))
            if batch.images is None or damaged_count > max(TOLERATED_DAMAGE_COUNT, MAX_DAMAGED_SHARE * sample_size):
                expected = f"at most {MAX_DAMAGED_SHARE:.0%} of them damaged"
                received = f"{damaged_count:,} in the first {image_count:,}"
                remedy = f"Repair or remove those named in the log, such as {batch.errors[-1]}"
                raise make_input_error("Training images", expected, received, remedy)
            for label, image_index in zip(batch.labels, batch.image_indices):
                if not 0 <= label < self.num_classes:
                    check_label(self.source.name(image_index), label, self.num_classes)
            yield batch.images, torch.tensor(batch.labels, pin_memory=self.pin_memory)


def _prefetch_batches(
    batches: Iterator[tuple[torch.Tensor, torch.Tensor]], device: torch.device
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Copy each batch to the GPU on a separate stream, while the previous batch is in use.

    Yields:
        The images and the labels, on `device`.
    """
    copy_stream = torch.cuda.Stream(device)

    def start_copy() -> list[torch.Tensor]:
        batch = next(batches, ())
        with torch.cuda.stream(copy_stream):
            return [tensor.to(device, non_blocking=True) for tensor in batch]

    next_batch = start_copy()
    while next_batch:
        images, labels = next_batch
        compute_stream = torch.cuda.current_stream(device)
        compute_stream.wait_stream(copy_stream)
        # Otherwise the allocator could give their memory to the next copy while the step still reads it.
        images.record_stream(compute_stream)
        labels.record_stream(compute_stream)
        next_batch = start_copy()
        yield images, labels
