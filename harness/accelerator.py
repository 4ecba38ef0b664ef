"""A stand-in accelerator: a torch device whose numbers are the CPU's.

It refuses to mix devices as CUDA does, and counts its memory and how often the host would wait for
it. If asked, it has no float64 (as MPS), or noise in the last bit of backward (as CUDA). It shows
that tensors are in the right place, and nothing about a real GPU.
``install()`` cannot be undone, and makes it torch's accelerator: call it in a process of its own.
"""

import collections
import sys
import threading
import weakref
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
waits = collections.Counter()  # by the file that asked

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COPIES = {aten.copy_, aten._to_copy, aten._foreach_copy_}
_CONVOLUTIONS = aten.convolution, aten.convolution_backward
_TAKE_CPU_INDICES = {aten.index, aten.index_put_, aten._index_put_impl_}
_SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}
_generator, _drawing = torch.Generator(), threading.Lock()
_libraries = []
_doubles = True
_noise = None  # a generator, while there is any
_SUMS = {aten.mm, aten.bmm, aten.sum, aten.convolution_backward, aten.native_batch_norm_backward}


class Memory:
    """In bytes. ``peak`` may be set back to ``used``."""

    used = peak = 0

    def add(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)


memory = Memory()


class _Module:
    """What ``torch.standin`` offers, as ``torch.cuda`` does."""

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    manual_seed_all = staticmethod(_generator.manual_seed)
    get_rng_state = staticmethod(lambda device=None: _generator.get_state())
    set_rng_state = staticmethod(lambda state, device=None: _generator.set_state(state))


def install():
    """Register the device, and return it."""
    if not _libraries:
        _setup_privateuseone_for_python_backend(NAME, _Module())
        every, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        every.fallback(_run, "PrivateUse1")
        # torch has kernels of its own for these, which expect a backend in C++.
        for op in (aten.copy_, aten._to_copy, aten.mse_loss, *_CONVOLUTIONS):
            some.impl(op.default, partial(_run, op.default), "PrivateUse1")
        for op in (aten.set_.source_Storage, aten.set_.source_Storage_storage_offset):
            some.impl(op, partial(op.redispatch, _CPU), "PrivateUse1")
        # So that model.to() keeps the parameters that an optimizer holds, as it does for CUDA.
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            some.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
        every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        for op, cast in ((aten.linear, _in_half), (aten.cross_entropy_loss, _in_full)):
            some.impl(op.default, partial(cast, op.default), "AutocastPrivateUse1")
        torch.accelerator.empty_cache = lambda: None  # it has no allocator to ask
        _libraries.extend([every, some])
        torch.Tensor.pin_memory = lambda tensor: tensor
    return torch.device(NAME, 0)


@cache
def run_whole(op):
    """Have it run a package's operator as the CPU does, and not by that package's general code."""
    _libraries.append(library := torch.library.Library(op.namespace, "IMPL"))
    library.impl(op, partial(_run, op), "PrivateUse1")


def _in_half(op, *args):
    half = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return op(*_map(lambda x: x.to(half) if isinstance(x, torch.Tensor) else x, args))


def _in_full(op, scores, *args, **kwargs):
    with torch.autocast(NAME, enabled=False):
        return op(scores.float(), *args, **kwargs)


@contextmanager
def without_doubles():
    global _doubles
    _doubles = False
    try:
        yield
    finally:
        _doubles = True


@contextmanager
def with_noise():
    """The sums of a backward pass differ in their last bit, as if added up in another order."""
    global _noise
    _noise = torch.Generator().manual_seed(0)
    try:
        yield
    finally:
        _noise = None


def _disturb(result):
    for each in _leaves(result):
        if isinstance(each, torch.Tensor) and each.is_floating_point():
            ways = torch.randint(-1, 2, each.shape, generator=_noise, device="cpu")
            each.copy_(each.nextafter(each * (1 + ways)))


