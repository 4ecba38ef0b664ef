"""Keeps credentials out of whatever is stored, shown or exported."""

import re
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|credential|authorization|cookie|webhook)s?(?![a-z])"
    r"|(?<![a-z])((db)?pass|pwd?|auth|auth_header|jwt|pat|creds|bearer|passcode)$"
    r"|(api|access|secret|private|auth|license|account|encryption|signing|ssh|wandb|openai)_?key"
    r"|((api|access|auth|hub|hf)_?tokens|token(_?(\d+|str|string|value))?)$"
)
_VOCABULARY = re.compile(r"(^|_)(pad|[be]os|eot|unk|sep|cls|mask|start|end|stop|image|per)_token$")
_MAYBE_SECRET = re.compile(r"key$|(?<![a-z])tokens?(?![a-z])")  # if its value looks random
_RANDOM = re.compile(r"(?=[a-z]*\d)[a-z\d]{20}", re.IGNORECASE)
_ISSUED = r"hf_[a-z0-9]{30}|(?:gh[pos]_|github_pat_|gsk_|wandb_v1_|sk-|xox[bp]-|AIza)[\w-]{30}"
_IN_TEXT = re.compile(
    r"(?<=[\w+]{2}:/)/?([^\s/:@]*:(?!\d+/)[^\s'\"]*|[^\s/'\"]+)(?=@)"  # a URL's user and password
    r"|[?&](?:key|sig|[\w-]*signature)=([^\s&'\"]+)"
    r"|(?:hooks\.slack\.com/|/api/webhooks/|api\.telegram\.org/bot)([^\s'\"]+)"
    r"|PRIVATE KEY-----([^-]+)"
    rf"|\b(?:Bearer |(?={_ISSUED}))([\w.~+/=-]+)",
    re.IGNORECASE,
)
_NAME = re.compile(r"(?<![\w.-])(?:([\w.-]+)['\"]?(?: *= *|: *|(?<=['\"]), )|--([\w-]+) +)")
_VALUE = re.compile(
    r"""(?:\w+\(|b)?(['"])(?:\\.|(?!\1).)*\1?|\[[^]]*]?|(?:(?:Basic|Bearer|Token) )?[^\s,;&)}]+""",
    re.S,
)


def _is_secret(name: str, value: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")
    if isinstance(value, int | float):  # a flag, a size or a token's id, unless it is a PIN
        return not isinstance(value, bool) and words.endswith(("password", "passwd", "secret"))
    if _MAYBE_SECRET.search(words) and not isinstance(value, dict) and _RANDOM.search(str(value)):
        return True
    return bool(value and _SECRET_NAME.search(words) and not _VOCABULARY.search(words))


def masked(value: Any, name: str = "") -> Any:
    """A copy of JSON-ready data. A secret is known by its name, or by its place in a text."""
    if _is_secret(name, value):
        return MASK
    if isinstance(value, dict):
        named = {"value": str(value.get("name", value.get("key", "")))}  # as in a list of variables
        return {masked(key): masked(each, named.get(key) or key) for key, each in value.items()}
    if isinstance(value, list):  # a name may come before its value, as in sys.argv
        is_pair, before = len(value) == 2, ["", *map(str, value)]
        names = [each if is_pair or re.fullmatch(r"--[\w-]+", each) else "" for each in before]
        return list(map(masked, value, names))
    return _masked_text(value) if isinstance(value, str) else value


def _masked_text(text: str) -> str:
    for name in reversed(list(_NAME.finditer(text))):
        given = _VALUE.match(text, name.end())
        is_flag = given and given[0] in ("None", "True", "False")
        if given and not is_flag and _is_secret(name[1] or name[2], given[0]):
            text = text[: given.start()] + MASK + text[given.end() :]
    return _IN_TEXT.sub(
        lambda found: found[0].removesuffix(found[found.lastindex or 0]) + MASK, text
    )
