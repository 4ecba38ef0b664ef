"""The words and numbers above the charts."""

from collections.abc import Sequence
from typing import Any

from ..core.present.charts import Band
from ..core.present.text import count_text, duration_text, epoch_time_text, memory_text
from ..core.record import Record
from .going_back import step_seconds


def position_text(record: Record) -> str:
    """Such as "fine-tune · epoch 7/23 · step 315"."""
    progress, parts = record.progress, []
    if len(record.plan) > 1 and progress.phase:
        parts.append(progress.phase)
    lengths = [phase.epochs for phase in record.plan]
    # The total counts the phases before the first one of open length.
    known = record.plan[: [*lengths, None].index(None)]
    total = sum(phase.epochs or 0 for phase in known)
    if record.ended:
        parts += [count_text(progress.epoch, "epoch")] if progress.epoch else []
    elif any(phase.name == progress.phase for phase in known):
        parts.append(f"epoch {min(progress.epoch + 1, total):,}/{total:,}")
    elif progress.epoch or any(lengths):
        parts.append(f"epoch {progress.epoch + 1:,}")
    parts.append(f"step {progress.step:,}")
    if span := record.retraining:
        done = (progress.step - span[0]) / (span[1] - span[0])
        parts.append(f"retraining to step {span[1]:,}, {min(max(done, 0), 1):.0%} done…")
    elif record.state == "paused" and record.activity == "validating":
        parts.append("partway through validation")
    elif record.activity and not record.ended:
        parts.append(f"{record.activity}…")
    return " · ".join(parts)


def pace_text(record: Record, bands: Sequence[Band]) -> str:
    """Speed and time left, or once the run is still, the time that it has taken."""
    speed, spent = record.speed, record.times.total
    if record.state != "running":
        took = f"{spent:.1f} s" if spent < 60 else duration_text(spent)
        return f"{took} of training" if spent else ""
    if span := record.retraining:
        seconds = (span[1] - record.progress.step) * step_seconds(record)
        return f"{duration_text(max(seconds, 0))} left · Pause calls it off"
    if not speed > 0:
        return ""
    digits = 0 if speed >= 10 else 1
    text = f"{speed:,.{digits}f} steps/s" if speed >= 1 else f"{1 / speed:,.1f} s a step"
    ends = [band.end for band in bands if band.end is not None]
    if not ends or ends[-1] < record.progress.step:
        return text
    left = duration_text((ends[-1] - record.progress.step) / speed)
    if len(ends) == len(record.plan):
        return f"{text} · {left} left"
    if record.progress.phase == record.plan[len(ends)].name:
        return text
    return f"{text} · {left} until {record.plan[len(ends)].name}"


def phase_bar(record: Record, bands: Sequence[Band]) -> list[dict[str, Any]]:
    """A segment for each phase. ``steps`` is None where the length is open."""
    segments = []
    for index, phase in enumerate(record.plan):
        band = bands[index] if index < len(bands) else None
        steps = phase.steps if band is None or band.end is None else band.end - band.start
        size = [count_text(phase.epochs, "epoch")] if phase.epochs is not None else []
        size += [] if phase.steps is None else [count_text(phase.steps, "step")]
        segments.append(
            {
                "name": phase.name,
                "start": phase.start,
                # A run that was cut short shows how much of its phase was left.
                "steps": phase.steps if record.state in ("stopped", "failed") else steps,
                "over": phase.over,
                "hint": f"{phase.name}: {', '.join(size) or 'no set length'}",
            }
        )
    return segments


def facts(record: Record) -> list[str]:
    """The lines under More."""
    lines = []
    if "rewind" in record.commands:
        if record.earliest is None:
            lines.append("No snapshot is kept, so the run cannot go back.")
        elif record.way_back == "roll back":
            lines.append("Undo and rescue roll the weights back. The data and the steps go on.")
        else:
            reach = f"step {record.earliest:,}" if record.earliest else "its start"
            how = "" if record.inexact else " exactly,"
            lines.append(f"The run can go back{how} as far as {reach}. {record.inexact}".strip())
    times, memory = record.times, record.memory
    if times.total:
        lines.append(
            f"Time: {duration_text(times.total)} in all{epoch_time_text(times)}"
            f" · {times.batch * 1000:,.1f} ms a batch"
        )
    if memory.nodes.samples:
        lines.append(memory_text(memory))
    return lines
