"""What Shift-Tab and the reference show is there for every public name."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import trainwidget as tw

REFERENCE = Path(__file__).resolve().parents[1] / "docs/reference.md"
MODULES = (tw, tw.views, tw.export, tw.lightning, tw.transformers)
EXPORTED = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
}


def members_of(owner):
    """The methods and properties that this package wrote, less the hooks of a framework."""
    ours = [base for base in owner.__mro__ if base.__module__.startswith("trainwidget")]
    theirs = {name for base in owner.__mro__ if base not in ours for name in vars(base)}
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    kinds = property, functools.cached_property, classmethod, staticmethod
    for name in sorted(names - theirs):
        member = inspect.getattr_static(owner, name)
        if inspect.isfunction(member) or isinstance(member, kinds):
            yield name, getattr(owner, name)


def test_every_public_name_has_a_docstring():
    bare = []
    for name, thing in EXPORTED.items():
        # A dataclass without a docstring is given its signature as one.
        if not thing.__doc__ or thing.__doc__.startswith(f"{thing.__name__}("):
            bare.append(name)
        if inspect.isclass(thing):
            bare += [f"{name}.{key}" for key, each in members_of(thing) if not inspect.getdoc(each)]
    assert bare == []


@pytest.mark.parametrize("call", [tw.Trainer.fit, tw.Trainer.start], ids=["fit", "start"])
def test_each_option_is_explained(call):
    explained = set(re.findall(r"^    (\w+): \S", inspect.getdoc(call), re.MULTILINE))
    assert explained == set(inspect.signature(call).parameters) - {"self"}


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", REFERENCE.read_text(encoding="utf-8"), re.MULTILINE))
    assert {name for name, each in EXPORTED.items() if not inspect.ismodule(each)} <= listed
