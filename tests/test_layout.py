"""The rules of docs/architecture.md that the import contracts cannot hold."""

import graphlib
import inspect
import re
from pathlib import Path

import grimp

import trainwidget as tw
from trainwidget.features.options import RunOptions

SOURCES = sorted((Path(__file__).parents[1] / "trainwidget").rglob("*.py"))


def test_no_modules_import_each_other_in_a_circle_even_for_types():
    graph = grimp.build_graph("trainwidget", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_only_its_transitions_change_the_state_of_a_run():
    assignment = re.compile(r"(control|self|_state)\.(ending|paused|until)(, [\w.]+)* = ")
    assert [file.name for file in SOURCES if assignment.search(file.read_text())] == ["state.py"]


def test_fit_has_every_option_of_a_run_with_the_same_default():
    """It spells them out for editors, which cannot read a signature that is built at import."""
    own = inspect.signature(tw.Trainer.fit).parameters
    shared = inspect.signature(RunOptions).parameters
    assert {name: own[name].default for name in shared} == {n: x.default for n, x in shared.items()}
