"""The handle that users hold: a way to send commands, and a view of what has happened."""

import base64
import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from . import branches, replay
from .changes import Changes
from .checks import Scalar
from .commands import Command, CommandError, Link, command
from .control import turns, waiting
from .facts import Best, Branch, Memory, Progress, State, Sweep, Times
from .history import History
from .host import Host, write_page
from .journal import Event
from .present import text
from .present.report import Report, bound
from .record import Record
from .samples import checks as logged
from .samples.store import SampleSeries

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class ModelAccess(Protocol):
    """The part of a run that needs the model in this process."""

    @property
    def model(self) -> Any: ...

    @property
    def hold(self) -> Callable[[], AbstractContextManager[None]]: ...

    def predict(self, inputs: Any) -> Any: ...

    def evaluate(self, data: Any) -> dict[str, float]: ...

    def save_weights(self, file: Path, best: bool) -> None: ...


class Run(Changes[None]):
    """A training run: its commands, and what has happened so far.

    A command is applied between two steps, after any validation and any change of epoch or phase
    that is due there. It returns once it has taken effect. From a callback, a control or inside
    ``hold()``, it is queued and does not block. One that cannot apply raises ``tw.CommandError``
    with the reason, or warns if it was queued. Repeating ``pause``, ``resume`` or ``stop`` is
    harmless. Any other ``resume`` on an ended run is refused.

    Pause, stop and ``hold`` also answer between the batches of a long validation. Other commands
    wait for the validation to end, and a stop that overtakes a waiting change cancels it.
    """

    _source = "code"

    def __init__(self, record: Record, link: Link, host: Host, access: ModelAccess | None) -> None:
        self._record, self._link, self._host, self._access = record, link, host, access
        self._kept: list[object] = []

    @property
    def name(self) -> str:
        """The ``name=`` that it was given, or else its folder's, or one such as "run 3"."""
        return self._record.name

    @property
    def config(self) -> dict[str, Any]:
        """Your ``config=`` as JSON-ready data, with what the run saw at its start.

        That is ``optimizer``, ``lr``, ``batch_size``, ``seed``, ``parameters``, ``trainable``, the
        versions of ``python``, ``torch`` and ``trainwidget``, and ``date``. Your own names win.
        """
        return copy.deepcopy(self._record.config)

    @property
    def state(self) -> State:
        """One of "running", "paused", "finished", "stopped" and "failed"."""
        turns.poll()
        return self._record.state

    @property
    def error(self) -> BaseException | None:
        """What made the run fail."""
        return self._record.error

    @property
    def progress(self) -> Progress:
        """The completed ``step``, ``epoch`` and ``epoch_in_phase``, and the ``phase``'s name."""
        turns.poll()
        return self._record.progress

    @property
    def lr(self) -> float:
        """The rate of the next step, in the group with the largest one."""
        return self._record.lr

    @property
    def knobs(self) -> dict[str, Scalar]:
        """Each knob's present value."""
        return {knob.name: knob.value for knob in self._record.knobs}

    @property
    def history(self) -> History:
        """The curves and epoch rows of the current branch."""
        return self._record.history

    @property
    def samples(self) -> Mapping[str, SampleSeries]:
        """The current branch's texts and images: ``run.samples["story"][step]``.

        What can be logged:

        - ``log(values, count=1)``: Numbers or one-element tensors by name. A bare name is a
          ``train/`` series. Several in one step give their mean, weighted by ``count``.
        - ``log_images(name, images, value_range=None)``: A tensor or array as (height, width), with
          1, 3 or 4 channels first or last, or a batch of those; a PIL image; a matplotlib figure;
          or a list. The first 64 make one grid, of at most 1,024 pixels a side.
        - ``log_text(name, text)``: A text or a list of texts, up to 20,000 characters.

        Pixel values are read as 0 to 1, -1 to 1 or 0 to 255 if they fit, and are otherwise
        stretched from the smallest to the largest. ``value_range=(-1, 1)`` fixes the scale.

        - A logged number can be the ``monitor``, or the metric of a ``Plateau``. It is judged after
          ``on_validation_end`` or ``on_epoch_end``, if it was logged since. An epoch's row has what
          was logged before ``on_epoch_end``.
        - The budget is 64 MB a run, in memory and on disk alike, with 200 steps for each of up to
          32 names, and 200 more on other branches. Beyond that, the steps that are kept stay evenly
          spread from the first to the latest. The name that takes the most room is thinned first,
          beginning with its other branches.
        - A cell can log too, also after the end, as in ``run.log({"test/accuracy": 0.9})``. With
          ``processes=`` or ``tw.open_run`` the job must still be alive. On several ranks, what rank
          0 logs counts.
        - Your callback is part of the training. Unlike a view, it moves the random generators if it
          draws from them. Make a GAN's noise once, beforehand.
        """
        kept = self._record.samples.on(self._record.history)
        return {name: SampleSeries(samples) for name, samples in kept.items()}

    @property
    def events(self) -> list[Event]:
        """The journal of the current branch, as JSON-ready dicts."""
        return copy.deepcopy(self._record.events[:])

    @property
    def branches(self) -> tuple[Branch, ...]:
        """The branches other than the current one, oldest first."""
        return branches.named(self._record)

    @property
    def branch(self) -> Branch:
        """The current branch. Its name says what was last changed on it."""
        return branches.current(self._record)

    @property
    def tracked(self) -> tuple[str, ...]:
        """The names of what goes back in an undo, a rewind or a resume."""
        return self._record.tracked

    @property
    def untracked(self) -> tuple[str, ...]:
        """The names of what a loop of your own has been seen to change, and does not go back.

        List them in ``state=``. A step's temporaries, such as its batch and its loss, are left out.
        """
        return self._record.untracked

    @property
    def best(self) -> Best | None:
        """The ``epoch``, ``step`` and ``value`` at which the monitored metric was best, or None."""
        return self._record.best

    @property
    def plan(self) -> text.PlanTable:
        """The phases. It prints as a table.

        The last column counts the trainable parameters that the optimizer holds. Since an
        ``on_begin`` may add groups, a phase at or after one counts every trainable parameter until
        it begins. Lazy modules count once they have seen a batch.
        """
        return text.PlanTable(self._record.plan)

    @property
    def times(self) -> Times:
        """Seconds without the pauses: ``total``, and the means for an ``epoch`` and a ``batch``."""
        return self._record.times

    @property
    def memory(self) -> Memory:
        """The graph's ``nodes``, and the ``bytes`` that are resident or, on CUDA, allocated.

        Each has ``samples``, ``total``, ``peak``, ``mean`` and ``last``.
        """
        return self._record.memory

    @property
    def system(self) -> "pandas.DataFrame":
        """What the run takes of its machine, by time in UTC: about a row a second, later thinned.

        The columns are ``steps_per_second``, ``data_wait`` (a share of the time), ``cpu`` (percent
        of one core), ``memory`` (resident bytes), and on CUDA ``gpu`` (percent) and ``gpu_memory``
        (reserved bytes). One that cannot be read is left out. On several ranks they are rank 0's.
        """
        import pandas

        rows = self._record.system
        times = pandas.to_datetime([row["time"] for row in rows], unit="s", utc=True)
        frame = pandas.DataFrame(list(rows), times.rename("time"))
        return frame.drop(columns=["time", "seconds"], errors="ignore")

    @property
    def model(self) -> Any:
        """The model itself. While it trains, use it inside ``with run.hold():``."""
        return self._model_access().model

    def pause(self) -> None:
        """Pause between two steps. Once this returns, the model is still."""
        self._do(command("pause", "code"))

    def resume(self) -> None:
        """Go on after a pause."""
        self._do(command("resume", "code"))

    def advance(self, steps: int | None = None, *, epochs: int | None = None) -> None:
        """Go on that far, by default one step, then pause."""
        given = {"steps": steps, "epochs": epochs}
        distance: dict[str, Any] = {unit: n for unit, n in given.items() if n is not None}
        self._do(command("advance", "code", **(distance or {"steps": 1})))

    def set_speed_limit(self, limit: float | None) -> None:
        """Take at most ``limit`` steps a second, so that a quick run can be watched."""
        self._do(command("set_speed_limit", "code", limit=limit))

    def undo(self) -> None:
        """Go back to just before the last intervention that changed the training, and pause.

        In a loop that cannot rewind, the weights and the optimizer roll back and the loop goes on.
        That warns, with the obstacle and its cure.
        """
        self._do(command("undo", "code"))

    def rewind(self, step: int) -> None:
        """Go back to ``step``, before any intervention made there, and pause."""
        self._do(command("rewind", "code", step=step))

    def switch(self, name: str) -> None:
        """Go to the tip of the branch of that name, and pause. The current one is kept."""
        self._do(command("switch", "code", name=getattr(name, "name", name)))

    def try_out(
        self,
        name: str,
        values: Iterable[Scalar],
        *,
        steps: int | None = None,
        epochs: int | None = None,
    ) -> "pandas.DataFrame":
        """Train each value of "lr" or a knob from here, on the same batches, and keep the best.

        It ends paused at the kept one's tip, and the others are branches. The table has a row for
        each value, with its branch and figures. The monitored metric decides, or without validation
        data the training loss; a rate is judged by where its schedule leads. The present value is
        always tried, and stays unless another is clearly better. Where the figures cannot rank the
        values, as in a GAN, the run is back where they began.
        """
        import pandas

        given = {unit: n for unit, n in (("steps", steps), ("epochs", epochs)) if n is not None}
        tried = command("try_out", "code", name=name, values=values, attachment=None, **given)
        return pandas.DataFrame(self._do(tried))

    def find_lr(self) -> Sweep | None:
        """Sweep the rate from the present weights and leave no trace. ``.lr`` is the offer.

        From a callback the sweep is queued, and None is returned. Under ``tw.watch`` it repeats
        recorded steps, so the loop must have taken one.

        The result has ``rates``, the smoothed ``losses``, and the offer ``lr``: a tenth of the rate
        at which training breaks down, if the phase ends better with that as its peak, and
        otherwise None. With ``peak=True``, as in the dashboard, it becomes a schedule's highest.
        """
        sweep: Sweep | None = self._do(command("find_lr", "code"))
        return sweep

    def diagnose(self) -> Report | None:
        """Say why the run does not learn, and leave no trace. It may have ended.

        The report is a sequence of findings, most serious first, and is empty if nothing was
        found. Each has a ``kind``, a ``text``, and perhaps a ``remedy`` to ``apply()``.
        ``report.skipped`` has the checks that could not run here, each with its reason. It takes
        at most 30 s, and Stop calls it off. From a ``tw.Callback`` it is queued, and gives None.
        """
        report = self._do(command("diagnose", "code"))
        return None if report is None else bound(report, self._do)

    def log(
        self, values: Mapping[str, Any] | None = None, /, *, count: float = 1, **named: Any
    ) -> None:
        """Chart numbers or one-element tensors at the present step.

        A bare name is a ``train/`` series; for others write ``log({"valid/bleu": value})``.
        Several values in one step give their mean, in which each weighs its ``count``.
        """
        self._do(command("log", "code", values=logged.named_values(values, named), count=count))

    def log_images(
        self, name: str, images: Any, *, value_range: tuple[float, float] | None = None
    ) -> None:
        """Show images at the present step: tensors, arrays, PIL images or matplotlib figures.

        A batch or a list becomes a grid of its first 64. Channels may come first or last. Without
        ``value_range`` the values span 0 to 1, -1 to 1 or 0 to 255, or else their own range.
        """
        from .samples.images import png_of

        self._log_sample(logged.sample_name(name), "png", png_of(images, value_range))

    def log_text(self, name: str, text: str | Sequence[str]) -> None:
        """Show a text, or several, at the present step. The first 20,000 characters are kept."""
        self._log_sample(name, "txt", logged.text(text).encode(errors="replace"))

    def suspects(self) -> "pandas.DataFrame":
        """The training samples that are most likely mislabelled, worst first. It leaves no trace.

        The index is the position in the training set. ``score`` is the cross-entropy of the
        ``label``, or in a regression the absolute error, as a mean over the run. ``predicted`` is
        the model's answer over the run, since at the end it may know a wrong label by heart.
        """
        import pandas

        found = self._do(command("suspects", "code", shown=0))
        columns = {name: found[name] for name in ("score", "label", "predicted")}
        return pandas.DataFrame(columns, pandas.Index(found["index"], name="position"))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the run to a new folder, and keep it up to date there from now on."""
        self._do(command("save", "code", folder=os.path.abspath(os.path.expanduser(folder))))

    def save_weights(self, path: str | os.PathLike[str], *, best: bool = True) -> None:
        """Write the model's ``state_dict`` to a ".safetensors" or ".pt" file, whole or not at all.

        They are the best weights, or else the last. With ``best=False`` they are the last. Frozen
        and tied ones are there too, and with ``ema`` they are the average. Safe while training.
        On several ranks, rank 0 writes it.
        """
        file = Path(path).expanduser().absolute()
        if file.suffix not in (".safetensors", ".pt"):
            raise ValueError(f"{file.name!r} names no format. End it in .safetensors or .pt.")
        self._save_weights(file, best)

    def _save_weights(self, file: Path, best: bool) -> None:
        self._model_access().save_weights(file, best)

    def reset_memory_counters(self) -> None:
        """Start the figures of ``memory`` afresh."""
        self._do(command("reset_memory_counters", "code"))

    def wait(self, timeout: float | None = None) -> "Run":
        """Return the run once it has ended, or raise its error, or ``TimeoutError``.

        Where no control can reach the run (a script, a headless notebook, ``show=False``,
        ``%%capture``), ``wait()`` without a timeout raises on a pause, or on a plan that nothing
        can end. A run with a ``folder`` waits, because ``tw.open_run`` can steer it.
        """
        waiting.until_ended(self._record, self._link, self._host, timeout)
        return self

    def hold(self) -> AbstractContextManager[None]:
        """``with run.hold():`` keeps the model still for the block, then goes on as before.

        The block has the random generators to itself, as a cell does.
        """
        return self._model_access().hold()

    def predict(self, X: Any) -> Any:
        """The model's output for ``X``, in eval mode. Safe while training."""
        return self._model_access().predict(X)

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The loss and each metric over ``data``, or else the validation data. Safe while training.

        Of several validation sets, the names are those of their curves: "valid_news/loss".
        """
        return self._model_access().evaluate(data)

    def summary(self) -> str:
        """The run's state and its main figures, as text."""
        return text.summary(self._record)

    def as_code(self) -> str:
        """The interventions as a ``replay=[...]`` argument that repeats them."""
        return text.Summary(replay.as_code(self.events))

    def plot(
        self, *others: "Run", log: bool = False, smooth: bool | None = None, x: str | None = None
    ) -> "Figure":
        """The chart as a matplotlib figure, with any other runs laid over it.

        ``x`` is "step", "epoch" or "time". By default it and ``smooth`` are as in the ``Display``.
        """
        figure: Figure = self._host.plot([self, *others], log=log, smooth=smooth, x=x)
        return figure

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the charts, events, output, config, views and samples to one file.

        It needs no network and no kernel. Curves are thinned to keep it under 2 MB plus pictures.
        """
        write_page(path, self._host.page(self))

    def __repr__(self) -> str:
        return f"<Run {text.headline(self._record)}>"

    def _ipython_display_(self) -> None:
        self._host.display(self)

    def _send(self, change: Command) -> None:
        self._do(change)

    def _do(self, command: Command) -> Any:
        with self._host.steering():
            return waiting.until_applied(self._link, command)

    def _log_sample(self, name: str, kind: str, data: bytes) -> None:
        content: dict[str, Any] = {"as": kind, "data": base64.b64encode(data).decode()}
        self._do(command("log_sample", "code", name=name, **content))

    def _model_access(self) -> ModelAccess:
        if self._access is None:
            raise CommandError(
                "This run was opened without its model. Load the weights from its folder, or "
                'resume it with trainer.start(..., folder=..., if_exists="resume").'
            )
        return self._access


# For the dashboard and the other layers. They stay off Run, whose names are a promise to users.


def record_of(run: Run) -> Record:
    return run._record


def loosen(run: Run) -> None:
    """Let only the handle keep the model alive from now on, and not its record."""
    run._kept.append(run._record.loosen())


def send(run: Run, command: Command) -> Future[Any]:
    """Queue a command without blocking. A refusal arrives as the future's exception."""
    return run._link.submit(command)
