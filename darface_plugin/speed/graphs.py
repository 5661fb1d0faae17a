"""CUDA graphs for the search and for a backbone's training passes, which otherwise mostly wait for kernel launches."""

from __future__ import annotations

import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin.errors import DArFaceError
from darface_plugin.speed.recognition import (
    TORCH_CLASSES,
    has_user_hooks,
    is_plain_backward,
    is_plain_call,
    is_recognized,
)

logger = logging.getLogger("darface")

WARM_UP_CALLS = 3  # Eager calls before a capture, for torch.compile and for cuDNN's algorithm selection.
CAPTURE_MODE = "thread_local"  # The loader's and NCCL's threads keep using CUDA during a capture.
# Blocks with the same class and shapes share their compiled code, so r100 compiles as quickly as r18.
BLOCK_CLASS_NAMES = ("IBasicBlock", "DepthWise", "ConvBlock", "PReLU", "BatchNorm2d")
MIN_CACHE_SIZE = 64  # Dynamo needs one cache entry for each block shape, in both train and eval mode.
SCHEDULED_ATTRIBUTE_NAMES = ("training", "p", "momentum")  # What a loop changes in torch's own layers.

_is_in_search = ContextVar("is_in_search", default=False)


class StateTracker:
    """Tracks the state of `modules` that a graph would keep: the addresses of tensors, and Python scalars."""

    def __init__(self, *modules: nn.Module) -> None:
        self._layers = [layer for module in modules for layer in module.modules()]

    def get_cache_key(self) -> Hashable:
        """Return a cache key that changes with that state, or with the autocast state."""
        key: list[Hashable] = [torch.is_autocast_enabled()]
        for layer in self._layers:
            attributes = vars(layer)
            names = SCHEDULED_ATTRIBUTE_NAMES if type(layer) in TORCH_CLASSES else attributes
            for value in (*layer._parameters.values(), *layer._buffers.values(), *map(attributes.get, names)):
                if type(value) in (bool, int, float, str):
                    key.append(value)
                elif isinstance(value, Tensor):
                    key.append(value.data_ptr() if value.is_cuda or value.numel() != 1 else value.item())
        return tuple(key)


@contextmanager
def _mark_search() -> Iterator[None]:
    token = _is_in_search.set(True)
    try:
        yield
    finally:
        _is_in_search.reset(token)


@contextmanager
def _use_capture_stream() -> Iterator[torch.cuda.Stream]:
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
def _detect_host_syncs() -> Iterator[list[str]]:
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


