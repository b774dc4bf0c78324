"""`transformers-onnx` and `transformers-openvino`: what `transformers.exporters` writes, with free sizes."""

from typing import Any

from exportgate.make.target import Job, Option, Target
from exportgate.runtimes.openvino import OpenVino
from exportgate.tasks import IN_ONE_CALL, TEXT_GENERATION

from .onnx import ONNX

# The example has two rows, since the exporter takes a size of 1 to be fixed.
_EXAMPLE_ROWS = 2
_EXAMPLE_LENGTH = 7


def to_onnx(job: Job) -> None:
    """Have transformers export the checkpoint to ONNX."""
    from transformers.exporters import OnnxConfig, OnnxExporter

    _export(job, OnnxExporter(), OnnxConfig(dynamic=True, opset_version=job.options["opset"]))


def to_openvino(job: Job) -> None:
    """Have transformers export the checkpoint to OpenVINO IR."""
    from transformers.exporters import OpenVINOConfig, OpenVINOExporter

    _export(job, OpenVINOExporter(), OpenVINOConfig(dynamic=True))


def _export(job: Job, exporter: Any, config: Any) -> None:
    from exportgate.make.tracing.to_onnx import speed_up_tracing
    from exportgate.make.tracing.trace_encoder import encoder_example
    from exportgate.models.pytorch.loading import load_model

    speed_up_tracing()
    model = load_model(job.source.task, job.checkpoint)
    if job.source.facts.decoder:
        several_tokens = job.options["multi_token_decode"]
        exported = exporter.export_for_generation(model, _prompts(job), config, multi_token_decode=several_tokens)
    else:
        exported = exporter.export(model, encoder_example(job.source.facts, _EXAMPLE_LENGTH), config)

    # It would save the config anew. The source's own files are copied in its place.
    exported.config = None
    exported.save_pretrained(job.folder)


def _prompts(job: Job) -> dict[str, Any]:
    """Return two prompts to generate from, of which one is padded on the left.

    transformers 5.27 drops a mask that is all ones, and the graphs then have no attention_mask.
    """
    import torch

    decoder = job.source.facts.decoder
    assert decoder
    tokens = torch.tensor(decoder.passage[: _EXAMPLE_ROWS * _EXAMPLE_LENGTH]).reshape(_EXAMPLE_ROWS, -1)
    mask = torch.ones_like(tokens)
    mask[1, :2] = 0
    return {"input_ids": tokens, "attention_mask": mask}


_TASKS = (TEXT_GENERATION, *IN_ONE_CALL)
# Whether the graph `decode` takes several tokens in a step.
_OPTIONS = {"multi_token_decode": Option(True, bool)}

TARGETS = [
    Target(
        name="transformers-onnx",
        export=to_onnx,
        runtime=ONNX.runtime,
        options={**_OPTIONS, "opset": Option(None, int)},
        requires=ONNX.requires,
        extra="onnx",
        tasks=_TASKS,
        suits_clients=False,
    ),
    Target(
        name="transformers-openvino",
        export=to_openvino,
        runtime=OpenVino(),
        options=_OPTIONS,
        requires=("openvino",),
        extra="openvino",
        tasks=_TASKS,
        suits_clients=False,
    ),
]
