"""A simulated CUDA device, on which the tests marked `cuda` run where there is no GPU.

Its tensors are CPU tensors whose storage is labelled as being on the device. Like a GPU, it rejects operations on mixed
devices, reports host syncs to `set_sync_debug_mode` and rejects them in a capture, replays a graph with the scalars and
addresses of its capture, and rejects collectives on CPU tensors. It also raises `SimulationError` where a GPU would
hang or be silently wrong: if the ranks' collectives differ, or if a scalar in a graph changes.

It says nothing about fp16 arithmetic, torch.compile, streams, memory pools, DDP's communication hooks, NCCL or speed.
"""

import collections
import contextlib
import ctypes
import functools
import importlib
import itertools
import os
import sys
import warnings
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

ENVIRONMENT_VARIABLE = "DARFACE_TEST_SIMULATED_CUDA"
IS_SUPPORTED = torch.__version__ >= "2.8"
DEVICE = torch.device("cuda", 0)
COLLECTIVE_TIMEOUT = timedelta(minutes=3)
TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep

# A storage's label. torch's C++ code makes tensors for "the same device", which are UNDECIDED until they are written.
CPU, CUDA, UNDECIDED = "cpu", "cuda", "undecided"
FACTORY_NAMES = ["tensor", "as_tensor", "arange", "linspace", "eye", "normal", "randperm"]
FACTORY_NAMES += [name + suffix for name in ("empty", "zeros", "ones", "full") for suffix in ("", "_like")]
FACTORY_NAMES += [name + suffix for name in ("rand", "randn", "randint") for suffix in ("", "_like")]
SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"}
SYNCHRONIZING_OPERATORS |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"}
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
COLLECTIVE_NAMES = ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce", "broadcast", "barrier")


class SimulationError(AssertionError):
    """A fault for which a GPU raises nothing. It is no RuntimeError, so the package's fallbacks do not hide it."""


class _State:
    def __init__(self):
        self.capturing_graph = None
        self.sync_debug_mode = "default"
        self.is_checking = True
        self.eager_scalars = collections.defaultdict(set)  # By call site and operator.
        self.collective_indices = itertools.count()


_state = _State()
_process_stack = contextlib.ExitStack()


def is_simulated():
    """Return whether the current test runs on the simulated device. Its subprocesses inherit this."""
    return os.environ.get(ENVIRONMENT_VARIABLE) == "1"


def start_simulation():
    """Simulate the device for the rest of this process."""
    _process_stack.enter_context(simulate_cuda())


@contextlib.contextmanager
def simulate_cuda():
    """Make the simulated device available within the block."""
    importlib.import_module("torch._dynamo")  # It records torch's functions, which must be the originals.
    _state.__init__()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {ENVIRONMENT_VARIABLE: "1"}))
        for owner, replacements in _make_replacements():
            for name, replacement in replacements.items():
                stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.enter_context(_DeviceMode())
        yield


def _get_label(tensor):
    return getattr(tensor.untyped_storage(), "simulated_device", CPU)


def _set_label(tensor, label):
    tensor.untyped_storage().simulated_device = label
    return tensor


def _flatten(values):
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _flatten(value)
        else:
            yield value


def _find_tensors(*values):
    return [value for value in _flatten(values) if isinstance(value, Tensor)]


def _get_call_site():
    """Return the innermost line outside torch and this file."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((TORCH_DIRECTORY, __file__)):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _synchronize(reason):
    if _state.capturing_graph:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({reason})")
    message = f"called a synchronizing CUDA operation ({reason})"
    if _state.sync_debug_mode in ("error", 2):
        raise RuntimeError(message)
    if _state.sync_debug_mode in ("warn", 1):
        warnings.warn_explicit(message, UserWarning, *_get_call_site())


def _suspend_checks():
    return mock.patch.object(_state, "is_checking", False)


class _DeviceMode(TorchDispatchMode):
    """Checks the devices of each operator's inputs, labels its outputs, and records it during a capture."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        if operator.namespace != "aten" or name in ("set_", "lift_fresh"):
            return operator(*args, **kwargs)
        inputs = _find_tensors(args, *kwargs.values())
        labels = [_get_label(tensor) for tensor in inputs]
        label = next((label for label in (CUDA, CPU) if label in labels), UNDECIDED)
        if label == CUDA and _state.is_checking:
            _check_devices(name, args, inputs, labels)
            _check_scalars(operator, args, kwargs)
        is_kernel = label != CPU and not operator.is_view and torch.Tag.inplace_view not in operator.tags
        graph = _state.capturing_graph if is_kernel else None
        if graph:
            graph.save_written_tensors(operator, args, kwargs)

        result = operator(*args, **kwargs)
        input_storages = {tensor.untyped_storage()._cdata for tensor in inputs}
        new_outputs = {}
        for index, output in enumerate(_find_tensors(result)):
            if output.untyped_storage()._cdata not in input_storages:
                new_outputs[index] = _set_label(output, label)
            elif label == CUDA and _get_label(output) == UNDECIDED:
                _set_label(output, CUDA)
        if graph:
            graph.record_kernel(operator, args, kwargs, new_outputs)
        return result


