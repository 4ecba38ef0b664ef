"""``python -m benchmarks.lesson_promises [number ...]``: does what the lessons say come true?

Each lesson's own cells are run without their speed limits. The moves that it suggests making by
hand are made through ``replay=``. Lessons 2, 3, 4, 5, 7, 8, 9 and 11 are covered.
"""

import contextlib
import io
import sys
from pathlib import Path
from unittest.mock import patch

import nbformat
import torch

import trainwidget as tw
from trainwidget.core.control.control import Control
from trainwidget.core.record import Record
from trainwidget.core.run import record_of
from trainwidget.features import viewer

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
broken: list[str] = []


class Lesson:
    def __init__(self, number):
        (path,) = NOTEBOOKS.glob(f"{number:02}-*.ipynb")
        cells = nbformat.read(path, 4).cells
        self.cells = {cell.id: cell.source for cell in cells if cell.cell_type == "code"}
        self.names, self.printed_by = {}, {}
        print(f"\n{path.name}")
        for cell in self.cells:
            self.run(cell)

    def run(self, cell, old="", new=""):
        assert old in self.cells[cell]
        with contextlib.redirect_stdout(printed := io.StringIO()):
            exec(self.cells[cell].replace(old, new), self.names)
        self.printed = self.printed_by[cell] = printed.getvalue()

    def steer(self, cell, *moves):
        self.names["moves"] = list(moves)
        self.run(cell, "    seed=0,\n", "    seed=0, replay=moves,\n")

    def __getitem__(self, name):
        return self.names[name]


def promise(text, kept, *figures):
    print(f"  {'ok    ' if kept else 'BROKEN'} {text}", *(f"{each:.3g}" for each in figures))
    if not kept:
        broken.append(text)


def last(run, name="valid/accuracy"):
    return run.history.epochs[-1][name]


def layers(run):
    return record_of(run).views[0].content["rows"]


def learning_rate():
    lesson = Lesson(2)
    low, high, found, scheduled = (lesson[n] for n in ("low", "high", "found", "scheduled"))
    train, update = lesson["train"], max(row["update"] for row in layers(low))
    promise("too low: the loss hardly falls", last(low, "valid/loss") > 2, last(low, "valid/loss"))
    promise("too low: tiny updates", update < 1e-3, update)
    raised = last(train("", 1e-3, replay=[tw.at(150).set_lr(32e-3)]))
    promise("five doublings get past 90%", raised > 0.9, raised)
    peak, dead = high.history["valid/accuracy"].values.max(), layers(high)[1]["dead"]
    promise("too high: a quick start, a collapse", peak > 0.45 > last(high), peak, last(high))
    promise("too high: most units die", dead > 0.75, dead)
    alarms = record_of(high).notice
    promise("too high: no alarm holds up Run All", alarms is None)
    ends = [last(train("", 0.35, replay=[tw.at(step).set_lr(0.05)])) for step in (80, 150, 200)]
    kept = ends[0] > 0.9 > ends[1] > 0.15 > ends[2]
    promise("a lower rate saves all, then less, then nothing", kept, *ends)
    promise("the offer trains well", last(found) > 0.95, lesson["offer"], last(found))
    promise("0.2 is several times the offer", lesson["offer"] < 0.1)
    constant = last(train("", 0.2))
    kept = last(scheduled) > max(0.95, constant + 0.1)
    promise("the schedule tames 0.2", kept, last(scheduled), constant)
    tried, winners = lesson["tried"], []
    promise("the largest of the three is kept", tried.lr == 0.03 and len(tried.branches) == 2)
    for _ in range(3):
        rate = tried.lr
        tried.try_out("lr", [rate / 3, rate, rate * 3], steps=100)
        winners.append(tried.lr / rate)
    promise("the largest does not go on winning", min(winners) <= 1, *winners)
    tried.stop()
    figures = lesson["before"], lesson["after"]
    promise("cooling down lowers the loss", figures[1] < figures[0], *figures)
    lesson["cooled"].stop()


