"""Our forward hooks on a run's own modules, and silencing the user's during an experiment."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from . import compat


class _WithoutOurHooks:
    """The ``__reduce_ex__`` of one of a module's dicts of hooks, while some in it are ours.

    ``copy.deepcopy`` and ``pickle`` call it, so a copy or a file of the model never has them.
    """

    def __init__(self, hooks: dict[int, Any]) -> None:
        self._hooks, self.ours = hooks, set[int]()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        theirs = [item for item in self._hooks.items() if item[0] not in self.ours]
        return OrderedDict, (), None, None, iter(theirs)


def ours_in(hooks: object) -> set[int]:
    """The keys of our hooks, if this is one of a module's dicts of them."""
    reducer = vars(hooks).get("__reduce_ex__") if type(hooks) is OrderedDict else None
    return reducer.ours if isinstance(reducer, _WithoutOurHooks) else set()


def users_forward_hooks(module: nn.Module) -> set[int]:
    """Their keys."""
    before, after, *_ = compat.forward_hooks(module)
    return (before.keys() - ours_in(before)) | (after.keys() - ours_in(after))


class ForwardHooks:
    """Hooks on some modules, until ``remove``. ``torch.compile`` never traces or calls them.

    ``before`` gets the module, the arguments and the keywords, and ``after`` also the output, which
    is None after an error. They enclose the user's hooks, or with ``innermost`` only ``forward``.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        before: Callable[..., None] | None = None,
        after: Callable[..., None] | None = None,
        *,
        innermost: bool = False,
    ) -> None:
        self._added: list[tuple[Any, int]] = []
        first, last = (each and compat.only_when_eager(each) for each in (before, after))
        for module in modules:
            keys = []
            # Through the base class, since TorchScript's modules hide these methods.
            if first:
                add_before = nn.Module.register_forward_pre_hook
                keys.append(add_before(module, first, prepend=not innermost, with_kwargs=True).id)
            if last:
                options = {"prepend": innermost, "with_kwargs": True, "always_call": True}
                keys.append(nn.Module.register_forward_hook(module, last, **options).id)
            for hooks in compat.forward_hooks(module):
                for key in hooks.keys() & keys:
                    vars(hooks).setdefault("__reduce_ex__", _WithoutOurHooks(hooks)).ours.add(key)
                    self._added.append((hooks, key))

    def remove(self) -> None:
        added, self._added = self._added, []
        for hooks, key in added:
            hooks.pop(key, None)
            (ours := ours_in(hooks)).discard(key)
            if not ours:
                vars(hooks).pop("__reduce_ex__", None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.remove()


@contextmanager
def hooks_muted(
    modules: Iterable[nn.Module], tensors: Iterable[Tensor], keep: Container[int] = ()
) -> Iterator[None]:
    """In the block only our hooks are called, and those whose keys are in ``keep``."""
    tables = [hooks for each in modules for hooks in compat.callable_hooks(each)]
    tables += [hooks for each in tensors for hooks in compat.gradient_hooks(each)]
    with ExitStack() as afterwards:
        for hooks in filter(None, tables):
            afterwards.callback(hooks.update, list(hooks.items()))
            afterwards.callback(hooks.clear)  # so that they come back in their order
            for key in hooks.keys() - ours_in(hooks):
                if key not in keep:
                    del hooks[key]
        yield
