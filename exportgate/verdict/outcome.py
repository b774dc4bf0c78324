"""How one check of one cell ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from exportgate.verdict.roles import Role

# The suite of a test that the user wrote.
USER_SUITE = "user"


class Status(StrEnum):
    """The ways in which one check can end."""

    # It compared something, and that was within its limits.
    PASSED = "passed"
    # The artifact is wrong.
    FAILED = "failed"
    # It tried to run, and could not.
    ERROR = "error"
    # It ran, and could not tell.
    INCONCLUSIVE = "inconclusive"
    # It could not tell, or it failed, and models.toml says why that is all right.
    ACCEPTED = "accepted"
    KNOWN_FAILURE = "known failure"
    # It measured something that has no budget.
    MEASURED = "measured"
    # Its claim applies, and is out of reach by design, as a TensorRT engine's weights are.
    NOT_CHECKED = "not checked"
    # Its claim does not apply to this artifact.
    NOT_APPLICABLE = "n/a"
    # It was selected, and this machine has no device to run the artifact on.
    NO_DEVICE = "no device"
    # It was selected, and an error, an interruption or a skip marker came first.
    NOT_RUN = "not run"
    # The cell has it, and -k or -m left it out.
    NOT_SELECTED = "not selected"


@dataclass(frozen=True)
class Outcome:
    """One check's status on one cell, with what it said and measured."""

    # The name of the test function, such as test_prompt.
    check: str
    suite: str
    status: Status
    # pytest's id for it. It is empty if pytest never started the check.
    test_id: str = ""
    # What was wrong, or why it did not pass. The first may quote the user's inputs and paths; the second never does.
    message: str = ""
    public_message: str = ""
    # What models.toml says of a known failure, or of an inconclusive check that is accepted.
    reason: str = ""
    # The parts of its claim that are out of reach by design.
    not_checked: tuple[str, ...] = ()
    # How many values, tensors or texts it held against something.
    compared: int = 0
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    # The earlier check that went wrong for the same cause.
    repeats: str | None = None
    # Whether `--reuse-verdicts` took it from an earlier run.
    reused: bool = False
    # What the reports show beside the numbers, such as intervals, curves and examples. No verdict rests on it.
    details: Mapping[str, Any] = field(default_factory=dict)


def is_timing(outcome: Outcome) -> bool:
    """Return whether the outcome depends on how fast the machine was at that moment."""
    return outcome.suite == "latency" or outcome.check == Role.SLOWDOWN


def is_correctness(outcome: Outcome) -> bool:
    """Return whether it is one of our checks of the build itself: not of its speed, and not against a baseline."""
    return outcome.suite not in ("latency", "upgrade", USER_SUITE)