def playground():
    lesson = Lesson(3)

    def turned(step=0, **knobs):
        lesson.steer("train", *(tw.at(step).set_knob(*each) for each in knobs.items()))
        return last(lesson["run"])

    promise("the spirals are learnt", last(lesson["run"]) > 0.97, last(lesson["run"]))
    promise("no activation cannot", (score := turned(activation="none")) < 0.75, score)
    promise("four units cannot", (score := turned(units=4)) < 0.85, score)
    promise("four units do for rings", (score := turned(units=4, data="rings")) > 0.97, score)
    score, trained = turned(noise=0.5), last(lesson["run"], "train/accuracy")
    promise("noise caps the accuracy", score < min(0.8, trained), score, trained)
    promise("new data is learnt half way", (score := turned(600, data="rings")) > 0.97, score)
    lesson["run"].undo()
    score = lesson["run"].evaluate(lesson["valid"])["accuracy"]
    promise("Undo brings the spirals back", lesson["shape"].value == "spirals" and score > 0.9)
    lesson["run"].stop()


def overfitting():
    lesson = Lesson(4)
    run = lesson["run"]
    ghost = run.branches[0].history
    losses, scores = ghost["valid/loss"].values, ghost["valid/accuracy"].values
    promise("the validation loss rises", losses[-1] > 1.5 * losses[0], losses[0], losses[-1])
    promise("its accuracy does not fall", 0 <= scores[-1] - scores[0] < 0.08, scores[0], scores[-1])
    trained = last(run, "train/accuracy")
    kept = last(run) > scores[-1] + 0.02 and trained < ghost["train/accuracy"].values[-1] - 0.2
    promise("dropout beats the ghost", kept, last(run), trained)

    def instead(*turn):
        run.undo()
        assert (run.progress.step, run.knobs["dropout"]) == (400, 0)
        best = run.best.step
        run.set_knob(*turn)
        run.resume()
        run.wait()
        return best

    best = instead("weight_decay", 1.0)
    promise("the star is near step 300", 200 <= best <= 380, best)
    kept = last(run, "valid/loss") < 1.1 * losses[0] and last(run) < scores[-1] + 0.01
    promise("weight decay stops the rise alone", kept, last(run, "valid/loss"), last(run))
    instead("dropout", 0.8)
    trained = last(run, "train/accuracy")
    promise("too much dropout underfits", trained < last(run) < 0.55, trained, last(run))


def transfer_learning():
    lesson = Lesson(5)
    run, to_beat = lesson["transfer"], lesson["to_beat"]
    trained, head = last(lesson["scratch"], "train/accuracy"), run.history.epochs[29]
    promise("from scratch it memorises", trained == 1 and to_beat < 0.93, to_beat)
    promise("the head comes close", abs(head["valid/accuracy"] - to_beat) < 0.06)
    sizes = [phase.trainable for phase in run.plan]
    promise("245 of about 8,000 weights", sizes[0] == 245 and 7500 < sizes[1] < 8500, *sizes)
    promise("fine-tuning goes past", last(run) > to_beat + 0.02, last(run))
    lesson.steer("transfer", tw.at(130).set_lr(0.1))
    soon = lesson["transfer"].history.epochs[34]["valid/accuracy"]
    promise("a rate of 0.1 wipes it out", soon < 0.5, soon)
    lesson.run("setup", "[:100]", "[100:200]")
    lesson.run("scratch"), lesson.run("transfer")
    other, to_beat = last(lesson["transfer"]), lesson["to_beat"]
    promise("the gain holds on other examples", other > to_beat, other, to_beat)


