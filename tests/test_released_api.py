"""What a release offered is still there. ``released_api.json`` only ever grows.

At a release, ``python -m tests.test_released_api`` adds what is new.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest

import trainwidget as tw
from tests.support import blobs, loader, trainer

FILE = Path(__file__).with_name("released_api.json")


def parameters_of(function):
    """Each one as "name", "name=default", or with "*" in front if it takes only a keyword."""
    return [
        "*" * (each.kind == each.KEYWORD_ONLY)
        + each.name
        + ("" if each.default is each.empty else f"={shown(each.default)}")
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]


def shown(default):
    return type(default).__name__ if dataclasses.is_dataclass(default) else repr(default)


def members_of(name, kind):
    fields = [each.name for each in dataclasses.fields(kind)] if is_data(kind) else []
    inherited = {member for base in kind.__mro__ if is_foreign(base) for member in dir(base)}
    for member in {*dir(kind), *fields} - inherited:
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}", parameters_of(value) if inspect.isroutine(value) else None


def is_data(kind):
    return dataclasses.is_dataclass(kind)


def is_foreign(kind):
    return not kind.__module__.startswith("trainwidget")


def present_api():
    api = {}
    for module in (tw, tw.views, tw.lightning, tw.transformers):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            made_by_users = not (inspect.ismodule(value) or name.endswith(("Error", "Run")))
            api[name] = parameters_of(value) if made_by_users else None
            if inspect.isclass(value):
                api.update(members_of(name, value))
    run = trainer().start(loader(), blobs(), epochs=2, paused=True, show=False)
    run.advance(8), run.rewind(7)
    handed_out = {name: getattr(run, name) for name in ("progress", "best", "times", "memory")}
    handed_out |= {"history": run.history, "history[name]": run.history["lr"]}
    handed_out |= {"plan[i]": run.plan[0], "branches[i]": run.branches[0]}
    handed_out |= {"memory.nodes": run.memory.nodes, "find_lr()": run.find_lr()}
    run.stop()
    for name, value in handed_out.items():
        api.update(members_of(f"run.{name}", type(value)))
        api.update((f"run.{name}.{n}", None) for n in getattr(value, "__dict__", ()) if n[0] != "_")
    return api


@pytest.fixture(scope="module")
def present():
    return present_api()


def test_every_released_name_is_there(present):
    assert json.loads(FILE.read_text()).keys() - present.keys() == set()


def test_every_released_call_still_works(present):
    for name, released in json.loads(FILE.read_text()).items():
        now = present[name] or []
        by_position = [each for each in released or () if not each.startswith("*")]
        for old, new in zip(by_position, now[: len(by_position)], strict=True):
            assert new == old or new.startswith(f"{old}="), name
        assert {each for each in released or () if each.startswith("*")} <= set(now), name
        assert all("=" in each for each in now if each not in (released or ())), name


if __name__ == "__main__":
    released = present_api() | (json.loads(FILE.read_text()) if FILE.exists() else {})
    lines = [f"  {json.dumps(name)}: {json.dumps(released[name])}" for name in sorted(released)]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
