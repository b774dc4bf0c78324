"""`gguf-auto`: chooses one of ggml's types for each tensor, and writes the file. This runs in a worker."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import Format
from exportgate.core.quantisation_plan import Planned, QuantisationPlan
from exportgate.llamacpp.converter import EMBEDDING
from exportgate.llamacpp.header import GgufFile
from exportgate.llamacpp.quantiser import file_type_named
from exportgate.llamacpp.tensor_types import type_named
from exportgate.llamacpp.writer import write_retyped
from exportgate.make.gguf import FILE, calibrating
from exportgate.make.gguf.calibrating import GgufCalibration
from exportgate.make.gguf.converting import calibration_key, in_f32
from exportgate.make.quantising import mix_search
from exportgate.make.quantising.calibration_inputs import calibration_inputs
from exportgate.make.quantising.mixes import MixChooser
from exportgate.make.target import Job
from exportgate.models.llamacpp.runtime import LlamaCpp

# A format for each tensor that may be quantised, by its name.
TypeMix = Mapping[str, Format]

# F16 has some 4 bits more than Q8_0 where it counts, and each bit takes three quarters off the loss.
_F16_SHARE_OF_Q8_COST = 4.0**-4
# On x86 this type decodes no faster than Q8_0, and takes half as long again as Q4_0.
_SLOW_TYPE = "Q5_0"
# A file's own type is only a label. These are the labels for a file that is mostly of one K-quant.
_FILE_TYPES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


@dataclass(frozen=True, order=True)
class GgmlFormat(Format):
    """One of ggml's types, as the search takes it."""

    type_name: str = ""

    @classmethod
    def named(cls, name: str) -> "GgmlFormat":
        tensor_type = type_named(name)
        return cls(tensor_type.bits, 0 if tensor_type.is_float else tensor_type.block_values, name)


def write_auto(job: Job) -> None:
    """Write the best file within `size_mb`, or else the smallest within the budgets, and add its plan to the job."""
    original = in_f32(job)
    megabytes = job.options["size_mb"]
    with calibration_inputs(job.source, job.calibration) as inputs:
        if not megabytes:
            mix_search.require_held_back_inputs(job, inputs)
        key = calibration_key(job, inputs, calibrating.__file__)
        stored = job.of_this_model(key, lambda folder: calibrating.calibrate(job, inputs, original, folder))
        left_out = [_SLOW_TYPE] if megabytes and _is_size_of_4_bit_file(megabytes, original) else []
        chooser = TypeChooser(original, GgufCalibration(stored), left_out)
        if megabytes:
            mix = mix_search.write_within_size(megabytes, chooser, chooser.write, job.folder)
            job.plans.append(chooser.plan(mix, inputs.notes))
        else:
            mix, trials = mix_search.write_within_budgets(job, inputs, chooser, chooser.write, LlamaCpp())
            job.plans.append(mix_search.as_searched(chooser.plan(mix, inputs.notes), trials, job))


def _is_size_of_4_bit_file(megabytes: float, original: GgufFile) -> bool:
    """Return whether a size is nearer that of llama.cpp's own Q4_0 than of its Q5_0. Ours must be as fast as that."""
    head = "output.weight" if "output.weight" in original.tensors else EMBEDDING
    bits = 0.0
    for name, tensor in original.tensors.items():
        if tensor.is_matrix:
            # With their scales, Q4_0 takes 4.5 bits a weight and Q5_0 5.5. Both files have the head in Q8_0.
            bits += math.prod(tensor.shape) * (8.5 if name == head else 5.0)
    return megabytes * 1e6 < bits / 8


class TypeChooser(MixChooser[str]):
    """Knows the size and the predicted loss of any mix of types, and turns a mix into a file and a plan."""

    def __init__(self, original: GgufFile, calibration: GgufCalibration, left_out: Sequence[str]) -> None:
        self._original = original
        self._calibration = calibration
        self._left_out = left_out
        self.units = list(calibration.tensors)

    def formats(self, unit: str) -> list[Format]:
        """Return the types that a tensor can have, the smallest first. Of two with one size, the better counts."""
        rounded = [name for name in self._calibration.tensors[unit].costs if name not in self._left_out]
        names = [*rounded, "F16", "F32"]
        best_by_size: dict[float, Format] = {}
        for format in sorted(map(GgmlFormat.named, names), key=lambda format: self.cost({unit: format})):
            best_by_size.setdefault(self.bytes({unit: format}), format)
        return [best_by_size[size] for size in sorted(best_by_size)]

    def bytes(self, mix: TypeMix) -> float:
        """Return how many bytes the mix's tensors take."""
        return sum(type_named(_name_of(format)).row_bytes(self._values(name)) for name, format in mix.items())

    def cost(self, mix: TypeMix) -> float:
        """Return the loss that is predicted for the mix."""
        return sum(self._cost(name, _name_of(format)) for name, format in mix.items())

    def write(self, mix: TypeMix, folder: Path) -> None:
        """Write the file with this mix into a folder."""
        types = {name: type_named(_name_of(format)) for name, format in mix.items()}
        by_type = Counter[str]()
        for name, tensor_type in types.items():
            by_type[tensor_type.name] += self._values(name)
        commonest = by_type.most_common(1)[0][0] if by_type else "F32"
        file_type = file_type_named(_FILE_TYPES.get(commonest, commonest))
        write_retyped(
            self._original, folder / FILE, types, lambda name: self._blocks(name, types[name].name), file_type
        )

    def plan(self, mix: TypeMix, notes: Sequence[str]) -> QuantisationPlan:
        """Return the mix as the manifest keeps it, with the matrices that always stay floats."""
        modules = []
        for name, tensor in self._original.tensors.items():
            if not tensor.is_matrix:
                continue
            format = GgmlFormat.named(_name_of(mix[name]) if name in mix else tensor.type.name)
            record = self._calibration.tensors.get(name)
            source_name = record.source_name if record else None
            method = "gptq" if source_name else "plain"
            planned = Planned(
                name=source_name or name,
                bits=format.bits,
                group=format.group,
                values=self._values(name),
                method=method if format.integer else "float",
                cost=self._cost(name, format.type_name) if source_name else None,
                sensitivity=None,
                type=format.type_name,
            )
            modules.append(planned)
        uncalibrated = sum(record.uncalibrated for record in self._calibration.tensors.values())
        if uncalibrated:
            notes = [*notes, f"{uncalibrated} matrices met no calibration input, so are plainly rounded"]
        return QuantisationPlan(tuple(modules), "int8-block", tuple(notes))

    def _values(self, name: str) -> int:
        return math.prod(self._original.tensors[name].shape)

    def _cost(self, name: str, type_name: str) -> float:
        costs = self._calibration.tensors[name].costs
        if type_name == "F32":
            return 0.0
        return costs["Q8_0"] * _F16_SHARE_OF_Q8_COST if type_name == "F16" else costs[type_name]

    def _blocks(self, name: str, type_name: str) -> Array:
        tensor = self._original.tensors[name]
        if type_name == "F32":
            return tensor.blocks
        if type_name == "F16":
            return tensor.values().astype(np.float16)
        return self._calibration.blocks(tensor, type_name)


def _name_of(format: Format) -> str:
    assert isinstance(format, GgmlFormat)
    return format.type_name
