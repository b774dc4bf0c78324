"""A model's answers and the groups of its scores, as a baseline file has them."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace

from exportgate.metrics.fingerprint import OutputFingerprint
from exportgate.metrics.found import dumped, loaded

# The two groups of inputs that an artifact is scored on.
BUILTIN = "builtin"
OWN = "own"
_LONGEST_TEXT = 160


def stored_answer(id: str, answer: OutputFingerprint, origin: str) -> dict[str, str]:
    """Return an answer as the file has it.

    `origin` says where one of the user's inputs came from, and is empty for a built-in one. It is stored in place of
    that input, and whatever could quote the input is left out.
    """
    if origin:
        # A reply, a span or a transcript can repeat its input. A classifier's label cannot.
        answer = replace(answer, input=origin, says=answer.says if answer.logits else "")
        if answer.found:
            answer = replace(answer, found=dumped([replace(each, words="") for each in loaded(answer.found)]))
    kept = {name: value for name, value in asdict(answer).items() if value or name == "says"}
    return {"id": id, **kept, "input": answer.input[:_LONGEST_TEXT]}


def read_fingerprint(stored: Mapping[str, str]) -> OutputFingerprint:
    """Return the fingerprint in one of the file's answers. Keys that are not its fields are ignored."""
    names = [field.name for field in fields(OutputFingerprint)]
    return OutputFingerprint(**{name: stored[name] for name in names if name in stored})
