"""A run in words: the plan table, epoch lines, events and the summary."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..commands import CHANGES, arguments_in
from ..facts import Memory, PhaseStatus, Times
from ..history import EPOCH_COLUMNS
from ..journal import DISTURBED, Event
from ..record import Record
from .legible import legible

MAX_VALUES = 24


def rate_text(rate: float | Sequence[float]) -> str:
    """A rate to three digits, as people write it: 0.1, 3e-4."""
    if isinstance(rate, Sequence):
        return f"[{', '.join(map(rate_text, rate))}]"
    if rate == 0 or rate >= 0.1 or not math.isfinite(rate):
        return f"{rate:.3g}"
    digits, exponent = f"{rate:.2e}".split("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"


def value_text(name: str, value: float) -> str:
    if name == "lr":
        return rate_text(value)
    return f"{value:.1%}" if name.endswith("accuracy") and 0 <= value <= 1 else f"{value:.4g}"


def knob_text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_headline(series: str) -> bool:
    """Whether it is shown before others, where there is no room for all."""
    return series.startswith("valid") or series in ("train/loss", "train/accuracy", "lr")


def value_texts(values: Mapping[str, Any]) -> dict[str, str]:
    """The metrics that a line or a table's row has room for, each as text."""
    names = [name for name in values if name not in EPOCH_COLUMNS]
    chosen = set(sorted(names, key=lambda name: not is_headline(name))[:MAX_VALUES])
    return {name: value_text(name, values[name]) for name in names if name in chosen}


def values_text(values: Mapping[str, Any]) -> str:
    parts = [f"{name} {text}" for name, text in value_texts(values).items()]
    more = len(values.keys() - EPOCH_COLUMNS) - len(parts)
    return " · ".join([*parts, f"{more:,} more"] if more else parts)


def epoch_line(row: Mapping[str, Any]) -> str:
    return f"epoch {row['epoch']} · {row['phase']} · {values_text(row)} · {row['seconds']:.2f} s"


def _change_text(name: str, before: str, after: str) -> str:
    return f"{name} set to {after}" if before == after else f"{name} {before} → {after}"


def words_for(event: Event) -> str:
    """For an event with no wording of its own: its kind, and the arguments of a change."""
    arguments = arguments_in(event).values() if event["kind"] in CHANGES else ()
    return " ".join([event["kind"].replace("_", " "), *map(str, arguments)])


def event_text(event: Event) -> str:
    """What happened, without its step."""
    rescued = "rescued: " if event.get("source") == "rescue" else ""
    match event["kind"]:
        case "set_lr":
            now, asked = rate_text(event.get("now") or event["lr"]), rate_text(event["lr"])
            peak = "" if now == asked else f", on its way to {asked}"
            return _change_text(f"{rescued}learning rate", rate_text(event["previous"]), now) + peak
        case "set_knob" if event["source"] == "schedule":
            return f"{event['name']} follows its schedule, from {knob_text(event['value'])}"
        case "set_knob":
            before, after = knob_text(event["previous"]), knob_text(event["value"])
            return _change_text(event["name"], before, after)
        case "set_speed_limit":
            return f"speed limit {event['limit']:g} steps/s" if event["limit"] else "full speed"
        case "advance":
            unit = "step" if "steps" in event else "epoch"
            return f"advance {count_text(event[unit + 's'], unit)}"
        case "next_phase":
            reason = "reached a plateau" if event["source"] == "until" else "ended early"
            return f"phase “{event['phase']}” {reason}"
        case "add_epochs":
            return f"added {count_text(event['epochs'], 'epoch')}"
        case "add_steps":
            return f"added {count_text(event['steps'], 'step')}"
        case "cool_down":
            return f"cool down over {count_text(event['steps'], 'step')}"
        case "add_phase":
            return f"added phase “{event['phase']['name']}”"
        case "undo" | "rewind" | "rescue":
            return f"{event['kind']} from step {event['from_step']:,}"
        case "roll_back":
            return f"rolled the weights back to step {event['to']:,}"
        case "switch":
            return f"switched to “{event['name']}”"
        case "skip_batch":
            return f"left out {event.get('batch', 'a batch')}, which was not finite"
        case "drop_batch":
            return f"{rescued}left out a batch"
        case "drop_samples":
            return f"dropped {count_text(len(event['indices']), 'sample')}"
        case "alarm":
            return str(event["reason"])
        case "disturbed":
            return f"these steps may not repeat: {DISTURBED}"
        case "stop" if event["source"] == "max_time":
            return "stopped at max_time"
        case "reopen":
            return "resumed from its folder"
    return words_for(event)


