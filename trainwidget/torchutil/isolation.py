"""Running a model without leaving a trace, as validation, views and the diagnosis do."""

import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import compat, optimizers
from .hooks import ours_in
from .modes import modes_of, set_modes
from .randomness import GENERATORS, Randomness, set_state, state_of

# Few forward passes write into their weights, and a large model has no room for a second copy.
_MOST_BYTES = 32 * 2**20
_MOST_ITEMS = 1000  # a longer list is kept, but not searched
_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_PLAIN_TENSORS = (Tensor, nn.Parameter)
_CONSTANTS = frozenset({type(None), bool, int, float, str})
_TOO_LARGE = (
    "The model writes into its own weights in eval mode, and is too large to copy, so validation "
    "and predict change it. Write only if self.training, or to a buffer."
)


class ModuleSnapshot:
    """What a forward pass can change in some modules: their attributes, buffers and weights.

    Buffers and ``written`` tensors are copied. So are the others, from the smallest up to a limit.
    """

    def __init__(self, modules: Iterable[nn.Module], written: Sequence[Tensor] = ()) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._empty: list[Any] = []
        self._tensors: dict[int, Tensor] = {}
        self._undo: list[Callable[[], object]] = []
        always_copied = set(map(id, written))
        self._visit(written)
        for module in modules:
            slots = compat.buffer_slots(module)
            always_copied.update(id(each) for _, each in slots.items())
            if getattr(module, "max_norm", None) is not None:  # an embedding renormalises its rows
                always_copied.update(map(id, module.parameters(recurse=False)))
            if isinstance(module, torch.jit.ScriptModule):
                self._visit([*module.parameters(recurse=False), *module.buffers(recurse=False)])
                self._undo += [partial(slots.__setitem__, *item) for item in slots.items()]
                continue
            self._visit(vars(module))
            if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                self._undo.append(partial(setattr, module, "__class__", type(module)))
        self._uncopied: list[Tensor] = []
        budget = _MOST_BYTES
        for tensor in sorted(self._tensors.values(), key=_size_of):
            if id(tensor) not in always_copied:
                budget -= _size_of(tensor)
            self._keep(tensor, copy=budget >= 0 or id(tensor) in always_copied)
        self._edits = compat.edit_count(self._uncopied)

    def _visit(self, value: Any) -> None:
        if isinstance(value, (dict, list, set, deque)):
            if id(value) in self._containers or ours_in(value):  # our hooks come and go
                return
            self._containers[id(value)] = value, _contents(value)
        if isinstance(value, (dict, list, tuple, deque)):
            if len(value) <= _MOST_ITEMS:
                for item in value.values() if isinstance(value, dict) else value:
                    if (kind := type(item)) in _CONTAINERS and not item:  # as most of a module's
                        self._empty.append(item)
                    elif kind not in _CONSTANTS:
                        self._visit(item)
        elif isinstance(value, Tensor):
            self._tensors[id(value)] = value
        elif isinstance(value, GENERATORS) and (state := state_of(value)) is not None:
            self._undo.append(partial(set_state, value, state))
        elif type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_BYTES:
            self._undo.append(partial(np.copyto, value, value.copy()))

    def _keep(self, tensor: Tensor, *, copy: bool) -> None:
        if nn.parameter.is_lazy(tensor):
            self._undo.append(partial(_make_lazy, tensor, type(tensor)))
        elif type(tensor) not in _PLAIN_TENSORS or tensor.is_meta or tensor.is_inference():
            pass
        elif tensor.layout != torch.strided or tensor.is_nested:
            edits = compat.edit_count([tensor])
            self._undo.append(partial(_restore_sparse, tensor, tensor.detach().clone(), edits))
        else:
            values, grad = tensor.data, tensor.grad if tensor.is_leaf else None
            saved = values.clone() if copy else None
            self._undo.append(partial(_restore_tensor, tensor, values, saved, grad))
            if not copy:
                self._uncopied.append(tensor)

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, saved in self._containers.values():
            now = _contents(container)
            if len(now) != len(saved) or not all(map(is_, now, saved)):
                _refill(container, saved)
        for undo in self._undo:
            undo()

    def missed_an_edit(self) -> bool:
        """True if a tensor that was too large to copy has been changed in place."""
        return compat.edit_count(self._uncopied) != self._edits


