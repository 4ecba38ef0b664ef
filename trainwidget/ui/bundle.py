"""anywidget takes one module as text, so our JavaScript files are joined as they are read."""

import re
from functools import cache
from importlib.resources import files

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export (?!default)", re.MULTILINE)
_DOC_COMMENT = re.compile(r"^ */\*\*(?:(?!\*/).)*\*/\n", re.MULTILINE | re.DOTALL)


def _read(folder: str, name: str) -> str:
    return (files("trainwidget.ui") / folder / name).read_text(encoding="utf-8")


@cache
def script(entry: str) -> str:
    """A file of ``js/`` after all that it imports. They share one scope, so names must differ."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            source = _read("js", name)
            for imported in _IMPORT.findall(source):
                add(imported)
            sources[name] = _DOC_COMMENT.sub("", _EXPORT.sub("", _IMPORT.sub("", source)))

    add(entry)
    return "".join(sources.values())


@cache
def styles(*names: str) -> str:
    """Files of ``css/``, named without their suffix, as one style sheet."""
    return "".join(_read("css", f"{name}.css") for name in names)
