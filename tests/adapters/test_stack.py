"""Setting a running ``for`` back. It needs no torch, so it runs on any Python as a script."""

import contextlib
import itertools
import sys

from trainwidget.adapters.stack import cpython
from trainwidget.adapters.stack.bytecode import names_ahead
from trainwidget.adapters.stack.frames import Frames, standing


class Detour:
    """At its ``leave``-th call, it sends its callers back to its ``to``-th."""

    def __init__(self, to, leave):
        self.calls, self.to, self.leave = 0, to, leave
        self.at_start = standing(sys._getframe(1))

    def __call__(self):
        self.calls += 1
        found = Frames(sys._getframe(1), self.at_start)
        assert found.stranger() == ("", False)
        if self.calls == self.to:
            self.places = list(map(cpython.place_of, found.counters()))
            frames = [each for each in found.frames if each.f_code.co_name != "<module>"]
            self.numbers = [
                {name: x for name, x in cpython.locals_of(each).items() if type(x) is int}
                for each in frames
            ]
        elif self.calls == self.leave:
            for counter, place in zip(found.counters(), self.places, strict=True):
                cpython.move(counter, place)
            for frame, numbers in zip(found.frames, self.numbers, strict=False):
                cpython.set_locals(frame, numbers)


def lazily(items):
    with contextlib.nullcontext():
        for each in items:  # noqa: UP028  (as tqdm does)
            yield each


def nested(to, leave):
    def epoch(number):
        nonlocal total
        for index, (letter, _) in enumerate(zip([7, 8], itertools.count()), 1):
            detour()
            total += 1
            seen.append((number, index, letter, total))

    seen, total = [], 0
    for _ in {"a": "loop that was there before"}:
        detour = Detour(to, leave)
        try:
            with contextlib.nullcontext():
                for number in lazily(range(10, 16, 2)):
                    epoch(number)
        finally:
            total = None
    return seen


def test_loops_go_back_from_anywhere_to_anywhere():
    plain = nested(0, 0)
    for to, leave in itertools.combinations(range(1, 7), 2):
        assert nested(to, leave) == plain[: leave - 1] + plain[to - 1 :]


def test_the_names_of_code_that_cannot_run_again_are_left_out():
    code = compile("a = 1\nfor i, (j, k) in b.steps(3):\n    c = [d for _ in e]\nf", "", "exec")
    assert names_ahead(code).methods == {"steps"}
    space = {"b": type("", (), {"steps": lambda _: Looking()}), "e": [], "f": 0}

    class Looking:
        def __iter__(self):
            frame = sys._getframe(1)
            space["names"] = names_ahead(code, frame.f_lasti)
            return iter(())

    exec(code, space)
    assert space["names"].used - {".0", "_"} == set("ijkcdef")
    assert space["names"].targets - {"_"} == set("ijk")


if __name__ == "__main__":
    test_loops_go_back_from_anywhere_to_anywhere()
    test_the_names_of_code_that_cannot_run_again_are_left_out()
    print(sys.version.split()[0], "passed")
