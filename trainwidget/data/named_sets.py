"""Several validation sets, given by name."""

from collections.abc import Mapping
from typing import Any

from ..torchutil.arrays import is_array, is_numbers


def named_sets(valid: Any, train: Any) -> dict[str, Any]:
    """The sets by name. Data that is no mapping of sets is one set, whose name is empty."""
    if not _holds_sets(valid, train):
        return {} if valid is None else {"": valid}
    for name in valid:
        if not isinstance(name, str) or not name.strip() or "/" in name:
            raise ValueError(f'valid has a set called {name!r}. Give it a word with no "/" in it.')
    return dict(valid)


def _holds_sets(valid: Any, train: Any) -> bool:
    if not isinstance(valid, Mapping) or not valid:
        return False
    if is_array(train):  # then a bare array is a whole set
        return True
    if isinstance(train, Mapping) and valid.keys() == train.keys():
        return False
    return not any(map(_is_column, valid.values()))


def _is_column(value: Any) -> bool:
    text = isinstance(value, list) and bool(value) and isinstance(value[0], str)
    return is_array(value) or is_numbers(value) or text


def splits_of(names: list[str]) -> dict[str, str]:
    """The prefix of each set's metrics: "valid_<name>", or "valid" for the only one."""
    return {name: f"valid_{name}" if len(names) > 1 else "valid" for name in names}
