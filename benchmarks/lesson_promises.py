"""``python -m benchmarks.lesson_promises [number ...]``: does what the lessons say come true?

Each lesson's own cells are run without their speed limits. The moves that it suggests making by
hand are made through ``replay=`` or from code. ``--seed`` takes the place of the lessons' seed 0,
to show whether a promise rests on luck.
"""

import argparse
import contextlib
import io
import re
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import nbformat
import numpy as np
import torch
from scipy.signal import find_peaks

import trainwidget as tw
from trainwidget.core.control.control import Control
from trainwidget.core.record import Record
from trainwidget.core.run import record_of, send
from trainwidget.features import viewer
from trainwidget.hosts.script import ScriptHost

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
broken: list[str] = []


class Lesson:
    seed = 0

    def __init__(self, number):
        (path,) = NOTEBOOKS.glob(f"{number:02}-*.ipynb")
        cells = nbformat.read(path, 4).cells
        self.cells = {cell.id: cell.source for cell in cells if cell.cell_type == "code"}
        self.texts = {cell.id: cell.source for cell in cells if cell.cell_type == "markdown"}
        self.names, self.printed_by = {"__name__": "__main__"}, {}
        print(f"\n{path.name}")
        for cell in self.cells:
            self.run(cell)
        runs = [each for each in self.names.values() if isinstance(each, tw.Run)]
        kinds = [{event["kind"] for event in run.events} for run in runs]
        pausing = [each for each in kinds if "alarm" in each and "rescue" not in each]
        promise("no alarm holds up Run All", not pausing)

    def run(self, cell, *edits):
        """``edits`` are an old text and a new one, in turns."""
        source = self.cells[cell]
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        with contextlib.redirect_stdout(printed := io.StringIO()):
            exec(re.sub(r"(seed[=(])0\b", rf"\g<1>{self.seed}", source), self.names)
        self.printed = self.printed_by[cell] = printed.getvalue()

    def steer(self, cell, *moves):
        self.names["moves"] = list(moves)
        self.run(cell, "    seed=0,\n", "    seed=0, replay=moves,\n")

    def start_paused(self, cell):
        self.run(cell, ".fit(", ".start(", "    seed=0,\n", "    seed=0, paused=True,\n")

    def __getitem__(self, name):
        return self.names[name]


def promise(text, kept, *figures):
    print(f"  {'ok    ' if kept else 'BROKEN'} {text}", *(f"{each:.3g}" for each in figures))
    if not kept:
        broken.append(text)


def alarmed(run):
    """Resume with alarms that pause, as in a notebook. True if one did before the end."""
    record, halted = record_of(run), threading.Event()

    def look():
        if record.ended or (record.state == "paused" and record.notice):
            halted.set()

    with patch.object(ScriptHost, "shows_pauses", lambda self: True):
        unsubscribe = record.subscribe(look)
        run.resume()
        halted.wait()
        unsubscribe()
    return not record.ended


