"""What a check in suites/ declares: the probes that it uses, and the cells that it is for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from exportgate.matrix.schema import Cell
from exportgate.run.answers import Questions

F = TypeVar("F", bound=Callable[..., None])


@dataclass(frozen=True)
class Claim:
    questions: Questions = field(default_factory=Questions)
    # Groups that only the artifact is fed.
    fed: frozenset[str] = frozenset()
    # Other cells do not have the check at all, so it is not counted as skipped there.
    only_for: Callable[[Cell], object] = bool
    # Whether it is also for a baseline's cell which the matrix no longer has.
    even_if_gone: bool = False

    @property
    def groups(self) -> frozenset[str]:
        """The only ones that its `probes` fixture gives it."""
        return self.questions.groups | self.fed

    def applies(self, cell: Cell) -> bool:
        return (self.even_if_gone or not cell.gone) and bool(self.only_for(cell))


def claim(
    against_reference: str = "",
    against_itself: str = "",
    scored: str = "",
    fed: str = "",
    layers: bool = False,
    only_for: Callable[[Cell], object] = bool,
    even_if_gone: bool = False,
) -> Callable[[F], F]:
    """The first four name groups of probes, with spaces between them. `Questions` says what each use means."""
    matched, paired, scores, others = (
        frozenset(names.split()) for names in (against_reference, against_itself, scored, fed)
    )

    def declare(check: F) -> F:
        vars(check)["exportgate_claim"] = Claim(
            Questions(matched, paired, scores, layers), others, only_for, even_if_gone
        )
        return check

    return declare


def claim_of(check: object) -> Claim:
    """A check that declares nothing uses no probes, and is for every cell."""
    return getattr(check, "exportgate_claim", None) or Claim()
