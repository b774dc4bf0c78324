"""The ways in which a check ends without passing. Users see the message, never a traceback."""

import difflib
import os
import re
from collections.abc import Collection

from exportgate.core.escaping import escaped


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


class Refused(Exception):
    """An artifact raised an error on an input that its signature accepts."""


class NotApplicable(Exception):
    """The artifact cannot take this check, by design or by a declared limit."""


class NotChecked(Exception):
    """The whole check is out of reach by design, as a TensorRT engine's weights are. The message says what and why."""


class Inconclusive(Exception):
    """The check ran and could not tell. The message says why, and what would settle it."""


class OnlyMeasured(Exception):
    """The check measured something, and has no budget to hold it to."""


class OnlyBuilt(Exception):
    """The artifact is made, and this machine has no device to run it on."""


def summarise(error: BaseException, width: int = 400) -> str:
    """A library's error in one line: that of its innermost cause, where exporters leave the reason."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(redact(str(error)).split())
    if any(sign in text.lower() for sign in ("no space left", "disk quota")):
        return f"the disk is full ({text[:width]}). Free some space, as with `exportgate gc`, or choose another --store"
    if isinstance(error, MemoryError):
        return f"memory ran out ({text[:width] or 'MemoryError'}). Lower `workload` or `probe_length`, or add memory"
    return f"{type(error).__name__}: {text[:width]}{'...' if len(text) > width else ''}"


def disk_cure(error: BaseException, option: str) -> str:
    """For what the system or SQLite says when a folder cannot be written. `option` names another folder."""
    text = str(error).lower()
    if any(sign in text for sign in ("no space left", "quota", "disk is full", "too large", "disk i/o")):
        return f"Free some space, or choose another {option}."
    if any(sign in text for sign in ("read-only", "readonly", "denied", "not permitted", "unable to open")):
        return f"Make it writable, or choose another {option}."
    return f"Mend that, or choose another {option}."


def redact(text: str) -> str:
    """Libraries quote headers and addresses in their errors, and those may hold a token."""
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        if len(token := os.environ.get(name, "").strip()) > 7:
            text = text.replace(token, "***")
    return re.sub(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )[^\s'\"]+|(?<=://)[^/\s@]+(?=@)", "***", text)


def suggest(word: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(sorted(known)) or '(none)'}."