def call_eagerly(template: Tensor, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Return `function(*arguments)`, which has the shape and dtype of `template`."""
    return function(*arguments)


class Replayer:
    """Calls `function(call_eagerly, *tensors)`. After `WARM_UP_CALLS`, captures its kernels and replays them.

    `function` returns a tuple of tensors, and runs its collectives through its first argument, where the graph is
    split. They run equally often whether this rank captures, replays or runs eagerly, so the ranks need not agree on
    that. If `function` synchronizes with the host, or the capture fails, it logs a warning and stays eager.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self._function = function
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
        with torch.cuda.device(tensors[0].device), _mark_search():
            if self._is_capture_enabled and self._call_count == WARM_UP_CALLS:
                return self._call_with_sync_detection(tensors)
            if self._is_capture_enabled and self._call_count == WARM_UP_CALLS + 1:
                self._capture_segments(tensors)
            if not self._segments:
                return self._function(call_eagerly, *tensors)
            return self._replay_segments(tensors)

    def _reset_state(self, cache_key: Hashable) -> None:
        """Discard the capture and restart the warm-up."""
        self._cache_key = cache_key
        self._call_count = 0
        self._segments: list[Callable[[], Any]] = []  # Graph replays, alternating with eager calls.
        self._static_inputs: list[Tensor] = []
        self._static_outputs: tuple[Tensor, ...] = ()

    def _disable_capture(self, reason: object) -> None:
        self._is_capture_enabled = False
        self._reset_state(self._cache_key)
        logger.warning("DArFace: the search runs without CUDA graphs, which is slower. Reason: %s", reason)

    def _call_with_sync_detection(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Run eagerly, and disable the capture if any code but the eager calls synchronizes with the host."""
        original_mode = torch.cuda.get_sync_debug_mode()

        def call_without_detection(template: Tensor, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
            torch.cuda.set_sync_debug_mode(original_mode)
            result = function(*arguments)
            torch.cuda.set_sync_debug_mode("warn")
            return result

        with _detect_host_syncs() as host_syncs:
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

        def split_graph(template: Tensor, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
            static_result = torch.empty_like(template)
            graphs[-1].capture_end()
            self._segments.append(lambda: static_result.copy_(function(*arguments)))
            begin_graph()
            return static_result

        try:
            with _use_capture_stream():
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


class GraphedForward:
    """A replacement for `module.forward` that replays training steps as two CUDA graphs after `WARM_UP_CALLS`.

    The first training call runs as written. If it has several backward passes or a differentiable one, all calls do.
    So do calls on the CPU, without gradients, under checkpointing, and while a layer has a hook. A second forward
    pass before the backward pass of the first runs without graphs.

    Args:
        module: Maps a batch of images to one tensor.
        compiles_blocks: Whether torch.compile fuses BatchNorm, PReLU and the sums, while `module` is recognized.

    Attributes:
        recording: The captured graphs, or None before the capture and after a failed one.
    """

    def __init__(self, module: nn.Module, compiles_blocks: bool = False) -> None:
        self._module = module
        self._compiles_blocks = compiles_blocks
        self._state = StateTracker(module)
        self._cache_key: Hashable = None
        self._call_count = 0
        self._observed_backward_passes: list[bool] | None = None  # Whether each was plain.
        self._is_capturing = False
        self._is_capture_enabled = True
        self.recording: _Recording | None = None

    def __call__(self, images: Tensor) -> Tensor:
        """Return the module's embeddings of `images`."""
        if self._is_capturing:  # The capture calls the module, which re-enters this method.
            return self._run_eagerly(images)
        if not self._is_supported_call(images):
            return self._run_original(images)
        if not self._module.training:
            return self._run_eagerly(images)
        if self._observed_backward_passes is None:
            return self._run_with_backward_observer(images)
        self._update_recording(images)
        if self._is_capture_enabled and self._call_count == WARM_UP_CALLS:
            return self._run_with_sync_detection(images)
        if self.recording is None or self.recording.is_backward_pending():
            return self._run_eagerly(images)
        return _Replay.apply(self.recording, images, *self.recording.parameters)

    def __reduce__(self) -> tuple:
        """Give a copied or unpickled module its class's own `forward`, because graphs cannot be serialized."""
        return getattr, (self._module, "forward")

    def _is_supported_call(self, images: Tensor) -> bool:
        # Other calls without gradients are validation, whose varying batch sizes would each recompile.
        if not (is_plain_call(images) and images.is_cuda and (torch.is_grad_enabled() or _is_in_search.get())):
            return False
        if self._module.training and (images.requires_grad or self._observed_backward_passes not in (None, [True])):
            return False
        return is_recognized(self._module) if self._compiles_blocks else not has_user_hooks(self._module.modules())

    def _run_original(self, images: Tensor) -> Tensor:
        return type(self._module).forward(self._module, images)

    def _run_eagerly(self, images: Tensor) -> Tensor:
        blocks = _find_blocks(self._module) if self._compiles_blocks else []
        for block in blocks:
            block.forward = MethodType(_compile_forward(type(block)), block)  # type: ignore[method-assign,arg-type]
        try:
            return self._run_original(images)
        finally:
            for block in blocks:
                del block.forward

    def _run_with_backward_observer(self, images: Tensor) -> Tensor:
        embeddings = self._run_original(images)
        if embeddings.requires_grad:
            self._call_count = 1
            self._cache_key = self._get_cache_key(images)

            def record_backward(gradient: Tensor) -> None:
                self._observed_backward_passes = [*(self._observed_backward_passes or []), is_plain_backward(gradient)]

            embeddings.register_hook(record_backward)
        return embeddings

    def _run_with_sync_detection(self, images: Tensor) -> Tensor:
        with _detect_host_syncs() as host_syncs:
            embeddings = self._run_eagerly(images)
        if host_syncs:
            self._disable_capture(host_syncs[0])
        return embeddings

    def _disable_capture(self, reason: object) -> None:
        self._is_capture_enabled = False
        logger.warning("DArFace: the backbone runs without CUDA graphs, which is slower. Reason: %s", reason)

    def _get_cache_key(self, images: Tensor) -> Hashable:
        requires_grad_flags = tuple(parameter.requires_grad for parameter in self._module.parameters())
        return self._state.get_cache_key(), requires_grad_flags, images.shape, images.dtype, images.stride()

    def _update_recording(self, images: Tensor) -> None:
        """Discard the recording if any state that it depends on has changed, and capture one after the warm-up."""
        cache_key = self._get_cache_key(images)
        if cache_key != self._cache_key:
            self._cache_key = cache_key
            self._call_count = 0
            self.recording = None
        self._call_count += 1
        if self._is_capture_enabled and self._call_count == WARM_UP_CALLS + 1:
            self._is_capturing = True
            try:
                self.recording = _Recording(self._module, images)
            except RuntimeError as error:
                self._disable_capture(error)
            finally:
                self._is_capturing = False


class _Recording:
    """The forward and backward graphs of a module, with their static input and output tensors.

    A capture runs no kernel, so it changes neither the weights nor the BatchNorm statistics.
    """

    def __init__(self, module: nn.Module, images: Tensor) -> None:
        trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.parameters = list(trainable.values())
        self.images = images.clone()
        self.forward_graph = torch.cuda.CUDAGraph()
        self.backward_graph = torch.cuda.CUDAGraph()
        self.pending_context: weakref.ref | None = None  # The autograd context of the last forward replay.
        # DDP binds the parameters' gradient accumulators to the default stream, so the capture uses aliases.
        aliases: dict[str, Tensor] = {name: nn.Parameter(parameter.detach()) for name, parameter in trainable.items()}
        with _use_capture_stream() as stream:
            with torch.cuda.graph(self.forward_graph, stream=stream, capture_error_mode=CAPTURE_MODE):
                embeddings = torch.func.functional_call(module, aliases, (self.images,))
            self.embeddings = embeddings.detach()
            self.grad_embeddings = torch.empty_like(embeddings)
            memory_pool = self.forward_graph.pool()
            with torch.cuda.graph(self.backward_graph, memory_pool, stream, capture_error_mode=CAPTURE_MODE):
                self.grad_parameters = torch.autograd.grad(embeddings, list(aliases.values()), self.grad_embeddings)

    def is_backward_pending(self) -> bool:
        """Return whether a backward pass may still need the activations of the last forward replay."""
        return self.pending_context is not None and self.pending_context() is not None


class _Replay(torch.autograd.Function):
    """Connects a recording to autograd. `parameters` are inputs only so that they receive their gradients."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, images: Tensor, *parameters: Tensor) -> Tensor:
        ctx.recording = recording
        recording.pending_context = weakref.ref(ctx)
        recording.images.copy_(images)
        recording.forward_graph.replay()
        return recording.embeddings.clone()

    @staticmethod
    def backward(ctx: Any, grad_embeddings: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        recording = ctx.recording
        ctx.recording = None
        if recording is None or not is_plain_backward(grad_embeddings):
            raise DArFaceError("After the first step, a second or differentiable backward pass needs tune=False.")
        recording.pending_context = None
        recording.grad_embeddings.copy_(grad_embeddings)
        recording.backward_graph.replay()
        # Because the recording still references these tensors, autograd copies them into `.grad` instead of reusing
        # their storage, which the next replay overwrites.
        return None, None, *recording.grad_parameters


def _find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the outermost submodules that are compiled, each once."""
    if type(module).__name__ in BLOCK_CLASS_NAMES:
        return [module]
    return list(dict.fromkeys(block for child in module.children() for block in _find_blocks(child)))


@functools.cache
def _compile_forward(block_class: Any) -> Callable[[nn.Module, Tensor], Tensor]:
    from torch._dynamo import config

    # Dynamo compiles lazily, inside the call, so its settings are patched around each call. The patch is reusable
    # but not reentrant, which is sufficient because compiled blocks are never nested.
    settings = config.patch(
        cache_size_limit=max(config.cache_size_limit, MIN_CACHE_SIZE),
        optimize_ddp=False,  # DDP can already overlap communication with computation between blocks.
        suppress_errors=True,  # Without a C compiler or Triton support, warn and run eagerly.
    )
    compiled_forward = torch.compile(lambda block, x: block_class.forward(block, x), dynamic=False)

    def forward(block: nn.Module, x: Tensor) -> Tensor:
        with settings:
            return compiled_forward(block, x)

    return forward
