"""A user's text on its way out of the process."""

from typing import Any


def legible(value: Any) -> Any:
    """A text, or data that holds texts, with lone surrogates spelt out: UTF-8 has none."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {legible(name): legible(each) for name, each in value.items()}
    return list(map(legible, value)) if isinstance(value, list | tuple) else value
