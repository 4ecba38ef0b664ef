"""One row of the table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    name: str
    found: str
    target: str
    met: bool


def near_published(name: str, accuracies: list[float], published: float, points: int) -> Result:
    """The mean over the seeds is what counts."""
    mean = 100 * sum(accuracies) / len(accuracies)
    each = ", ".join(f"{100 * accuracy:.1f}" for accuracy in accuracies)
    target = f"within {points} points of {published:g}%"
    return Result(name, f"{mean:.1f}% ({each})", target, abs(mean - published) <= points)
