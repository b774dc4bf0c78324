"""The result of looking for faults in something."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Findings:
    """What is wrong among the things that were looked at."""

    compared: int
    problems: Sequence[str] = ()
    # Why the check cannot tell, and what would settle it.
    doubt: str | None = None
    # The parts that are out of reach by design, each in a few words.
    not_checked: Sequence[str] = ()
