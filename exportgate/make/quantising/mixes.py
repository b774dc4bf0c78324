"""Puts mixes of formats in order: each change of format is ranked by the predicted loss that each added byte saves."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from exportgate.core.precision import Format

# Whatever must have one format: a matrix, or several that one operator multiplies by.
Unit = TypeVar("Unit", bound=Hashable)


@dataclass(frozen=True)
class FormatUpgrade(Generic[Unit]):
    """A change of one unit to a larger format."""

    unit: Unit
    format: Format
    # The predicted loss that each added byte saves.
    gain: float


class MixChooser(ABC, Generic[Unit]):
    """Knows the size and the predicted loss of any mix, which gives each unit a format."""

    units: Sequence[Unit]

    @abstractmethod
    def formats(self, unit: Unit) -> list[Format]:
        """Return the formats that the whole unit can be stored in, the smallest first."""

    @abstractmethod
    def bytes(self, mix: Mapping[Unit, Format]) -> float:
        """Return how many bytes the mix's matrices take."""

    @abstractmethod
    def cost(self, mix: Mapping[Unit, Format]) -> float:
        """Return the loss that is predicted for the mix."""

    def upgrades(self, offered: Mapping[Unit, Sequence[Format]]) -> list[FormatUpgrade[Unit]]:
        """Return the changes that lead from each unit's first format to its last, those with most gain first."""
        upgrades = []
        for unit, formats in offered.items():
            upgrades += self._upgrades_of(unit, formats)
        return sorted(upgrades, key=lambda upgrade: (-upgrade.gain, upgrade.format.bits))

    def _upgrades_of(self, unit: Unit, formats: Sequence[Format]) -> list[FormatUpgrade[Unit]]:
        """Return the changes that are worth making on the way from a unit's first format to its last.

        They follow the convex hull of loss against size, so their gains never rise.
        """
        upgrades = []
        current, *larger = formats
        gain = math.inf
        while larger:
            gains = [self._gain(unit, current, format) for format in larger]
            best = gains.index(max(gains))
            gain = min(gain, gains[best])
            current, *larger = larger[best:]
            upgrades.append(FormatUpgrade(unit, current, gain))
        return upgrades

    def _gain(self, unit: Unit, old: Format, new: Format) -> float:
        """Return the loss that each added byte saves, or -1 for a format that cannot hold the unit's values."""
        new_cost = self.cost({unit: new})
        if not new_cost < math.inf:
            return -1
        saved = max(0, self.cost({unit: old}) - new_cost)
        added_bytes = max(1, self.bytes({unit: new}) - self.bytes({unit: old}))
        return saved / added_bytes