def _check_devices(name, args, inputs, labels):
    has_cpu_operand = any(label == CPU and tensor.ndim and tensor.numel() for tensor, label in zip(inputs, labels))
    if name in SYNCHRONIZING_OPERATORS:
        _synchronize(name)
    elif name == "copy_":
        is_blocking = len(args) < 3 or not args[2]
        if (has_cpu_operand or labels[0] == CPU) and is_blocking:
            _synchronize("a copy between devices")
    elif name in INDEXING_OPERATORS and labels[0] != CPU:
        if has_cpu_operand or any(index.dtype == torch.bool for index in _find_tensors(args[1])):
            _synchronize("indexing by a mask or a CPU tensor")
    elif has_cpu_operand or (labels[0] == CPU and name.endswith("_")):
        operands = [(tuple(tensor.shape), label) for tensor, label in zip(inputs, labels)]
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} received {operands}")


def _is_cpu_scalar(value):
    return isinstance(value, Tensor) and value.ndim == 0 and _get_label(value) == CPU


def _check_scalars(operator, args, kwargs):
    """Raise if a captured operator has other scalars than in all eager calls from that line, which are its warm-up."""
    values = [value.item() if _is_cpu_scalar(value) else value for value in _flatten([args, *kwargs.values()])]
    scalars = repr([value for value in values if isinstance(value, (int, float))])
    call_site = _get_call_site()
    eager_scalars = _state.eager_scalars[call_site, operator]
    if not _state.capturing_graph:
        eager_scalars.add(scalars)
    elif eager_scalars and scalars not in eager_scalars:
        raise SimulationError(f"A graph would keep the changing scalars {scalars} of {operator} at {call_site}.")


