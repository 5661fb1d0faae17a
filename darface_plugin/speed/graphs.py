"""CUDA graphs for the search and for a backbone's training passes, which otherwise mostly wait for kernel launches."""

from __future__ import annotations

import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin.errors import DArFaceError
from darface_plugin.speed import recognition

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
            names = SCHEDULED_ATTRIBUTE_NAMES if type(layer) in recognition.TORCH_CLASSES else attributes
            for value in (*layer._parameters.values(), *layer._buffers.values(), *map(attributes.get, names)):
                if type(value) in (bool, int, float, str):
                    key.append(value)
                elif isinstance(value, Tensor):
                    key.append(value.data_ptr() if value.is_cuda or value.numel() != 1 else value.item())
        return tuple(key)


class _GraphRunner:
    """Warms up, checks for host syncs, and then captures. A sync or a failed capture leaves it eager, with a warning.

    Attributes:
        recording: The captured graphs, or None while it runs eagerly.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._cache_key: Hashable = None
        self._call_count = 0
        self._is_capture_enabled = torch.__version__ >= "2.1"  # Earlier versions lack `capture_error_mode`.
        self.recording: Any = None

    def _update_recording(self, cache_key: Hashable, capture: Callable[[], Any]) -> None:
        """Restart the warm-up if `cache_key` has changed. At its end, set `recording` to the result of `capture`."""
        if cache_key != self._cache_key:
            self._cache_key = cache_key
            self._call_count = 0
            self.recording = None
        self._call_count += 1
        if not (self._is_capture_enabled and self._call_count == WARM_UP_CALLS + 1):
            return
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # A graph's private memory pool cannot reuse the allocator's cached blocks.
        with torch.cuda.stream(torch.cuda.Stream()):  # The default stream cannot be captured.
            try:
                self.recording = capture()
            except RuntimeError as error:
                self._disable_capture(error)
                with suppress(RuntimeError):
                    _reset_generator_capture_state()

    @contextmanager
    def _detect_host_syncs(self) -> Iterator[None]:
        """In the last call of the warm-up, disable the capture if the block synchronizes with the GPU."""
        if not (self._is_capture_enabled and self._call_count == WARM_UP_CALLS):
            yield
            return
        with warnings.catch_warnings(record=True) as caught_warnings, _use_sync_debug_mode("warn"):
            warnings.simplefilter("always")
            yield
        host_syncs = [warning for warning in caught_warnings if "called a synchronizing" in str(warning.message)]
        if host_syncs:
            self._disable_capture(f"{host_syncs[0].filename}:{host_syncs[0].lineno} synchronizes with the GPU")

    def _disable_capture(self, reason: object) -> None:
        self._is_capture_enabled = False
        logger.warning("DArFace: the %s runs without CUDA graphs, which is slower. Reason: %s", self._name, reason)


def _reset_generator_capture_state() -> None:
    """Complete a trivial capture. After a failed one, torch's CUDA generator rejects every call outside a capture."""
    counter = torch.zeros((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode=CAPTURE_MODE)
    counter.add_(1)
    graph.capture_end()


@contextmanager
def _use_sync_debug_mode(mode: int | str) -> Iterator[None]:
    original_mode = torch.cuda.get_sync_debug_mode()
    with ExitStack() as stack:
        if mode != original_mode:  # The first change warns that this is a prototype feature.
            torch.cuda.set_sync_debug_mode(mode)
            stack.callback(torch.cuda.set_sync_debug_mode, original_mode)
        yield


def call_eagerly(template: Tensor, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Return `function(*arguments)`, which has the shape and dtype of `template`."""
    return function(*arguments)


class Replayer(_GraphRunner):
    """Replays the search, whose graph is split at its collectives, so that the ranks need not agree on the capture."""

    def __init__(self) -> None:
        super().__init__("search")

    def __call__(self, function: Callable[..., tuple], key: Hashable, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return `function(call_eagerly, *tensors)`. It must run its collectives through its first argument.

        A change of the tensors' metadata or of `key`, which covers `function` and all other state, recaptures.
        """
        # The eager calls keep the caller's mode, because a sync in them does not prevent the capture.
        call_outside_graph = _use_sync_debug_mode(torch.cuda.get_sync_debug_mode())(call_eagerly)
        cache_key = (key, *[(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors])
        token = _is_in_search.set(True)
        try:
            with torch.cuda.device(tensors[0].device):
                self._update_recording(cache_key, lambda: _capture_segments(function, tensors))
                with self._detect_host_syncs():
                    return self.recording(*tensors) if self.recording else function(call_outside_graph, *tensors)
        finally:
            _is_in_search.reset(token)


def _capture_segments(function: Callable[..., tuple], tensors: tuple[Tensor, ...]) -> Callable[..., tuple]:
    """Capture `function` as graphs that share one memory pool, and return a function that replays them."""
    static_inputs = [tensor.clone() for tensor in tensors]
    memory_pool = torch.cuda.graph_pool_handle()
    graphs: list[torch.cuda.CUDAGraph] = []
    segments: list[Callable[[], Any]] = []  # Graph replays, alternating with eager calls.

    def begin_graph() -> None:
        graphs.append(torch.cuda.CUDAGraph())
        segments.append(graphs[-1].replay)
        graphs[-1].capture_begin(pool=memory_pool, capture_error_mode=CAPTURE_MODE)

    def split_graph(template: Tensor, eager_function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        static_result = torch.empty_like(template)
        graphs[-1].capture_end()
        segments.append(lambda: static_result.copy_(eager_function(*arguments)))
        begin_graph()
        return static_result

    def replay_segments(*inputs: Tensor) -> tuple[Tensor, ...]:
        for static_input, tensor in zip(static_inputs, inputs):
            static_input.copy_(tensor)
        for run_segment in segments:
            run_segment()
        return tuple(output.clone() for output in static_outputs)  # The next replay overwrites the originals.

    begin_graph()
    try:
        static_outputs = function(split_graph, *static_inputs)
    finally:
        graphs[-1].capture_end()
    return replay_segments


class GraphedForward(_GraphRunner):
    """A replacement for `module.forward` that replays its training passes as two CUDA graphs.

    The first training call runs as written. If it has several backward passes or a differentiable one, all calls do.
    So do calls on the CPU, without gradients, under checkpointing, and while a layer has a hook. A second forward
    pass before the backward pass of the first runs without graphs. With `compiles_blocks`, torch.compile fuses
    BatchNorm, PReLU and the sums, for as long as `module` is recognized.
    """

    def __init__(self, module: nn.Module, compiles_blocks: bool = False) -> None:
        super().__init__("backbone")
        self._module = module
        self._compiles_blocks = compiles_blocks
        self._state = StateTracker(module)
        self._first_backward_passes: list[bool] = []  # For each, whether it was plain.

    def __call__(self, images: Tensor) -> Tensor:
        """Return the module's embeddings of `images`."""
        if not self._is_supported_call(images):
            return self._run_original(images)
        if not self._module.training or torch.cuda.is_current_stream_capturing():  # A capture re-enters this method.
            return self._run_eagerly(images)
        requires_grad_flags = tuple(parameter.requires_grad for parameter in self._module.parameters())
        cache_key = (self._state.get_cache_key(), requires_grad_flags, images.shape, images.dtype, images.stride())
        if not self._first_backward_passes:
            self._cache_key = cache_key
            self._call_count = 1
            return self._run_with_backward_observer(images)
        self._update_recording(cache_key, lambda: _Recording(self._module, images))
        if self.recording and not self.recording.is_backward_pending():
            return _Replay.apply(self.recording, images, *self.recording.parameters)
        with self._detect_host_syncs():
            return self._run_eagerly(images)

    def __reduce__(self) -> tuple:
        """Give a copied or unpickled module its class's own `forward`, because graphs cannot be serialized."""
        return getattr, (self._module, "forward")

    def _is_supported_call(self, images: Tensor) -> bool:
        # Other calls without gradients are validation, whose varying batch sizes would each recompile.
        is_frequent = torch.is_grad_enabled() or _is_in_search.get()
        if not (recognition.is_plain_call(images) and images.is_cuda and is_frequent):
            return False
        if self._module.training and (images.requires_grad or self._first_backward_passes not in ([], [True])):
            return False
        if self._compiles_blocks:
            return recognition.is_recognized(self._module)
        return not recognition.has_user_hooks(self._module.modules())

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
            embeddings.register_hook(
                lambda grad: self._first_backward_passes.append(recognition.is_plain_backward(grad))
            )
        return embeddings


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
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(self.forward_graph, stream=stream, capture_error_mode=CAPTURE_MODE):
            embeddings = torch.func.functional_call(module, aliases, (self.images,))
        self.embeddings = embeddings.detach()
        self.grad_embeddings = torch.empty_like(embeddings)
        with torch.cuda.graph(self.backward_graph, self.forward_graph.pool(), stream, capture_error_mode=CAPTURE_MODE):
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
        if recording is None or not recognition.is_plain_backward(grad_embeddings):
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
