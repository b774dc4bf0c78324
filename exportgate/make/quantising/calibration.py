"""A model's calibration as the store keeps it: each matrix rounded in several formats, and what each would cost."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import Activations, Format
from exportgate.make.quantising.costs import Sensitivity
from exportgate.make.rewrites.packing import Rounded, fingerprint, plainly, stacked

_INDEX = "calibration.json"


@dataclass(frozen=True)
class Entry:
    name: str
    # By the formats that it was rounded to.
    costs: dict[str, float]
    # Not for a convolution, or for an expert that no input reached.
    calibrated: bool


@dataclass(frozen=True)
class _Index:
    # By the matrix's fingerprint.
    entries: Mapping[str, Entry]
    inputs: int
    guessed: bool
    format: int = 1

    @property
    def order(self) -> list[str]:
        """The parameters' names, in the order in which the model uses them."""
        return list(dict.fromkeys(entry.name for entry in self.entries.values()))


def write_entry(file: Path, sensitivity: Sensitivity, rounded: Sequence[Rounded]) -> None:
    parts = {f"{each.format} {part}": getattr(each, part) for each in rounded for part in ("data", "scales", "zeros")}
    arrays = {name: array for name, array in (parts | asdict(sensitivity)).items() if array is not None}
    np.savez(file.with_suffix(".npz"), allow_pickle=False, **arrays)


def write_index(folder: Path, entries: Mapping[str, Entry], inputs: int, guessed: bool) -> None:
    (folder / _INDEX).write_bytes(msgspec.json.encode(_Index(entries, inputs, guessed)))


class Calibration:
    def __init__(self, folder: Path) -> None:
        self._folder, self.index = folder, msgspec.json.decode((folder / _INDEX).read_bytes(), type=_Index)

    def find(self, rows: Array) -> "Calibrated":
        """A graph's matrix, or stack of them. It is unknown if the exporter has changed its values."""
        matrices = rows if rows.ndim > 2 else [rows]
        keys = [fingerprint(matrix) for matrix in matrices]
        parts = zip(matrices, keys, strict=True)
        return Calibrated(rows, [_Part(m, self.index.entries.get(k), self._folder / f"{k}.npz") for m, k in parts])


@dataclass(frozen=True)
class _Part:
    rows: Array
    entry: Entry | None
    file: Path

    def has(self, format: Format) -> bool:
        return bool(self.entry and str(format) in self.entry.costs)

    def cost(self, format: Format, activations: Activations) -> float:
        assert self.entry
        with np.load(self.file) as arrays:
            sensitivity = Sensitivity(*(arrays[field.name] for field in fields(Sensitivity)))
        own = self.entry.costs[str(format)] if self.has(format) else sensitivity.of_plain(self.rows, format)
        return own + sensitivity.of_activations(format, activations)

    def rounded(self, format: Format, symmetric: bool) -> Rounded:
        if self.has(format):
            with np.load(self.file) as arrays:
                if not (symmetric and f"{format} zeros" in arrays):
                    return Rounded(format, *(arrays.get(f"{format} {part}") for part in ("data", "scales", "zeros")))
        return plainly(self.rows, format, half_scales=True)


@dataclass(frozen=True)
class Calibrated:
    rows: Array
    parts: Sequence[_Part]

    @property
    def name(self) -> str | None:
        return next((part.entry.name for part in self.parts if part.entry), None)

    @property
    def unreached(self) -> int:
        """How many of its matrices no calibration has shaped."""
        return sum(not (part.entry and part.entry.calibrated) for part in self.parts)

    def method(self, format: Format) -> str:
        shaped = self.unreached < len(self.parts) and any(part.has(format) for part in self.parts)
        return "gptq" if shaped else "plain" if format.integer else "float"

    def cost(self, format: Format, activations: Activations) -> float | None:
        """An expert that was not reached is taken to cost what the others do."""
        costs = [cost for part in self.parts if part.entry for cost in [part.cost(format, activations)]]
        return sum(costs) * len(self.parts) / max(1, sum(map(bool, costs))) if costs else None

    def rounded(self, format: Format) -> Rounded:
        if not format.integer:
            return plainly(self.rows, format)
        each = partial(_Part.rounded, format=format, symmetric=self.rows.ndim > 2)
        return stacked(list(map(each, self.parts))) if self.rows.ndim > 2 else each(self.parts[0])
