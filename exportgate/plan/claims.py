"""What a check in suites/ declares about itself: what it asks, which cells it is for, and how it is treated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypedDict, TypeVar, Unpack

from exportgate.matrix.schema import Cell
from exportgate.plan.asks import Ask
from exportgate.verdict.roles import Role

Check = TypeVar("Check", bound=Callable[..., None])
# The kinds of cell that a claim can be about.
Subject = Literal["artifacts", "endpoints", "both"]

_ATTRIBUTE = "exportgate_claim"


@dataclass(frozen=True)
class Claim:
    """What `@claim` has declared about one check."""

    asks: tuple[Ask, ...] = ()
    about: Subject = "artifacts"
    # Picks those of them that have the check: by default, all. For the others it is not even counted as skipped.
    only_for: Callable[[Cell], object] = bool
    # Whether it is also for a baseline's cell which the matrix no longer has.
    even_if_gone: bool = False
    # Whether its probes depend on --hypothesis-seed. A pass with one seed must not erase a failure with another.
    is_seeded: bool = False
    # Set if the reports read its figures. They find it by its name, which the role holds.
    role: Role | None = None
    # What is wrong on plain input is wrong on other probes too, and is diagnosed once. This check looks at something
    # else, so its failure is diagnosed even then.
    has_own_cause: bool = False
    # Whether its rounds go back and forth between the sides, which then stay in memory together.
    interleaves_sides: bool = False

    @property
    def groups(self) -> frozenset[str]:
        """The groups of probes that it names. Its `probes` fixture gives it no others."""
        return frozenset(group for ask in self.asks for group in ask.groups)

    @property
    def needs_exact_twin(self) -> bool:
        return any(ask.needs_exact_twin for ask in self.asks)

    def applies(self, cell: Cell) -> bool:
        """Return whether a cell has this check."""
        if cell.gone and not self.even_if_gone:
            return False
        if self.about not in ("both", "endpoints" if cell.is_endpoint else "artifacts"):
            return False
        return bool(self.only_for(cell))


class _Options(TypedDict, total=False):
    """The keywords of `claim`. Each is a field of `Claim`, which explains it."""

    about: Subject
    only_for: Callable[[Cell], object]
    even_if_gone: bool
    is_seeded: bool
    role: Role
    has_own_cause: bool
    interleaves_sides: bool


def claim(*asks: Ask, **options: Unpack[_Options]) -> Callable[[Check], Check]:
    """Return a decorator that declares a check's first round of requests, and the options that `Claim` lists."""

    def declare(check: Check) -> Check:
        role = options.get("role")
        if role is not None and role != check.__name__:
            raise ValueError(f"The reports know the check for {role.name} as {role}, not as {check.__name__}.")
        setattr(check, _ATTRIBUTE, Claim(asks, **options))
        return check

    return declare


def claim_of(check: object) -> Claim:
    """Return what a check declares. One that declares nothing asks nothing in advance, and is for every artifact."""
    return getattr(check, _ATTRIBUTE, None) or Claim()
