"""Running a model without leaving a trace. Validation, predict, evaluate and views all do it so."""

import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator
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
_CONSTANTS = frozenset({type(None), bool, int, float, str})
_TOO_LARGE = (
    "The model writes into its own weights in eval mode, and is too large to copy, so validation "
    "and predict change it. Write only if self.training, or to a buffer."
)


class ModuleSnapshot:
    """What a forward pass can change in some modules: their attributes, buffers and weights.

    Buffers and ``written`` tensors are copied. So are the others, from the smallest up to a limit.
    """

    def __init__(self, modules: Iterable[nn.Module], written: Iterable[Tensor] = ()) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._empty: list[Any] = []
        self._tensors: dict[int, Tensor] = {}
        self._undo: list[Callable[[], object]] = []
        sure = set(map(id, written := list(written)))
        self._visit(written)
        for module in modules:
            slots = compat.buffer_slots(module)
            sure.update(id(each) for _, each in slots.items())
            if getattr(module, "max_norm", None) is not None:  # an embedding
                sure.update(map(id, module.parameters(recurse=False)))
            if isinstance(module, torch.jit.ScriptModule):
                self._visit([*module.parameters(recurse=False), *module.buffers(recurse=False)])
                self._undo += [partial(slots.__setitem__, *item) for item in slots.items()]
                continue
            self._visit(vars(module))
            if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                self._undo.append(partial(setattr, module, "__class__", type(module)))
        self._uncopied: list[Tensor] = []
        room = _MOST_BYTES
        sizes = {key: 0 if key in sure else _size_of(each) for key, each in self._tensors.items()}
        for key in sorted(sizes, key=sizes.__getitem__):
            tensor, room = self._tensors[key], room - sizes[key]
            self._keep(tensor, copy=room >= 0 or id(tensor) in sure)
        self._edits = compat.edit_count(self._uncopied)

    def _visit(self, value: Any) -> None:
        if isinstance(value, (dict, list, set, deque)):
            if id(value) in self._containers or ours_in(value):  # those may be removed meanwhile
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
        elif type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_inference():
            pass
        elif tensor.layout != torch.strided or tensor.is_nested:
            edits = compat.edit_count([tensor])
            self._undo.append(partial(_put_back_sparse, tensor, tensor.detach().clone(), edits))
        else:
            values, grad = tensor.data, tensor.grad if tensor.is_leaf else None
            saved = values.clone() if copy else None
            self._undo.append(partial(_put_back, tensor, values, saved, grad))
            if not copy:
                self._uncopied.append(tensor)

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, saved in self._containers.values():
            if not _same(_contents(container), saved):
                _refill(container, saved)
        for undo in self._undo:
            undo()

    def missed_an_edit(self) -> bool:
        return compat.edit_count(self._uncopied) != self._edits


def _size_of(tensor: Tensor) -> int:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.nbytes if dense else 0  # the others are not copied by their size


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _same(now: list[Any], saved: list[Any]) -> bool:
    return len(now) == len(saved) and all(map(is_, now, saved))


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


def _put_back(tensor: Tensor, values: Tensor, saved: Tensor | None, grad: Tensor | None) -> None:
    """Through ``.data``, so that neither autograd nor a checkpoint takes it for an edit."""
    if tensor.data_ptr() != values.data_ptr() or tensor.shape != values.shape:
        tensor.data = values
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad
    if saved is None or 0 in values.stride():  # an expanded tensor cannot be written to
        return
    if not (values.is_cpu and values.equal(saved)):  # elsewhere, comparing would be a wait
        values.copy_(saved)


def _put_back_sparse(tensor: Tensor, saved: Tensor, edits: int) -> None:
    if compat.edit_count([tensor]) != edits:
        with torch.no_grad():
            tensor.copy_(saved)


def _make_lazy(tensor: Tensor, kind: type[Tensor]) -> None:
    if type(tensor) is not kind:
        tensor.grad, tensor.data = None, tensor.new_empty(0)
        tensor.__class__ = kind


class LazyModules:
    """They draw their weights in their first forward pass, and so again after going back."""

    def __init__(self, model: nn.Module) -> None:
        self._snapshots = {}
        for path, module in model.named_modules():
            own = [*module.named_parameters(path, False), *module.named_buffers(path, False)]
            if lazy := [name for name, each in own if nn.parameter.is_lazy(each)]:
                self._snapshots[compat.plain_name(lazy[0])] = ModuleSnapshot([module])

    def unmake_all_but(self, saved: Container[str]) -> None:
        for name, snapshot in self._snapshots.items():
            if name not in saved:
                snapshot.restore()


class IsolatedEval:
    """A block in eval mode and without gradients, after which all is as it was.

    That covers the modes, the random state, a snapshot of the model and the loss, and the
    weights of an optimizer that has modes. ``stand_in`` gives the model other weights for a block.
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
        self._stand_in, self._standing_in = stand_in, ExitStack()
        self._model, self._randomness, self._optimizer = model, randomness, optimizer
        self._roots = [model, *([loss] if isinstance(loss, nn.Module) else [])]

    def _snapshot(self, written: Iterable[Tensor]) -> ModuleSnapshot:
        return ModuleSnapshot([each for root in self._roots for each in root.modules()], written)

    def __enter__(self) -> None:
        self._switches = optimizers.in_training_mode(self._optimizer)
        self._written = optimizers.parameters_of(self._optimizer) if self._switches else []
        self._outside = self._snapshot(self._written)
        self._random, self._modes = self._randomness.capture(), modes_of(self._model)
        self._had_gradients = torch.is_grad_enabled()
        self._standing_in.enter_context(self._stand_in())
        self._model.eval()
        if self._switches:
            optimizers.set_mode(self._optimizer, training=False)
        torch.set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        torch.set_grad_enabled(self._had_gradients)
        if self._switches:
            optimizers.set_mode(self._optimizer, training=True)
        set_modes(self._model, self._modes)
        self._standing_in.close()
        self._outside.restore()  # last, since a switch of modes there and back may round
        self._randomness.restore(self._random)
        if self._outside.missed_an_edit():
            warnings.warn(_TOO_LARGE, RuntimeWarning, stacklevel=1)

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        """Within a look, hand the model back for a while. What is done to it then is kept."""
        inside, random = self._snapshot(self._written), self._randomness.capture()
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()
            inside.restore()
            self._randomness.restore(random)
