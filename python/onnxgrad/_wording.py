"""Puts the library's messages, which name flags, into the keywords that a Python caller types."""

import contextvars
import re
import shlex

from onnxgrad import _core

# The `onnxgrad` command sets this, since its users do type flags.
keeps_flags = contextvars.ContextVar("keeps_flags", default=False)

_KEYWORDS = {flag: name for name, flags in _core.FLAGS.items() for flag in flags.split(",")}
_KEYWORDS |= {"--checkpoint": "checkpoint", "--output-name": "output_names"}
_KEYWORDS |= {"--model": "model", "--format": "format", "--external-data": "external_data"}
_SWITCHES = [name for name in _core.FLAGS if isinstance(getattr(_core.Options(), name), bool)]
_SWITCHES += ["keep_adapters", "external_data"]

# A name in quotes is matched only so that it stays as it is, whatever it holds.
_QUOTED = r"'[^'\n]*'(?:\\''[^'\n]*')*"
_PART = re.compile(
    rf"(?<!\w){_QUOTED}|(?P<lead>\b(?:give|give it with|use|add|example:) )?"
    r"(?<![\w-])(?P<flag>--[a-z-]+|-o\b)"
    rf"(?P<values>(?: (?:{_QUOTED}|[\w./:-]*\w))?(?: {_QUOTED})*)",
    re.IGNORECASE,
)


def reword(message: str) -> str:
    return message if keeps_flags.get() else _PART.sub(_as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    if match["flag"] not in _KEYWORDS:
        return match[0]
    lead, name, text = match["lead"] or "", _KEYWORDS[match["flag"]], match["values"]
    values = shlex.split(text)
    if name in _SWITCHES:
        return f"{lead}{name}=True{text}"
    if values and values[0] in _core.CHOICES.get(name, ()):
        return f"{lead}{name}={values[0]!r}"
    if values and re.fullmatch(r"-?\d+", values[0]) and name not in _core.LIST_OPTIONS:
        return f"{lead}{name}={values[0]}"
    # Any other word is the flag's value only where the message tells the reader what to type.
    if values and lead and name == "dim":
        label, _, size = values[0].rpartition("=")
        return f"{lead}dim={{{label!r}: {size}}}"
    if values and lead and name in _core.LIST_OPTIONS:
        return f"{lead}{name}={values!r}"
    return f"{lead}{name}{text}"
