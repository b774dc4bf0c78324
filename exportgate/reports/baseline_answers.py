"""A model's answers and the groups of its scores, as a baseline file has them."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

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


def packed(answers: Sequence[Mapping[str, str]]) -> str:
    """Return many answers as one line: a JSON object with a list for each key, compressed by zlib, in Base64."""
    keys = dict.fromkeys(key for answer in answers for key in answer)
    columns = {key: [answer.get(key) for answer in answers] for key in keys}
    text = json.dumps(columns, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), level=9)).decode()


def unpacked(line: str) -> list[dict[str, Any]]:
    """Return the answers that `packed` wrote. A line that is damaged raises ValueError."""
    try:
        columns = json.loads(zlib.decompress(base64.b64decode(line)))
    except zlib.error as error:
        raise ValueError(f"its packed answers cannot be read: {error}") from None
    rows = zip(*columns.values(), strict=True)
    return [{key: value for key, value in zip(columns, row, strict=True) if value is not None} for row in rows]
