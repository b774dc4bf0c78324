"""The ways in which a check ends without passing. Users see the message, never a traceback."""

import difflib
import os
import re
from collections.abc import Collection

from exportgate.core.escaping import escaped

# What the system and SQLite say, in lower case, when a disk is full or cannot be written.
_OUT_OF_SPACE = ("no space left", "disk quota")
_MAY_BE_OUT_OF_SPACE = ("no space left", "quota", "disk is full", "too large", "disk i/o")
_NOT_WRITABLE = ("read-only", "readonly", "denied", "not permitted", "unable to open")

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# A shorter value is a placeholder, and hiding it would garble ordinary words.
_SHORTEST_TOKEN = 8
# A Hugging Face token, the value of a Bearer header, or the user and password in an address.
_SECRET = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )[^\s'\"]+|(?<=://)[^/\s@]+(?=@)")


class GateError(Exception):
    """Something could not be done, so nothing was proven. The message names the cause and the cure."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class MatrixError(GateError):
    """The matrix or the command line is wrong."""


class LeftOut(Exception):
    """A target that came from the defaults makes no sense for the model's task."""


class WorkerLost(GateError):
    """A worker crashed or ran out of time."""


class ServerLost(WorkerLost):
    """A server cannot be reached, denies access, takes too long or does not speak the API, so nothing more is asked."""


class NoRoom(GateError):
    """One target of a model cannot fit this machine. The model's other targets may."""


class CannotLoad(GateError):
    """A runtime or a serving library rejects the artifact, so nothing can be asked of it there."""


class Refused(Exception):
    """An artifact raised an error on an input that its signature accepts."""


class NotApplicable(Exception):
    """The artifact cannot take this check, by design or by a declared limit."""


class NotChecked(Exception):
    """The whole check is out of reach by design, as a TensorRT engine's weights are. The message says what and why."""


class NotRecorded(NotChecked):
    """The check needs the source itself, and there is only a recording of it. The message says what is not checked."""


class Inconclusive(Exception):
    """The check ran and could not tell. The message says why, and what would settle it."""


class OnlyMeasured(Exception):
    """The check measured something, and has no budget to hold it to."""


class OnlyBuilt(Exception):
    """The artifact is made, and this machine has no device to run it on."""


def summarise(error: BaseException, width: int = 400) -> str:
    """Return a library's error in one line. That is its innermost cause, where exporters leave the reason."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(redact(str(error)).split())
    start = text[:width]
    if _mentions(text, _OUT_OF_SPACE):
        return f"the disk is full ({start}). Free some space, as with `exportgate gc`, or choose another --store"
    if isinstance(error, MemoryError):
        return f"memory ran out ({start or 'MemoryError'}). Lower `workload` or `probe_length`, or add memory"
    if len(text) > width:
        start += "..."
    return f"{type(error).__name__}: {start}"


def disk_cure(error: BaseException, option: str) -> str:
    """Return what to do about a folder that cannot be written. `option` is the one that names another folder."""
    if _mentions(str(error), _MAY_BE_OUT_OF_SPACE):
        return f"Free some space, or choose another {option}."
    if _mentions(str(error), _NOT_WRITABLE):
        return f"Make it writable, or choose another {option}."
    return f"Mend that, or choose another {option}."


def _mentions(text: str, phrases: Collection[str]) -> bool:
    return any(phrase in text.lower() for phrase in phrases)


def redact(text: str) -> str:
    """Return a text with any access token hidden. Libraries quote headers and addresses in their errors."""
    for variable in _TOKEN_VARIABLES:
        token = os.environ.get(variable, "").strip()
        if len(token) >= _SHORTEST_TOKEN:
            text = text.replace(token, "***")
    return _SECRET.sub("***", text)


def suggest(word: str, known: Collection[str]) -> str:
    """Return a sentence that offers the known name nearest to a misspelt one, or else lists them all."""
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(sorted(known)) or '(none)'}."