def rescue_and_replay():
    lesson = Lesson(7)
    wrecked, rescued = lesson["wrecked"], lesson["rescued"]
    dead = max(row["dead"] or 0 for row in layers(wrecked))
    promise(
        "the slip does lasting damage", last(wrecked) < 0.15 and dead > 0.9, last(wrecked), dead
    )
    back = [event["step"] for event in rescued.events if event["kind"] == "rescue"]
    promise("the stub has its name", [b.name for b in rescued.branches] == ["lr 3 at step 200"])
    spared = lesson["spared"]
    skips = [event for event in spared.events if event["kind"] == "skip_batch"]
    kept = len(skips) == 6 and spared.lr == 0.05 and last(spared) > 0.9
    promise("a bad batch is left out in each epoch, at the same rate", kept, last(spared))
    promise("the rescue goes back to 200", back == [200] and last(rescued) > 0.95, last(rescued))
    promise("replays are exact", lesson.printed.count("Same weights: True") == 2)
    for step in (30, 150, 450):
        run = lesson["train"](replay=[tw.at(step).set_lr(3.0)], rescue=True, show=False)
        (soon,) = [e["from_step"] - step for e in run.events if e["kind"] == "rescue"]
        promise(f"a slip at step {step} is caught", soon < 15 and last(run) > 0.95, soon)


def own_loop():
    lesson = Lesson(8)
    promise("the replay is exact", "Same weights: True" in lesson.printed_by["replay"])

    def plain(**options):
        return lesson["train"](show=False, **options)

    def hugging_face(**options):
        lesson.names["options"] = options
        lesson.run("transformers", "Watch(show=slowly)", "Watch(show=False, **options)")
        return lesson["watch"].run

    for train, way, steps in [(plain, "rescue", (90, 300)), (hugging_face, "rescue", (170,))]:
        sound = last(train())
        for step in steps:
            slip, where = [tw.at(step).set_lr(1.0)], f"{train.__name__}, a slip at step {step}"
            ruined = last(train(replay=slip))
            promise(f"{where} ruins it", ruined < sound - 0.05, ruined, sound)
            run = train(replay=slip, rescue=True)
            went_back = any(event["kind"] == way for event in run.events)
            promise(f"{where} is rescued", went_back and last(run) > sound - 0.03, last(run))


def gan():
    lesson = Lesson(9)
    collapsed, undone = (float(lesson.printed_by[c].split()[-1]) for c in ("collapse", "undo"))
    promise("the move collapses the pictures", collapsed < 0.1, collapsed)
    promise("undo brings them back", undone > 0.7, undone)
    moves = [tw.at(800).set_knob("lr/maker", 0.2), tw.at(1100).set_knob("lr/maker", 1e-3)]
    run = lesson["train"](replay=moves, show=False)
    left = lesson["variety"](run.model)
    promise("the old rate does not bring them back", left < 0.1, left)
    run.undo()
    run.undo()
    back = lesson["variety"](run.model)
    promise("two undos do", run.progress.step == 800 and back > 0.5, back)


def language_model():
    lesson = Lesson(11)
    lines = "".join(lesson.printed_by[each] for each in ("loop", "ruin", "cool", "on")).splitlines()
    first, ruined, undone, cooled, uncooled, longer = (float(x.split()[1][:-1]) for x in lines)
    known, texts = set(lesson["text"].split()), lesson["run"].samples["writing"]
    early, late = (
        sum(word in known for word in words) / len(words)
        for words in (texts[step].split()[1:] for step in (min(texts), max(texts)))
    )
    promise("from noise to words", early < 0.2 and late > 0.5, early, late)
    promise("the rate ruins it", ruined > 2 * first, ruined)
    promise("undo brings the very same text", lines[2] == lines[0], undone)
    promise("cooling beats as many plain steps", cooled < uncooled - 0.05, cooled, uncooled)
    promise("more steps and a cool-down beat that", longer < cooled, longer)
    kept = lesson["exam"](lesson["finished"])
    promise("the finished model is kept", round(kept, 2) == cooled, kept)
    lesson["yours"].stop()


LESSONS = {
    "2": learning_rate,
    "3": playground,
    "4": overfitting,
    "5": transfer_learning,
    "7": rescue_and_replay,
    "8": own_loop,
    "9": gan,
    "11": language_model,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    with (
        patch.object(Control, "_delay", lambda self: 0),
        patch.object(Record, "watched", True),
        patch.object(viewer, "SHARE_OF_TIME", 0.005),
        contextlib.redirect_stderr(io.StringIO()),  # the progress bars
    ):
        for number in sys.argv[1:] or LESSONS:
            LESSONS[number]()
    sys.exit(f"{len(broken)} promises are broken." if broken else 0)
