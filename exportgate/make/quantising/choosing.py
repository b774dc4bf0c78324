"""Which format each matrix gets: a path of plans from the smallest to fp32, by the loss that each byte saves."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from exportgate.core.arrays import Array
from exportgate.core.precision import Activations, Format
from exportgate.core.quantisation_plan import FP32, Planned, QuantisationPlan
from exportgate.make.quantising.calibration import Calibrated, Calibration
from exportgate.make.rewrites.packing import GROUP, Rounded, Slot, Store, fingerprint

USUAL = Format(4, GROUP)
_LISTED = 3


@dataclass(frozen=True, eq=False)
class Matrix:
    """One of the source's, with the places where the graphs hold it."""

    key: str
    slots: Sequence[Slot]
    found: Calibrated
    activations: Activations

    @property
    def name(self) -> str:
        return self.found.name or self.slots[0].name

    @property
    def values(self) -> int:
        return self.found.rows.size

    @property
    def formats(self) -> list[Format]:
        return [each for each in self.slots[0].formats if all(each in slot.formats for slot in self.slots)]

    @property
    def is_tied_head(self) -> bool:
        return {"product", "table"} <= {slot.kind for slot in self.slots}

    @cached_property
    def cost(self) -> Callable[[Format], float | None]:
        multiplied = any(slot.kind in ("product", "stack") for slot in self.slots)
        return cache(lambda format: self.found.cost(format, self.activations if multiplied else "fp32"))


# Matrices that must have one format, and a format for each of those.
Unit = tuple[Matrix, ...]
Choice = Mapping[Unit, Format]


class Chooser:
    def __init__(self, slots: Iterable[Slot], calibration: Calibration, activations: Activations, merged: bool) -> None:
        """Products that read one value stay `merged`, and so have one format. A layer's experts always do."""
        by_key: dict[str, list[Slot]] = {}
        for slot in slots:
            by_key.setdefault(fingerprint(slot.rows), []).append(slot)
        self.matrices = [Matrix(k, each, calibration.find(each[0].rows), activations) for k, each in by_key.items()]
        self._calibration, self._activations = calibration, activations
        units: dict[Hashable, list[Matrix]] = {}
        for matrix in self.matrices:
            slot = matrix.slots[0]
            bound = slot.together is not None and not matrix.is_tied_head and (merged or slot.kind == "stack")
            units.setdefault(slot.together if bound else matrix, []).append(matrix)
        self.units: list[Unit] = list(map(tuple, units.values()))

    def formats(self, unit: Unit) -> list[Format]:
        """The smallest first."""
        shared = (each for each in unit[0].formats if all(each in matrix.formats for matrix in unit))
        return sorted(shared, key=lambda format: self.bytes({unit: format}))

    def bytes(self, choice: Choice) -> float:
        return sum(matrix.slots[0].bytes(format) for unit, format in choice.items() for matrix in unit)

    def cost(self, choice: Choice) -> float:
        return sum(self._cost(matrix, format) for unit, format in choice.items() for matrix in unit)

    def steps(self, offered: Mapping[Unit, Sequence[Format]]) -> list[tuple[Unit, Format]]:
        """From each unit's first format to its last, the changes that save most for their bytes first."""
        found = [(-gain, unit, format) for unit in offered for gain, format in self._hull(unit, offered[unit])]
        return [(unit, format) for _, unit, format in sorted(found, key=lambda step: (step[0], step[2].bits))]

    def store(self, choice: Choice) -> Store:
        chosen = {matrix.key: (matrix.found, format) for unit, format in choice.items() for matrix in unit}

        def rounded(rows: Array) -> Rounded:
            found, format = chosen[fingerprint(rows)]
            return found.rounded(format)

        return rounded

    def plan(self, choice: Choice, notes: Sequence[str]) -> QuantisationPlan:
        formats = {matrix: format for unit, format in choice.items() for matrix in unit}
        order = {name: place for place, name in enumerate(self._calibration.index.order)}
        modules = [
            Planned(each.name, f.bits, f.group, each.values, each.found.method(f), each.cost(f), each.cost(USUAL))
            for each, f in sorted(formats.items(), key=lambda pair: order.get(pair[0].name, math.inf))
        ]
        return QuantisationPlan(tuple(modules), self._activations, (*notes, *self._shortfalls(formats)))

    def _shortfalls(self, formats: Mapping[Matrix, Format]) -> Iterator[str]:
        narrow = [matrix for matrix, format in formats.items() if format.bits == 4]
        if names := [each.name for each in narrow if each.found.method(formats[each]) == "plain"]:
            more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
            yield f"not calibrated, so plainly rounded: {', '.join(names[:_LISTED])}{more}"
        if count := sum(each.found.unreached for each in narrow if each.found.method(formats[each]) != "plain"):
            yield f"{count} experts' matrices met no calibration input, so are plainly rounded"
        if self._calibration.index.guessed:
            yield "the model gives no gradients, so each matrix's sensitivity is only that of its own output"

    def _cost(self, matrix: Matrix, format: Format) -> float:
        """One that was never seen in use is taken to be as sensitive as most are, and its error to go by its bits."""
        cost = matrix.cost(format) if matrix.cost(USUAL) else None
        return self._usual_cost * matrix.values * 4.0 ** (4 - format.bits) * (format != FP32) if cost is None else cost

    @cached_property
    def _usual_cost(self) -> float:
        known = sorted(cost / each.values for each in self.matrices if (cost := each.cost(USUAL)))
        return known[len(known) // 2] if known else 1.0

    def _hull(self, unit: Unit, formats: Sequence[Format]) -> Iterator[tuple[float, Format]]:
        """Each format that is worth passing through, with the loss that a byte of it saves. It ends at the last."""
        points, gain = [(self.bytes({unit: each}), self.cost({unit: each}), each) for each in formats], math.inf
        while len(points) > 1:
            (size, cost, _), later = points[0], points[1:]
            gains = [max(0, cost - other) / max(1, more - size) if other < math.inf else -1 for more, other, _ in later]
            best = gains.index(max(gains))
            points, gain = later[best:], min(gain, gains[best])
            yield gain, points[0][2]
