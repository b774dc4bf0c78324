"""What a planted fault is, and the decorators that list one. `kind` is its number in docs/results/faults.md."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from tests.catalogue import surgery

FAULTS = []


@dataclass(frozen=True)
class Fault:
    name: str
    kind: int
    # The check that must fail. Others may too.
    check: str
    # Writes a faulty copy of an export: plant(source folder, new folder).
    plant: Callable
    # The miniature, and the real checkpoint if any, that it is planted in.
    models: tuple[str, ...]
    # The target that it is a copy of, and whose limits judge it.
    base: str
    summary: str


def files(kind, check, *models, base="onnx"):
    def register(plant):
        name = plant.__name__.replace("_", "-")
        FAULTS.append(Fault(name, kind, check, plant, models or ("llama",), base, plant.__doc__))
        return plant

    return register


def graph(kind, check, *models, base="onnx", file="model.onnx"):
    def register(edit):
        def plant(source, folder):
            with surgery.operate(source, folder, file) as patient:
                edit(patient)

        plant.__name__, plant.__doc__ = edit.__name__, edit.__doc__
        return files(kind, check, *models, base=base)(plant)

    return register


def rewrite(source, folder, name, change):
    surgery.copy(source, folder)
    values = json.loads((folder / name).read_bytes())
    change(values)
    (folder / name).write_text(json.dumps(values))