class _Graph:
    """`torch.cuda.CUDAGraph`. A capture runs the operators to get their outputs' shapes, and then undoes its writes."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._kernels = []
        self._saved_tensors = []
        self._cpu_scalars = []
        self._random_state = torch.get_rng_state()
        _state.capturing_graph = self

    def capture_end(self):
        _state.capturing_graph = None
        torch.set_rng_state(self._random_state)
        with torch._C._DisableTorchDispatch():
            while self._saved_tensors:
                tensor, original_value = self._saved_tensors.pop()
                tensor.copy_(original_value)

    def pool(self):
        return None

    def replay(self):
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            if not all(torch.equal(scalar, captured_value) for scalar, captured_value in self._cpu_scalars):
                raise SimulationError("A graph would keep the earlier value of a CPU scalar that has changed.")
            for operator, args, kwargs, outputs in self._kernels:
                results = _find_tensors(operator(*args, **kwargs))
                for index, output in outputs.items():
                    output.copy_(results[index])

    def save_written_tensors(self, operator, args, kwargs):
        for index, argument in enumerate(operator._schema.arguments):
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written or argument.name in ("running_mean", "running_var"):  # BatchNorm's schema omits its writes.
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                self._saved_tensors += [(tensor.data, tensor.data.clone()) for tensor in _find_tensors(value)]

    def record_kernel(self, operator, args, kwargs, new_outputs):
        outputs = {index: output.data for index, output in new_outputs.items()}
        if "empty" in operator.__name__:  # An allocation is no kernel. Its contents must not break the capture.
            for output in outputs.values():
                output.zero_()
        else:
            frozen_kwargs = {name: self._freeze_argument(value) for name, value in kwargs.items()}
            self._kernels.append((operator, self._freeze_argument(args), frozen_kwargs, outputs))

    def _freeze_argument(self, value):
        """Keep the address of a tensor on the device, and the value of a CPU scalar."""
        if isinstance(value, (list, tuple)):
            return [self._freeze_argument(item) for item in value]
        if _is_cpu_scalar(value):
            self._cpu_scalars.append((value.data, value.data.clone()))
        return value.data if isinstance(value, Tensor) else value


@contextlib.contextmanager
def _capture_graph(graph, pool=None, stream=None, capture_error_mode="global"):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


class _Stream:
    device = DEVICE

    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, stream):
        pass


class _DeviceContext(contextlib.nullcontext):
    """`torch.cuda.device`, which must be a class."""


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, label):
        ctx.source_label = _get_label(tensor)
        return _set_label(tensor.clone(), label)

    @staticmethod
    def backward(ctx, gradient):
        return _set_label(gradient.clone(), ctx.source_label), None


def _is_cuda_device(device):
    return type(device) is int or (isinstance(device, (str, torch.device)) and str(device).startswith("cuda"))


def _convert_tensor(tensor, *args, copy=False, **kwargs):
    """`Tensor.to`."""
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    args = [DEVICE if _is_cuda_device(argument) else argument for argument in args]
    kwargs = {name: DEVICE if _is_cuda_device(value) else value for name, value in kwargs.items()}
    device, dtype, is_non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return torch._C.TensorBase.to(tensor, device, dtype)
    options = {"dtype": dtype, "copy": copy, "memory_format": memory_format or torch.preserve_format}
    result = torch._C.TensorBase.to(tensor, **options)
    if device is None or device.type == _get_label(tensor):
        return result
    if _get_label(tensor) != UNDECIDED and (_state.capturing_graph or not is_non_blocking):
        _synchronize("a copy between devices")
    return _Transfer.apply(result, device.type)


def _wrap_factory(factory):
    @functools.wraps(factory)
    def create_tensor(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        if _is_cuda_device(device):
            kwargs["device"] = "cpu"
            if kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if factory.__name__ == "as_tensor" and isinstance(args[0], Tensor):
            return args[0].to(device=device, dtype=args[1] if len(args) > 1 else kwargs.get("dtype"))
        if factory.__name__ in ("tensor", "as_tensor") and _is_cuda_device(device):
            return factory(*args, **kwargs).to(DEVICE)
        tensor = factory(*args, **kwargs)
        if device is None and _get_label(tensor) != UNDECIDED:
            return tensor
        return _set_label(tensor, CUDA if _is_cuda_device(device) else CPU)

    return create_tensor


def _make_tensor_replacements():
    base = torch._C.TensorBase
    copy_tensor = Tensor.__deepcopy__

    def convert_to_list(tensor):
        if tensor.is_cuda:
            _synchronize("tolist")
        return base.tolist(tensor)

    def convert_to_array(tensor, force=False):
        if tensor.is_cuda and not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        with torch._C._DisableTorchDispatch():
            return base.numpy(tensor, force=force)

    def create_tensor(tensor, data, dtype=None, device=None):
        return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device)

    def copy_with_label(tensor, memo):
        with _suspend_checks():
            return _set_label(copy_tensor(tensor, memo), _get_label(tensor))

    return {
        "device": property(lambda tensor: DEVICE if tensor.is_cuda else base.device.__get__(tensor)),
        "is_cuda": property(lambda tensor: _get_label(tensor) == CUDA),
        "to": _convert_tensor,
        "cuda": lambda tensor, device=None, non_blocking=False: tensor.to(DEVICE, non_blocking=non_blocking),
        "cpu": lambda tensor: tensor.to("cpu"),
        "pin_memory": lambda tensor, *args: tensor,
        "record_stream": _do_nothing,
        "tolist": convert_to_list,
        "numpy": convert_to_array,
        "new_tensor": create_tensor,
        "__deepcopy__": copy_with_label,
    }


def _wrap_collective(collective):
    def run_collective(*args, **kwargs):
        if any(isinstance(value, dist.ProcessGroup) for value in (*args, *kwargs.values())):
            return collective(*args, **kwargs)  # Only the default group is NCCL's.
        tensors = _find_tensors(args, *kwargs.values())
        if any(_get_label(tensor) == CPU for tensor in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        if _state.capturing_graph:
            raise SimulationError(f"{collective.__name__} is inside a graph, so the ranks must agree on the capture.")
        _compare_with_other_ranks(f"{collective.__name__} of {[(tensor.shape, tensor.dtype) for tensor in tensors]}")
        with _suspend_checks():
            return collective(*args, **kwargs)

    return run_collective


def _compare_with_other_ranks(description):
    store = dist.PrefixStore(
        f"collective {next(_state.collective_indices)}", dist.distributed_c10d._get_default_store()
    )
    store.set(str(dist.get_rank()), description)
    for rank in range(dist.get_world_size()):
        store.wait([str(rank)], COLLECTIVE_TIMEOUT)
        other_description = store.get(str(rank)).decode()
        if other_description != description:
            raise SimulationError(
                f"The collectives differ: {description} here, and {other_description} on rank {rank}."
            )


def _restore_storage(storage, location):
    if not location.startswith("cuda"):
        return None
    storage.simulated_device = CUDA
    return storage


def _do_nothing(*args, **kwargs):
    pass


def _make_cuda_replacements():
    default_stream = _Stream()
    return {
        **dict.fromkeys(["set_device", "empty_cache", "graph_pool_handle", "_lazy_init"], _do_nothing),
        **dict.fromkeys(["manual_seed", "manual_seed_all"], _do_nothing),
        **dict.fromkeys(["current_stream", "default_stream"], lambda device=None: default_stream),
        "is_available": lambda: True,
        "is_bf16_supported": lambda *args, **kwargs: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: "Simulated CUDA device",
        "get_device_capability": lambda device=None: (9, 0),
        "device": _DeviceContext,
        "Stream": _Stream,
        "stream": contextlib.nullcontext,
        "synchronize": lambda device=None: _state.capturing_graph and _synchronize("synchronize"),
        "get_sync_debug_mode": lambda: _state.sync_debug_mode,
        "set_sync_debug_mode": functools.partial(setattr, _state, "sync_debug_mode"),
        "CUDAGraph": _Graph,
        "graph": _capture_graph,
        "is_current_stream_capturing": lambda: _state.capturing_graph is not None,
        "get_rng_state": lambda device=None: torch.get_rng_state(),  # The device shares the CPU's generator.
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }


def _make_replacements():
    """Return pairs of an object and the attributes that replace its own."""
    parallel_class = torch.nn.parallel.DistributedDataParallel
    init_parallel = parallel_class.__init__
    init_group = dist.init_process_group
    group_tensors = torch._C._group_tensors_by_device_and_dtype

    def init_parallel_without_devices(*args, **kwargs):
        with _suspend_checks():
            init_parallel(*args, **{**kwargs, "device_ids": None})

    def init_gloo_group(backend=None, *args, device_id=None, **kwargs):
        init_group("gloo", *args, **kwargs)

    def group_tensors_by_label(*args):
        groups = group_tensors(*args)
        return {(_find_tensors(group[0])[0].device, dtype): group for (_, dtype), group in groups.items()}

    storage_handler = (0, lambda storage: None, _restore_storage)
    return [
        (Tensor, _make_tensor_replacements()),
        (torch, {name: _wrap_factory(getattr(torch, name)) for name in FACTORY_NAMES}),
        (torch, {"compile": lambda function, **options: function}),
        (torch.onnx, {"export": _disable_current_modes()(torch.onnx.export)}),  # The tracer rejects a dispatch mode.
        (torch._C, {"_group_tensors_by_device_and_dtype": group_tensors_by_label}),
        (torch.cuda, _make_cuda_replacements()),
        (torch.serialization, {"_package_registry": [storage_handler, *torch.serialization._package_registry]}),
        (torch.serialization, {"location_tag": _get_storage_location}),
        (dist, {name: _wrap_collective(getattr(dist, name)) for name in COLLECTIVE_NAMES}),
        (dist, {"init_process_group": init_gloo_group}),
        (parallel_class, {"__init__": init_parallel_without_devices, "register_comm_hook": _do_nothing}),
        (ctypes, {"CDLL": functools.partial(_load_library, ctypes.CDLL)}),
    ]


def _get_storage_location(storage):
    return str(DEVICE) if getattr(storage, "simulated_device", CPU) == CUDA else "cpu"


def _load_library(load_original, name, *args, **kwargs):
    """`ctypes.CDLL`, by which the package detects the driver."""
    return None if name == "libcuda.so.1" else load_original(name, *args, **kwargs)
