"""The formats that a graph's matrices can have in ONNX and OpenVINO, and what a mix of those takes and costs."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property

from exportgate.core.arrays import Array
from exportgate.core.precision import Activations, Format
from exportgate.core.quantisation_plan import FP32, Planned, QuantisationPlan
from exportgate.make.quantising.mixes import MixChooser
from exportgate.make.quantising.stored_calibration import StoredCalibration
from exportgate.make.rewrites.packing import GROUP, Rounded, Rounder, WeightSlot, fingerprint

# The format in which matrices' sensitivities are compared.
_USUAL_FORMAT = Format(4, GROUP)
# How many matrices a note names.
_NAMES_IN_A_NOTE = 3


class GraphMatrix:
    """One of the source's matrices, or a stack of experts' matrices, with each place where the graphs hold it."""

    def __init__(
        self, key: str, slots: Sequence[WeightSlot], calibration: StoredCalibration, activations: Activations
    ) -> None:
        # The fingerprint of its values.
        self.key = key
        self.slots = slots
        self.calibrated = calibration.find(slots[0].rows)
        is_multiplied = any(slot.kind in ("product", "stack") for slot in slots)
        self._activations: Activations = activations if is_multiplied else "fp32"
        self._costs: dict[Format, float | None] = {}

    @property
    def name(self) -> str:
        """The source's name for it, or else the graph's."""
        return self.calibrated.name or self.slots[0].name

    @property
    def values(self) -> int:
        """How many weights it has."""
        return self.calibrated.rows.size

    @property
    def is_tied_head(self) -> bool:
        """Whether it is both the table of embeddings and the output layer."""
        kinds = {slot.kind for slot in self.slots}
        return "product" in kinds and "table" in kinds

    def cost(self, format: Format) -> float | None:
        """Return the loss that is predicted for it in this format, or None if the calibration does not know it."""
        if format not in self._costs:
            self._costs[format] = self.calibrated.cost(format, self._activations)
        return self._costs[format]


# Matrices that must have one format, because one operator multiplies by them all. Most units have a single matrix.
MatrixUnit = tuple[GraphMatrix, ...]
# A format for each unit.
FormatMix = Mapping[MatrixUnit, Format]


class FormatChooser(MixChooser[MatrixUnit]):
    """Knows the size and the predicted loss of any mix of formats, and turns a mix into weights and a plan."""

    def __init__(
        self, slots: Iterable[WeightSlot], calibration: StoredCalibration, activations: Activations, keep_merged: bool
    ) -> None:
        """With `keep_merged`, products that read one value are one unit. A layer's experts always are."""
        self._calibration = calibration
        self._activations = activations
        slots_by_key: dict[str, list[WeightSlot]] = {}
        for slot in slots:
            slots_by_key.setdefault(fingerprint(slot.rows), []).append(slot)
        self._matrices = [GraphMatrix(key, same, calibration, activations) for key, same in slots_by_key.items()]
        self.units = _units(self._matrices, keep_merged)

    def formats(self, unit: MatrixUnit) -> list[Format]:
        """Return the formats that the whole unit can be stored in, the smallest first."""
        slots = [slot for matrix in unit for slot in matrix.slots]
        shared = [format for format in slots[0].formats if all(format in slot.formats for slot in slots)]
        return sorted(shared, key=lambda format: self.bytes({unit: format}))

    def bytes(self, mix: FormatMix) -> float:
        """Return how many bytes the mix's matrices take."""
        return sum(matrix.slots[0].bytes(format) for matrix, format in _by_matrix(mix).items())

    def cost(self, mix: FormatMix) -> float:
        """Return the loss that is predicted for the mix."""
        return sum(self._cost(matrix, format) for matrix, format in _by_matrix(mix).items())

    def rounder(self, mix: FormatMix) -> Rounder:
        """Return the function from which a writer gets each of the graphs' weights in its format."""
        by_key = {matrix.key: (matrix, format) for matrix, format in _by_matrix(mix).items()}

        def rounded(rows: Array) -> Rounded:
            matrix, format = by_key[fingerprint(rows)]
            return matrix.calibrated.rounded(format)

        return rounded

    def plan(self, mix: FormatMix, notes: Sequence[str]) -> QuantisationPlan:
        """Return the mix as the manifest keeps it, with its matrices in the order in which the model uses them."""
        formats = _by_matrix(mix)
        places = {name: place for place, name in enumerate(self._calibration.parameter_names)}
        modules = []
        for matrix in sorted(formats, key=lambda matrix: places.get(matrix.name, math.inf)):
            format = formats[matrix]
            planned = Planned(
                name=matrix.name,
                bits=format.bits,
                group=format.group,
                values=matrix.values,
                method=matrix.calibrated.method(format),
                cost=matrix.cost(format),
                sensitivity=matrix.cost(_USUAL_FORMAT),
            )
            modules.append(planned)
        return QuantisationPlan(tuple(modules), self._activations, (*notes, *self._calibration_notes(formats)))

    def _calibration_notes(self, formats: Mapping[GraphMatrix, Format]) -> list[str]:
        """Return a note for each way in which the calibration fell short."""
        plainly_rounded = []
        unreached_experts = 0
        for matrix, format in formats.items():
            if format.bits != 4:
                continue
            if matrix.calibrated.method(format) == "plain":
                plainly_rounded.append(matrix.name)
            else:
                unreached_experts += matrix.calibrated.uncalibrated_count

        notes = []
        if plainly_rounded:
            names = ", ".join(plainly_rounded[:_NAMES_IN_A_NOTE])
            if len(plainly_rounded) > _NAMES_IN_A_NOTE:
                names += f" and {len(plainly_rounded) - _NAMES_IN_A_NOTE} more"
            notes.append(f"not calibrated, so plainly rounded: {names}")
        if unreached_experts:
            notes.append(f"{unreached_experts} experts' matrices met no calibration input, so are plainly rounded")
        if self._calibration.guessed:
            notes.append("the model gives no gradients, so each matrix's sensitivity is only that of its own output")
        return notes

    def _cost(self, matrix: GraphMatrix, format: Format) -> float:
        """Return a matrix's predicted loss. One that was never seen in use gets the median cost per weight."""
        if matrix.cost(_USUAL_FORMAT):
            cost = matrix.cost(format)
            assert cost is not None
            return cost
        if format == FP32:
            return 0.0
        # Each further bit halves the error, and the loss goes by its square.
        return self._median_cost_per_weight * matrix.values * 4.0 ** (_USUAL_FORMAT.bits - format.bits)

    @cached_property
    def _median_cost_per_weight(self) -> float:
        known = []
        for matrix in self._matrices:
            cost = matrix.cost(_USUAL_FORMAT)
            if cost:
                known.append(cost / matrix.values)
        if not known:
            return 1.0
        return sorted(known)[len(known) // 2]


def _units(matrices: Sequence[GraphMatrix], keep_merged: bool) -> list[MatrixUnit]:
    """Group the matrices that must have one format. A tied head is always a unit of its own."""
    units: dict[Hashable, list[GraphMatrix]] = {}
    for matrix in matrices:
        slot = matrix.slots[0]
        can_join = slot.together is not None and not matrix.is_tied_head
        must_join = keep_merged or slot.kind == "stack"
        key = slot.together if can_join and must_join else matrix
        units.setdefault(key, []).append(matrix)
    return [tuple(unit) for unit in units.values()]


def _by_matrix(mix: FormatMix) -> dict[GraphMatrix, Format]:
    return {matrix: format for unit, format in mix.items() for matrix in unit}