def same_weights(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


def mean_loss(run, first, stop=None):
    return run.history["train/loss"].values[first:stop].mean()


def last(run, name="valid/accuracy"):
    return run.history.epochs[-1][name]


def layers(run):
    return record_of(run).views[0].content["rows"]


def quickstart():
    lesson = Lesson(1)
    plan, valid = lesson["run"], (lesson["X_valid"], lesson["y_valid"])
    promise("the plan reads over 96%", lesson["accuracy"] > 0.96, lesson["accuracy"])
    gaps = [row["valid/accuracy"] - row["train/accuracy"] for row in plan.history.epochs]
    share = np.mean(np.array(gaps) > 0)
    promise("training accuracy is mostly below validation", share > 0.8, share)
    lesson.start_paused("train")
    run = lesson["run"]
    run.advance(100)
    run.set_lr(8 * run.lr)
    run.advance(200)
    faster, usual = mean_loss(run, 250), mean_loss(plan, 250, 300)
    promise("three doublings make the loss fall faster", faster < 0.8 * usual, faster, usual)
    run.next_phase()
    run.advance(100)
    promise("Next phase ends the warm-up", run.progress.phase == "learn" and run.lr == 1e-3)
    before = run.evaluate(valid)
    run.set_lr(1)
    run.advance(30)
    promise("a rate of 1 does damage", (ruined := run.evaluate(valid)["accuracy"]) < 0.3, ruined)
    run.undo()
    promise("Undo takes it back", run.evaluate(valid) == before, before["accuracy"])
    run.stop()


def learning_rate():
    lesson = Lesson(2)
    low, high, found, scheduled = (lesson[n] for n in ("low", "high", "found", "scheduled"))
    train, update = lesson["train"], max(row["update"] for row in layers(low))
    promise("too low: the loss hardly falls", last(low, "valid/loss") > 2, last(low, "valid/loss"))
    promise("too low: tiny updates", update < 1e-3, update)
    raised = last(train("", 1e-3, replay=[tw.at(150).set_lr(32e-3)]))
    promise("five doublings get past 90%", raised > 0.9, raised)
    least, dead = min(mean_loss(high, at, at + 10) for at in range(150)), layers(high)[1]["dead"]
    end = mean_loss(high, -43)
    promise("too high: the loss falls, and climbs back", end > least + 0.5, least, end)
    promise("too high: most units die", dead > 0.75, dead)
    ends = []
    for step in (300, 39):
        high.rewind(step)
        high.set_lr(0.05)
        high.resume()
        ends.append(last(high.wait()))
    promise("a lower rate saves it early, and not late", ends[1] > 0.9 and ends[0] < 0.7, *ends)
    promise("the offer trains well", last(found) > 0.95, lesson["offer"], last(found))
    promise("0.2 is several times the offer", lesson["offer"] < 0.1)
    constant = last(train("", 0.2))
    kept = last(scheduled) > max(0.95, constant)
    promise("the schedule tames 0.2", kept, last(scheduled), constant)
    tried, winners = lesson["tried"], []
    promise("the largest of the three is kept", tried.lr == 0.03 and len(tried.branches) == 2)
    for _ in range(3):
        rate = tried.lr
        tried.try_out("lr", [rate / 3, rate, rate * 3], steps=100)
        winners.append(tried.lr / rate)
    promise("the largest does not go on winning", min(winners) <= 1, *winners)
    valid, loser = lesson["valid"], tried.branches[-1].name
    kept = tried.evaluate(valid)
    tried.switch(loser)
    lost = tried.evaluate(valid)
    tried.switch(tried.branches[-1].name)
    promise("a loser can be taken up, and left again", tried.evaluate(valid) == kept != lost)
    tried.stop()
    figures = lesson["before"], lesson["after"]
    promise("cooling down lowers the loss", figures[1] < figures[0], *figures)
    cooled = lesson["cooled"]
    promise("Undo leaves it as a branch", (cooled.progress.step, len(cooled.branches)) == (200, 1))
    cooled.advance(200)
    cooled.cool_down()
    promise("it trains on, and cools down again", cooled.wait().progress.step == 480)


def playground():
    lesson = Lesson(3)

    def turned(step=0, **knobs):
        lesson.steer("train", *(tw.at(step).set_knob(*each) for each in knobs.items()))
        return last(lesson["run"])

    def turned_after(**knob):
        """As the dashboard does it, once the run has finished."""
        run = lesson["run"]
        run.add_epochs(120)
        run.set_knob(*knob.popitem())
        return run.wait().evaluate()["accuracy"]

    first = lesson["run"].knobs
    promise("the spirals are learnt", last(lesson["run"]) > 0.97, last(lesson["run"]))
    promise("after the finish, two units cannot", (score := turned_after(units=2)) < 0.85, score)
    promise("nor can they do rings then", (score := turned_after(data="rings")) < 0.95, score)
    promise("eight can then", (score := turned_after(units=8)) > 0.97, score)
    promise("no activation cannot", (score := turned(activation="none")) < 0.75, score)
    promise("two units cannot", (score := turned(units=2)) < 0.85, score)
    promise("nor can they do rings", (score := turned_after(data="rings")) < 0.95, score)
    promise("eight can", (score := turned_after(units=8)) > 0.97, score)
    lesson["run"].rewind(0)
    promise("Reset puts the knobs back", lesson["run"].knobs == first)
    lesson["run"].stop()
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
    lesson["transfer"].undo()
    back = lesson["transfer"].evaluate()["accuracy"]
    promise("Undo brings it back", back > head["valid/accuracy"] - 0.03, back)
    lesson["transfer"].stop()
    lesson.run("setup", "[:100]", "[100:200]")
    lesson.run("scratch"), lesson.run("transfer")
    other, to_beat = last(lesson["transfer"]), lesson["to_beat"]
    promise("the gain holds on other examples", other > to_beat, other, to_beat)


def time_series():
    lesson = Lesson(6)
    classifier, forecaster = lesson["classifier"], lesson["forecaster"]
    days = len(lesson["X"]), len(lesson["X_test"])
    promise("67 days to learn from, and 1,029 to test on", days == (67, 1029))
    counts = classifier.history["valid/accuracy"].values * 13
    promise("validation moves in thirteenths", np.allclose(counts, counts.round(), atol=1e-3))
    score = classifier.evaluate((lesson["X_test"], lesson["y_test"]))["accuracy"]
    promise("the classifier leaves chance behind", score > 0.85, score)
    error = forecaster.evaluate()["mae"]
    lines = record_of(forecaster).display.reference["mae"].values()
    promise("the error falls below both lines", len(lines) == 2 and error < min(lines), error)
    network, seasonal = map(float, re.findall(r"(\S+) ppm", lesson.printed))
    promise("it beats the seasonal naive guess in 2001", network < seasonal, network, seasonal)
    forecaster.rewind(0)
    promise("untrained, it is flat", np.ptp(forecaster.forecast().to_numpy()) < 1e-3)
    forecaster.stop()
    lesson.run("forecast", "window=104", "window=4", "    season=52,\n", "")
    short = lesson["forecaster"].evaluate()["mae"]
    promise("four weeks err more than twice as much", short > 2 * error, short, error)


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
    data = (lesson["X"], lesson["y"]), (lesson["X_valid"], lesson["y_valid"])
    run = lesson["new_trainer"](0.05).start(*data, epochs=12, seed=lesson.seed, paused=True)
    run.advance(150)
    run.set_lr(3)
    has_paused, notice = alarmed(run), record_of(run).notice
    promise("by hand, it pauses within a few steps", has_paused and run.progress.step < 165)
    if has_paused:
        send(run, notice.offer).result()
        kept = notice.offer_label.startswith("Rescue") and last(run.wait()) > 0.95
        promise("the Rescue button saves it", kept, last(run))


def own_loop():
    lesson = Lesson(8)
    promise("the replay is exact", "Same weights: True" in lesson.printed_by["replay"])

    def plain(**options):
        return lesson["train"](show=False, **options)

    def hugging_face(**options):
        lesson.names["options"] = options
        lesson.run("transformers", "Watch(show=slowly)", "Watch(show=False, **options)")
        return lesson["watch"].run

    def lightning(**options):
        lesson.names["watch"] = watch = tw.lightning.Watch(show=False, **options)
        lesson.run("lightning", "tw.lightning.Watch(show=slowly)", "watch")
        return watch.run

    def rates(run):
        return run.history["lr"].values

    sound = {plain: lesson["run"], hugging_face: lesson["watch"].run, lightning: lightning()}
    promise("nothing is left out of going back", not any(x.untracked for x in sound.values()))
    usual = rates(sound[plain])
    ratios = (
        rates(plain(replay=[tw.at(100).set_lr(8 * float(usual[100]))]))[100:500] / usual[100:500]
    )
    promise("a doubled rate goes on along the cosine", np.allclose(ratios, 8, rtol=0.01))
    noisy = plain(replay=[tw.at(100).set_knob("noise", 0.5)])
    losses = last(noisy, "train/loss"), last(noisy, "valid/loss")
    promise("noise lifts the training loss above validation", losses[0] > losses[1], *losses)
    steps = sound[lightning].history.epochs[0]["steps"]
    promise("a step of Lightning is two batches", steps == (len(lesson["loader"]) + 1) // 2)
    usual = rates(sound[hugging_face])
    peak = rates(hugging_face(replay=[tw.at(50).set_lr(float(usual[50]) / 2)])).max()
    promise("halved, the warm-up peaks at half", abs(peak / usual.max() - 0.5) < 0.01, peak)
    for train, step in [(plain, 90), (plain, 300), (lightning, 100), (hugging_face, 170)]:
        slip, where = [tw.at(step).set_lr(1.0)], f"{train.__name__}, a slip at step {step}"
        ruined, good = last(train(replay=slip)), last(sound[train])
        promise(f"{where} ruins it", ruined < good - 0.05, ruined, good)
        run = train(replay=slip, rescue=True)
        promise(
            f"{where} leaves no trace once rescued", same_weights(run.model, sound[train].model)
        )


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


def broken_runs():
    lesson = Lesson(10)
    faults = {
        "first": "not_in_optimizer",
        "second": "rate_too_low",
        "third": "double_softmax",
        "fourth": "gradients_not_cleared",
        "fifth": "unshuffled",
    }
    found, losses = {}, {name: lesson[name].history["train/loss"].values for name in faults}
    for name, kind in faults.items():
        run, mended = lesson[name], lesson[f"{name}_mended"]
        found[name] = report = record_of(run).report
        promise(f"the {name} is {kind}", [each.kind for each in report] == [kind])
        kept = last(mended) > max(0.9, last(run) + 0.1) and not mended.diagnose()
        kept = kept and last(mended, "valid/loss") < 0.4
        promise("mended, it is past both lines", kept, last(mended), last(mended, "valid/loss"))
    promise("the first only jitters", np.ptp(losses["first"]) < 0.25)
    warned = any(each["kind"] == "warning" for each in lesson["first"].events)
    promise("its note above the charts tells", warned or record_of(lesson["first"]).notice)
    promise("the second has its curve", np.allclose(losses["first"], losses["second"], atol=0.02))
    offer = found["second"][0].cure.lr
    promise("the rate offered is the one used", offer == lesson["second_mended"].lr, offer)
    early, late, score = (
        losses["third"][:50].min(),
        losses["third"][-20:].mean(),
        last(lesson["third"]),
    )
    promise("the third is late, and ends near 2", early > 2.2 and 1.8 < late < 2.2, early, late)
    promise("with half of its answers right", score > 0.5, score)
    waves = np.convolve(losses["fourth"], np.ones(12) / 12, "valid")
    climbs = waves - np.minimum.accumulate(waves)
    kept = climbs.max() > 0.3 and climbs[climbs.argmax() :].min() < climbs.max() - 0.2
    promise("the fourth falls, climbs and falls", kept, climbs.max())
    epochs = np.pad(losses["fifth"].reshape(4, -1), [(0, 0), (1, 0)])
    teeth = [len(find_peaks(each, prominence=0.3)[0]) for each in epochs]
    kept = teeth == [10] * 4 and not record_of(lesson["fifth"]).display.smooth
    promise("the fifth has ten teeth an epoch, not smoothed", kept, *teeth)
    promise("chance is given as 10%", "10% by chance" in found["fifth"][0].text)
    promise("nothing is left out of going back", not lesson["yours"].untracked)

    run, sound = lesson["mislabelled"], lesson["yours"]
    promise("wrong labels do not show", last(run) > 0.9 and not run.diagnose(), last(run))
    wrong, before = [each for each in lesson["suspects"].index if each < 20], mean_loss(run, -42)
    promise("most are among the 24 suspects, with others", 15 <= len(wrong) < 24, len(wrong))
    run.rewind(0)
    run.drop_samples(wrong)
    run.resume()
    after = mean_loss(run.wait(), -42)
    promise("Drop and retrain lowers the loss", after < 0.85 * before, before, after)

    def tried(row):
        arguments = re.findall(r"^\| `(.*?)` \|", lesson.texts["try"], re.MULTILINE)[row]
        lesson.run("by-hand", "sgd(model)", arguments)
        return lesson["yours"], alarmed(lesson["yours"])

    lesson.run("setup", "show=show).start(loop).wait()", "show=show, paused=True).start(loop)")
    run, has_paused = tried(0)
    finding = run.diagnose()[0]
    kept = has_paused and finding.kind == "rate_too_high"
    promise("a rate of 5 sets off the alarm, and is found", kept, run.progress.step)
    finding.apply()
    kept = run.progress.step == 0 and not alarmed(run) and last(run) > 0.9
    promise("Use and Resume start again, and it learns", kept, run.lr, last(run))
    used, (run, _) = last(run), tried(0)
    send(run, record_of(run).notice.offer).result()
    kept = not alarmed(run) and run.lr == 0.5 and 0.5 < last(run) < used
    promise("Rescue takes a tenth, and ends worse", kept, last(run))
    run, has_paused = tried(1)
    finding = run.diagnose()[0]
    kept = not has_paused and finding.kind == "labels_unrelated" and not finding.cure
    promise("shuffled labels have no cure", kept and last(run) < 0.2, last(run))
    run, has_paused = tried(2)
    kept = abs(last(run) - last(sound)) < 0.04 and run.diagnose()[0].kind == "validation_leak"
    promise("a leak looks sound, and is found", kept and not has_paused, last(run), last(sound))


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
    run = lesson["yours"]

    def is_shown():
        (view,), model = record_of(run).views, run.model
        now = f"Validation loss {lesson['exam'](model):.2f}\n\n{lesson['write'](model)}"
        return (view.step, view.content["text"]) == (run.progress.step, now)

    run.advance(300)
    promise("a pause has the last validation", run.history["valid/loss"].steps[-1] == 300)
    run.advance(7)
    promise("a pause shows the model as it is", is_shown())
    run.set_lr(1)
    promise("a rate of 1 sets off the alarm", alarmed(run), run.progress.step)
    promise("so does the alarm", is_shown())
    run.undo()
    run.cool_down()
    ends = run.wait().history["valid/loss"].steps[-1], max(run.samples["writing"])
    promise("a cool-down ends with both", is_shown() and ends == (368, 368), *ends)
    run.undo()
    run.advance(10)
    promise("Undo and Resume train on", run.progress.step == 317 and not run.untracked)
    run.stop()


LESSONS = {
    "1": quickstart,
    "2": learning_rate,
    "3": playground,
    "4": overfitting,
    "5": transfer_learning,
    "6": time_series,
    "7": rescue_and_replay,
    "8": own_loop,
    "9": gan,
    "10": broken_runs,
    "11": language_model,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", default=LESSONS)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    asked = parser.parse_args()
    torch.set_num_threads(1)
    with (
        patch.object(Control, "_delay", lambda self: 0),
        patch.object(Record, "watched", True),
        patch.object(viewer, "SHARE_OF_TIME", 0.005),
        contextlib.redirect_stderr(io.StringIO()),  # the progress bars
    ):
        for Lesson.seed in asked.seed:
            for number in asked.numbers:
                LESSONS[number]()
    sys.exit(f"{len(broken)} promises are broken." if broken else 0)
