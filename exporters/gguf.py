"""`gguf` and its types, by llama.cpp's own converter and quantiser; and `gguf-auto`, by our calibration and search."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from exportgate.core.files import write_text
from exportgate.core.precision import Precision, Rounding
from exportgate.make.quantising.target_options import CALIBRATED
from exportgate.make.target import Job, Option, Target
from exportgate.models.llamacpp.runtime import GGUF_TASKS, RERANKER, LlamaCpp

# The types that the converter writes itself, each with its precision.
_FLOAT_TYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
# Most of ggml's types have a scale for so many weights, and round activations in blocks of as many.
_GROUP = 32


def export(job: Job) -> None:
    """Write the type that the option `type` names."""
    from exportgate.make.gguf.converting import write_floats
    from exportgate.make.gguf.standard_types import write_standard_type

    type_name = job.options["type"].upper()
    if type_name in _FLOAT_TYPES:
        write_floats(job, type_name, job.folder)
    else:
        write_standard_type(job, type_name)
    _add_modelfile(job)


def auto(job: Job) -> None:
    """Write the best mix of types within the option `size_mb`, or else the smallest within the quality budgets."""
    from exportgate.make.gguf.mixing import write_auto

    write_auto(job)
    _add_modelfile(job)


def _add_modelfile(job: Job) -> None:
    from exportgate.make.gguf.modelfile import MODELFILE, modelfile
    from exportgate.sources.config_files import read_json
    from exportgate.sources.pretrained import load_tokenizer

    # Ollama serves no model that gives scores.
    if job.source.facts.labels or job.source.task.name == RERANKER:
        return
    tokenizer = load_tokenizer(job.checkpoint.folder, job.checkpoint.trust_remote_code)
    generation = read_json(job.checkpoint.folder / "generation_config.json") or {}
    generates = job.source.facts.decoder is not None
    if text := modelfile(tokenizer, generates, generation.get("repetition_penalty") or 1.0):
        write_text(job.folder / MODELFILE, text)


def _precision(options: Mapping[str, Any]) -> Precision:
    """Return the precision of a type. For one of under 8 bits, the export's plan then has each matrix's own."""
    type_name = options["type"].upper()
    if type_name in _FLOAT_TYPES:
        return Precision.claimed(_FLOAT_TYPES[type_name])
    name = "int8" if type_name == "Q8_0" else "int4"
    return Precision(name, Rounding(name, _GROUP, "int8-block"))


GGUF = Target(
    name="gguf",
    export=export,
    runtime=LlamaCpp(),
    options={"type": Option("F32", str), **CALIBRATED},
    precision_of=_precision,
    requires=LlamaCpp.requires,
    calibrated=True,
    tasks=GGUF_TASKS,
)
Q4_0 = GGUF.with_options("gguf-q4_0", type="Q4_0")

TARGETS = [
    GGUF,
    GGUF.with_options("gguf-f16", type="F16"),
    GGUF.with_options("gguf-q8_0", type="Q8_0"),
    Q4_0,
    GGUF.with_options("gguf-q4_k_m", type="Q4_K_M"),
    replace(
        Q4_0,
        name="gguf-auto",
        export=auto,
        options={"size_mb": Option(None, float), **CALIBRATED},
        precision_of=None,
        searches=True,
    ),
]
