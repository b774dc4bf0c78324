"""One cause is reported once. Later checks that fail through it stay failed, and point at the first."""

from collections.abc import Mapping

from exportgate.verdict.outcome import Outcome, Status

# Plain input. What is wrong there is wrong on every other probe too.
_PLAIN = "test_prompt"
_COMPARING = ("logits", "tokens", "kvcache", "shapes", "quality")


def follows_from(suite: str | None, name: str, earlier: Mapping[str, Outcome]) -> str | None:
    """Return the check among a cell's `earlier` ones that explains why this one would fail."""
    if suite not in _COMPARING or name in ("test_size", "test_repeated_call", "test_other_outputs"):
        return None
    return _PLAIN if _PLAIN in earlier and earlier[_PLAIN].status is Status.FAILED else None


def said_before(outcome: Outcome, earlier: Mapping[str, Outcome]) -> str | None:
    """Return the first check that went wrong in the very same words, such as on a client that is missing."""
    words = outcome.message.partition("\n")[0]
    for other in earlier.values():
        if other.status is outcome.status and other.message.partition("\n")[0] == words:
            return other.check
    return None
