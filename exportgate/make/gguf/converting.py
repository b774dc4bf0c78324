"""Converts a job's checkpoint into a GGUF file of floats. This runs in a worker."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.core import hardware, libraries
from exportgate.core.digests import code_digest
from exportgate.core.threads import threads
from exportgate.llamacpp import converter
from exportgate.llamacpp.header import GgufFile, read_gguf
from exportgate.llamacpp.quantiser import file_type_named
from exportgate.make.gguf import FILE
from exportgate.make.quantising.calibration_inputs import CalibrationInputs
from exportgate.make.target import Job


def write_floats(job: Job, type_name: str, folder: Path) -> None:
    """Write the checkpoint in F32, F16 or BF16."""
    job.tell(f"converting to {type_name}")
    decoder = job.source.facts.decoder
    converter.convert(job.checkpoint, folder / FILE, file_type_named(type_name), decoder.stop_ids if decoder else ())


def in_f32(job: Job) -> GgufFile:
    """Return the checkpoint in F32. It is converted once for all of the model's targets."""
    key = {"gguf": "F32", "code": _code_of(__file__)}
    return read_gguf(job.of_this_model(key, lambda folder: write_floats(job, "F32", folder)) / FILE)


def calibration_key(job: Job, inputs: CalibrationInputs, module_file: str) -> Mapping[str, Any]:
    """Return the key in the store of what a module works out from the calibration inputs."""
    return {
        "gguf": Path(module_file).stem,
        "calibration": {"inputs": inputs.digest(), "tokens": job.options["calibration_tokens"]},
        "code": [_code_of(module_file), libraries.versions(job.source.task.modality.libraries)],
    }


def quantising_threads() -> int:
    """Return how many threads ggml's quantiser may use."""
    return threads() or hardware.cores()


def _code_of(module_file: str) -> list[object]:
    return [code_digest(Path(module_file)), libraries.version(libraries.LLAMA_CPP)]
