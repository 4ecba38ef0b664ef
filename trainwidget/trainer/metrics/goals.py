"""What a monitor or a plateau means, given what the trainer measures."""

from collections.abc import Mapping
from difflib import get_close_matches

from ...core.history import usual_name
from ...loop.best import Goal, Mode, direction
from ..trainer_config import TrainerConfig
from .whole import WholeMetric


def goal_of(
    argument: str,
    name: str,
    mode: Mode | None,
    config: TrainerConfig,
    splits: Mapping[str, str],
    may_log: bool,
) -> Goal:
    """The curve and the direction that ``name`` means.

    ``splits`` has the validation sets' prefixes, by name. "valid" stands for the first.
    """
    given, _, metric = name.partition("/")
    first, validates = next(iter(splits.values()), "valid"), bool(splits)
    prefixes = {**splits, "train": "train", "valid": first}
    prefixes |= {f"valid_{each}": prefix for each, prefix in splits.items()}
    if metric and given in prefixes:
        split = prefixes[given]
    elif metric and len(splits) > 1 and metric in ("loss", "accuracy", *config.metrics):
        raise ValueError(f"{argument}={name!r} names no set. Use one of {list(splits.values())}.")
    else:
        split, metric = first if validates else "train", name
    if split == "train" and isinstance(config.metrics.get(metric), WholeMetric):
        raise ValueError(
            f"{argument}={name!r} is measured on validation data only. Give valid, and use "
            f"'valid/{metric}'."
        )
    known = ["loss", "accuracy", *config.metrics]
    is_slip = get_close_matches(metric, known, cutoff=0.9)
    if may_log and (not is_slip or (metric in known and split == "valid" and not validates)):
        names: tuple[str, ...] = (name,) if "/" in name else (f"valid/{name}", f"train/{name}")
        names += tuple(map(usual_name, names))
        return Goal(f"{split}/{metric}", mode or direction(argument, metric, None), names)
    if split == "valid" and not validates:
        raise ValueError(
            f"{argument}={name!r} needs validation data. Give valid, or use 'train/{metric}'."
        )
    if metric not in known and not (config.forward or config.valid_forward or config.step):
        raise ValueError(f"{argument}={name!r} is not measured. Use one of {known}, or add it.")
    return Goal(
        f"{split}/{metric}", mode or direction(argument, metric, config.metrics.get(metric))
    )
