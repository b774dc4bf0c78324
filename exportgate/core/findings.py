"""The result of looking for faults in something."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Findings:
    """What is wrong among the things that were looked at."""

    # How many things were looked at. A check that looked at none has proven nothing.
    compared: int
    # Each fault, in words.
    problems: Sequence[str] = ()
    # Why the check cannot tell, and what would settle it.
    doubt: str | None = None
    # The parts that are out of reach by design, each in a few words.
    not_checked: Sequence[str] = ()
    # Differences that are no fault by themselves.
    notes: Sequence[str] = ()