def _leaves(nest):
    """This and ``_map`` are several times quicker than torch's pytree."""
    if isinstance(nest, list | tuple):
        return [leaf for each in nest for leaf in _leaves(each)]
    return _leaves([*nest.values()]) if isinstance(nest, dict) else [nest]


def _map(change, nest):
    if isinstance(nest, list | tuple):
        return type(nest)([_map(change, each) for each in nest])
    if isinstance(nest, dict):
        return {key: _map(change, each) for key, each in nest.items()}
    return change(nest)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def _on_host(tensor):
    """A CPU tensor over the same memory."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        tensor.untyped_storage().host, *layout
    )


def _point(tensor, host, storage=None):
    if host.dtype == torch.float64 and not _doubles:
        raise TypeError(f"{NAME} has no float64.")
    held = host.untyped_storage()
    if storage is None or (storage.data_ptr(), len(storage)) != (held.data_ptr(), len(held)):
        storage = torch._C._construct_storage_from_data_pointer(
            held.data_ptr(), torch.device(NAME, 0), held.nbytes()
        )
        storage.host = held  # which keeps it alive
        memory.add(held.nbytes())
        weakref.finalize(storage, memory.add, -held.nbytes())
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    return tensor


def _wait():
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals is globals() or frame.f_globals["__name__"].startswith("torch.")
    ):
        frame = frame.f_back
    waits[frame.f_globals["__name__"]] += 1


def _run(op, *args, **kwargs):
    kind = op.overloadpacket
    tensors = [each for each in _leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    ours = [each for each in tensors if _is_ours(each)]
    _refuse_mixing(op, args, tensors)
    hosts = {id(each): _on_host(each) for each in ours}
    leaves = torch.device(kwargs.get("device") or NAME).type != NAME
    if kwargs.get("device"):
        kwargs = {**kwargs, "device": torch.device("cpu")}
    host_args, host_kwargs = _map(lambda each: hosts.get(id(each), each), (args, kwargs))
    with _own_generator(op):
        result = op(*host_args, **host_kwargs)
    if _noise and kind in _SUMS and torch._C._current_graph_task_id() != -1:
        _disturb(result)

    fetches = leaves or (kind in _COPIES and not all(map(_is_ours, _leaves(args[0]))))
    reads = isinstance(result, bool | int | float) and kind is not aten.is_set_to
    if ours and (fetches or reads or kind in _SIZED_BY_VALUES or _has_mask(kind, args)):
        _wait()
    given = {id(hosts.get(id(each), each)): each for each in tensors}
    for each in ours:  # an out= argument may have been resized
        host = hosts[id(each)]
        if (host.shape, host.stride()) != (each.shape, each.stride()):
            _point(each, host, each.untyped_storage())
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in ours}

    def back(value):
        if not isinstance(value, torch.Tensor) or leaves:
            return value
        if id(value) in given:
            return given[id(value)]
        empty = torch._C._acc.create_empty_tensor((0,), value.dtype)
        return _point(empty, value, storages.get(value.untyped_storage().data_ptr()))

    return _map(back, result)


def _has_mask(kind, args):
    return kind is aten.index and any(i is not None and i.dtype == torch.bool for i in args[1])


def _refuse_mixing(op, args, tensors):
    """A single number on the CPU may be read, except in a stack."""
    kind = op.overloadpacket
    if kind in _COPIES or (kind in _TAKE_CPU_INDICES and _is_ours(args[0])):
        return
    strict = kind in (aten.cat, aten.stack)
    written = args[0] if op._schema.is_mutable else None
    for each in tensors:
        if not _is_ours(each) and (each.ndim or strict or each is written):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} found {NAME}:0 and cpu."
            )


@contextmanager
def _own_generator(op):
    """Its draws are apart from the CPU's."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    with _drawing:
        cpus = torch.get_rng_state()
        torch.set_rng_state(_generator.get_state())
        try:
            yield
        finally:
            _generator.set_state(torch.get_rng_state())
            torch.set_rng_state(cpus)