class PlanTable(tuple[PhaseStatus, ...]):
    """The phases of a run. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("phase", "epochs", "steps", "rate", "trainable")]
        rows += [
            (
                legible(" ".join(phase.name.splitlines())),
                "–" if phase.epochs is None else f"{phase.epochs:,}",
                "–" if phase.steps is None else f"{phase.steps:,}",
                "–" if phase.lr is None else rate_text(phase.lr),
                f"{phase.trainable:,}",
            )
            for phase in self
        ]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )


def headline(record: Record) -> str:
    steps, epochs = record.progress.step, record.progress.epoch
    whole = f"{count_text(epochs, 'epoch')}, " if epochs else ""
    return f"{record.state} after {whole}{count_text(steps, 'step')}"


def epoch_time_text(times: Times) -> str:
    return f" · {times.epoch:.3g} s an epoch" if times.epoch else ""


def memory_text(memory: Memory) -> str:
    megabytes = memory.bytes.peak / 2**20
    return f"Memory: peak {megabytes:,.0f} MB · graph nodes peak {memory.nodes.peak:,}"


class Summary(str):
    """Text that a cell shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def _as_it_went(record: Record) -> list[PhaseStatus]:
    """The plan of an ended run, with the lengths that its phases came to."""
    progress, phases = record.progress, []
    for phase in record.plan:
        if phase.start is None:
            phase = replace(phase, epochs=0, steps=0)
        elif not phase.over:
            epochs, steps = progress.epoch_in_phase, progress.step - phase.start
            phase = replace(phase, epochs=epochs, steps=steps)
        phases.append(phase)
    return phases


def error_line(trace: str) -> str:
    """The line of a traceback that names the error. It need not be the last."""
    lines = trace.strip().splitlines()
    frames = [i for i, line in enumerate(lines) if line.startswith(("  File ", "  Cell "))]
    return next((x for x in lines[max(frames, default=0) :] if not x.startswith(" ")), lines[-1])


def summary(record: Record) -> Summary:
    times, memory = record.times, record.memory
    phases = PlanTable(_as_it_went(record) if record.ended else record.plan)
    lines = [f"Run {headline(record)}.", "", repr(phases), ""]
    rows, backs = record.history.epochs, [e for e in record.events if e["kind"] == "roll_back"]
    if backs and backs[-1]["step"] == record.progress.step:
        lines.append(f"The weights are those of step {backs[-1]['to']:,}, after a roll-back.")
        rows = [row for row in rows if row["step"] <= backs[-1]["to"]]
    lines += [f"Last epoch: {values_text(row)}" for row in rows[-1:]]
    if best := record.best:
        value = value_text(record.monitor, best.value)
        when = f"in epoch {best.epoch}," if best.epoch else "at"
        lines.append(f"Best: {record.monitor} {value} {when} step {best.step:,}")
    lines.append(
        f"Time: {times.total:.1f} s in all{epoch_time_text(times)}"
        f" · {times.batch * 1000:.3g} ms a batch"
    )
    if memory.nodes.samples:
        lines.append(f"{memory_text(memory)}, mean {memory.nodes.mean:,.0f}")
    if record.error_text:
        lines.append(f"Error: {error_line(record.error_text)}")
    elif record.notice:
        lines.append(f"Note: {record.notice.text}")
    return Summary(legible("\n".join(lines)))