def _size_of(tensor: Tensor) -> int:
    dense = type(tensor) in _PLAIN_TENSORS and tensor.layout == torch.strided
    return tensor.nbytes if dense else 0  # the others are not copied by their size


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, saved: list[Any]) -> None:
    if isinstance(container, dict):  # it is never empty on the way: another thread may be reading
        entries = dict(zip(saved[: len(saved) // 2], saved[len(saved) // 2 :], strict=True))
        for key in container.keys() - entries.keys():
            del container[key]
        for key, value in entries.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _restore_tensor(
    tensor: Tensor, values: Tensor, saved: Tensor | None, grad: Tensor | None
) -> None:
    """Restore through ``.data``, so that neither autograd nor a checkpoint sees an edit."""
    if tensor.data_ptr() != values.data_ptr() or tensor.shape != values.shape:
        tensor.data = values
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad
    if saved is None or 0 in values.stride():  # an expanded tensor cannot be written to
        return
    if not (values.is_cpu and values.equal(saved)):  # elsewhere, comparing would be a wait
        values.copy_(saved)


def _restore_sparse(tensor: Tensor, saved: Tensor, edits: int) -> None:
    if compat.edit_count([tensor]) != edits:
        with torch.no_grad():
            tensor.copy_(saved)


def _make_lazy(tensor: Tensor, kind: type[Tensor]) -> None:
    if type(tensor) is not kind:
        tensor.grad, tensor.data = None, tensor.new_empty(0)
        tensor.__class__ = kind


class LazyModules:
    """The state of a model's lazy modules before their first forward pass draws their weights."""

    def __init__(self, model: nn.Module) -> None:
        self._snapshots = {}
        for path, module in model.named_modules():
            own = [*module.named_parameters(path, False), *module.named_buffers(path, False)]
            if lazy := [name for name, each in own if nn.parameter.is_lazy(each)]:
                self._snapshots[compat.plain_name(lazy[0])] = ModuleSnapshot([module])

    def unmake_all_but(self, saved: Container[str]) -> None:
        """Make those modules lazy again whose weights are not among the ``saved`` names."""
        for name, snapshot in self._snapshots.items():
            if name not in saved:
                snapshot.restore()


@contextmanager
def isolated(
    model: nn.Module, loss: object = None, written: Sequence[Tensor] = ()
) -> Iterator[ModuleSnapshot]:
    """Restore the model's modes, and a snapshot of it and the loss, when the block ends."""
    snapshot, modes = ModuleSnapshot(_modules_of(model, loss), written), modes_of(model)
    try:
        yield snapshot
    finally:
        set_modes(model, modes)
        snapshot.restore()  # last, since a switch of modes there and back may round


def _modules_of(model: nn.Module, loss: object) -> list[nn.Module]:
    return [*model.modules(), *(loss.modules() if isinstance(loss, nn.Module) else ())]


class IsolatedEval:
    """An ``isolated`` block in eval mode and without gradients, which also restores the generators.

    The model has the weights that are meant for use: those of an optimizer's own eval mode, and
    any that ``stand_in`` swaps in for the block, such as an average.
    """

    def __init__(
        self,
        model: nn.Module,
        randomness: Randomness,
        *,
        loss: object = None,
        optimizer: object = None,
        stand_in: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._model, self._randomness, self._loss = model, randomness, loss
        self._optimizer, self._stand_in = optimizer, stand_in

    def __enter__(self) -> None:
        model, optimizer = self._model, self._optimizer
        optimizer_trains = optimizers.in_training_mode(optimizer)
        self._written = optimizers.parameters_of(optimizer) if optimizer_trains else []
        with ExitStack() as stack:
            stack.callback(self._randomness.restore, self._randomness.capture())
            self._outside = stack.enter_context(isolated(model, self._loss, self._written))
            stack.enter_context(self._stand_in())
            stack.callback(set_modes, model, modes_of(model))  # while those weights are still in
            model.eval()
            if optimizer_trains:
                optimizers.set_mode(optimizer, training=False)
                stack.callback(optimizers.set_mode, optimizer, training=True)
            stack.enter_context(torch.no_grad())
            self._stack = stack.pop_all()

    def __exit__(self, *error: object) -> None:
        self._stack.close()
        if self._outside.missed_an_edit():
            warnings.warn(_TOO_LARGE, RuntimeWarning, stacklevel=1)

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        """Leave the block for a while, as for a pause. Changes made meanwhile outlast the block."""
        inside = ModuleSnapshot(_modules_of(self._model, self._loss), self._written)
        random = self._randomness.capture()
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()
            inside.restore()
            self._randomness.restore(random)
