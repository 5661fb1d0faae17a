"""Replays the search as CUDA graphs. Its batch is small, so without them the GPU mostly waits for kernel launches."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

logger = logging.getLogger("darface")

WARM_UP_CALLS = 3  # Eager calls before a capture, for torch.compile and for cuDNN's algorithm selection.
CAPTURE_MODE = "thread_local"  # The loader's and NCCL's threads keep using CUDA during a capture.


class AddressTracker:
    """Tracks the addresses of a module's tensors. A graph is invalid once any of them is moved or replaced."""

    def __init__(self, module: nn.Module) -> None:
        # Holding the modules' own dicts reflects replaced tensors without a traversal of the modules at each step.
        self._tensor_dicts: list[dict[str, Any]] = []
        for submodule in module.modules():
            self._tensor_dicts += [tensors for tensors in (submodule._parameters, submodule._buffers) if tensors]

    def get_cache_key(self) -> Hashable:
        """Return a cache key that changes with any address, or with the autocast state."""
        addresses = [
            tensor.data_ptr() for tensors in self._tensor_dicts for tensor in tensors.values() if tensor is not None
        ]
        return torch.is_autocast_enabled(), tuple(addresses)


@contextmanager
def use_capture_stream() -> Iterator[torch.cuda.Stream]:
    """Wait for pending GPU work, then make a new stream current. The default stream cannot be captured."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # A graph's private memory pool cannot reuse the allocator's cached blocks.
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        try:
            yield stream
        except RuntimeError:
            _reset_generator_capture_state()
            raise


def _reset_generator_capture_state() -> None:
    """Complete a trivial capture. After a failed one, torch's CUDA generator rejects every call outside a capture."""
    counter = torch.zeros((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode=CAPTURE_MODE)
    counter.add_(1)
    graph.capture_end()


@contextmanager
def detect_host_syncs() -> Iterator[list[str]]:
    """Yield a list that, after the block, describes each line that synchronized with the GPU. It cannot be captured."""
    descriptions: list[str] = []
    original_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield descriptions
        finally:
            torch.cuda.set_sync_debug_mode(original_mode)
    for warning in caught_warnings:
        if "called a synchronizing" in str(warning.message):
            descriptions.append(f"{warning.filename}:{warning.lineno} synchronizes with the GPU")


class Replayer:
    """Calls `function(eager_callback, *tensors)`. After `WARM_UP_CALLS`, captures its kernels and replays them.

    If the function synchronizes with the host, or the capture fails, it logs a warning and stays eager.

    Args:
        function: Returns a tuple of tensors.
        eager_callback: Returns a tensor with the shape and dtype of its first argument. It may run collectives, so it
            is never captured: the graph is split at each of its calls. It runs the same number of times whether this
            rank captures, replays or runs eagerly, so the ranks need not agree on that.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], eager_callback: Callable[..., Tensor]) -> None:
        self._function = function
        self._eager_callback = eager_callback
        self._is_capture_enabled = torch.__version__ >= "2.1"  # Earlier versions lack `capture_error_mode`.
        self._reset_state(None)

    @property
    def is_replaying(self) -> bool:
        """Whether a capture exists for the current key."""
        return bool(self._segments)

    def __call__(self, key: Hashable, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Run the function. A change of the tensors' metadata or of `key`, which covers all other state, recaptures."""
        tensor_metadata = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        cache_key = (key, *tensor_metadata)
        if cache_key != self._cache_key:
            self._reset_state(cache_key)
        self._call_count += 1
        with torch.cuda.device(tensors[0].device):
            if self._is_capture_enabled and self._call_count == WARM_UP_CALLS:
                return self._call_with_sync_detection(tensors)
            if self._is_capture_enabled and self._call_count == WARM_UP_CALLS + 1:
                self._capture_segments(tensors)
            if not self._segments:
                return self._function(self._eager_callback, *tensors)
            return self._replay_segments(tensors)

    def _reset_state(self, cache_key: Hashable) -> None:
        """Discard the capture and restart the warm-up."""
        self._cache_key = cache_key
        self._call_count = 0
        self._segments: list[Callable[[], Any]] = []  # Graph replays, alternating with calls of the eager callback.
        self._static_inputs: list[Tensor] = []
        self._static_outputs: tuple[Tensor, ...] = ()

    def _disable_capture(self, reason: object) -> None:
        self._is_capture_enabled = False
        self._reset_state(self._cache_key)
        logger.warning("DArFace: the search runs without CUDA graphs, which is slower. Reason: %s", reason)

    def _call_with_sync_detection(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Run eagerly, and disable the capture if any code but the eager callback synchronizes with the host."""
        original_mode = torch.cuda.get_sync_debug_mode()

        def call_without_detection(*arguments: Tensor) -> Tensor:
            torch.cuda.set_sync_debug_mode(original_mode)
            result = self._eager_callback(*arguments)
            torch.cuda.set_sync_debug_mode("warn")
            return result

        with detect_host_syncs() as host_syncs:
            outputs = self._function(call_without_detection, *tensors)
        if host_syncs:
            self._disable_capture(host_syncs[0])
        return outputs

    def _capture_segments(self, tensors: tuple[Tensor, ...]) -> None:
        """Capture the function as a sequence of graphs that share one memory pool. No captured kernel runs yet."""
        self._static_inputs = [tensor.clone() for tensor in tensors]
        memory_pool = torch.cuda.graph_pool_handle()
        graphs: list[torch.cuda.CUDAGraph] = []

        def begin_graph() -> None:
            graph = torch.cuda.CUDAGraph()
            graphs.append(graph)
            self._segments.append(graph.replay)
            graph.capture_begin(pool=memory_pool, capture_error_mode=CAPTURE_MODE)

        def split_graph(*arguments: Tensor) -> Tensor:
            static_result = torch.empty_like(arguments[0])
            graphs[-1].capture_end()
            self._segments.append(partial(_store_result, static_result, self._eager_callback, arguments))
            begin_graph()
            return static_result

        try:
            with use_capture_stream():
                begin_graph()
                try:
                    self._static_outputs = self._function(split_graph, *self._static_inputs)
                finally:
                    graphs[-1].capture_end()
        except RuntimeError as error:
            self._disable_capture(error)

    def _replay_segments(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Replay the capture on `tensors`. The outputs are copies, because the next replay overwrites the originals."""
        for static_input, tensor in zip(self._static_inputs, tensors):
            static_input.copy_(tensor)
        for run_segment in self._segments:
            run_segment()
        return tuple(output.clone() for output in self._static_outputs)


def _store_result(destination: Tensor, function: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> None:
    destination.copy_(function(*arguments))
