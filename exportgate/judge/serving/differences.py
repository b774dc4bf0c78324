"""How a client differs from the source on one input."""

from dataclasses import dataclass
from enum import StrEnum

from exportgate.judge.evidence import Evidence


class Culprit(StrEnum):
    """The part of a client that a fault is in."""

    TOKENIZER = "tokenizer"
    TEMPLATE = "chat template"
    STOP_TOKENS = "stop tokens"
    PREPROCESSING = "preprocessing"
    PRECISION = "engine's precision"
    ENGINE = "engine"


@dataclass(frozen=True)
class Difference:
    """One way in which a client differs from the source: the part at fault, and `what` differs, in words."""

    culprit: Culprit
    what: str
    # Whether it is small enough to come from an engine's rounding. That alone never excuses it.
    slight: bool = False


class GraphFault(Exception):
    """The graph is wrong with no client around it, so the clients are not to blame."""

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(*evidence.problems)
        self.evidence = evidence
