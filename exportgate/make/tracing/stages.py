"""Traces each of a pipeline's stages as a flat function of tensors, with optimum's names for their files and ports."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from exportgate.core.errors import GateError
from exportgate.make.target import Job, traits_of
from exportgate.make.tracing.to_onnx import trace
from exportgate.make.tracing.trace_decoder import decoder_stages
from exportgate.make.tracing.trace_encoder import encoder_stages
from exportgate.make.tracing.trace_encoder_decoder import encoder_decoder_stages
from exportgate.make.tracing.trace_vision_language import vision_language_stages
from exportgate.make.tracing.traceable import Traceable, TraceRequest
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.pipeline import ExportTraits, Pipeline


@dataclass(frozen=True)
class PipelineGraphs:
    """All of a pipeline's graphs, by the names of their files."""

    graphs: dict[str, ir.Model]
    # For each graph: for the path of each PyTorch module, the name of the value that is its output.
    module_outputs: dict[str, dict[str, str]]


def trace_stages(model: PreTrainedModel, job: Job, weights_as_inputs: bool = False) -> PipelineGraphs:
    """Trace each stage of the model, as the job's options ask."""
    source = job.source
    traits = traits_of(job.options)
    stages = traceable_stages(source.task.pipeline, model, source.facts, traits, job.options["trace_length"])
    graphs = {}
    module_outputs = {}
    for file_name, stage in stages.items():
        traced = trace(stage, job.options["opset"], weights_as_inputs)
        graphs[file_name] = traced.model
        module_outputs[file_name] = traced.module_outputs
    return PipelineGraphs(graphs, module_outputs)


@torch.no_grad()
def traceable_stages(
    pipeline: Pipeline, model: PreTrainedModel, facts: Facts, traits: ExportTraits, trace_length: int
) -> dict[str, Traceable]:
    """Apply the export patches that the model needs, and return its stages by the names of their ONNX files."""
    if trace_length < 2 and not traits.static_shape:
        raise GateError("trace_length must be at least 2, since PyTorch takes a length of 1 to be fixed.")
    make_stages = _stage_maker(pipeline)
    stages = make_stages(TraceRequest(pipeline, model, facts, traits, trace_length))
    # The first layout is the one that our own exports have.
    file_names = pipeline.layouts[0]
    return {f"{file_names[role]}.onnx": stage for role, stage in stages.items()}


def _stage_maker(pipeline: Pipeline) -> Callable[[TraceRequest], dict[str, Traceable]]:
    """Return the function that makes the stages of this kind of pipeline, by their roles."""
    if pipeline.has_vision:
        return vision_language_stages
    if pipeline.encoder and pipeline.decoder:
        return encoder_decoder_stages
    if pipeline.encoder:
        return encoder_stages
    return decoder_stages
