"""Makes a checkpoint's ONNX graphs, by the quickest way that is safe for its architecture.

Tracing takes seconds for each layer. Where it is safe, one layer of each kind is traced and then repeated, and that
graph is shared by all the checkpoints of the architecture. A model with an adapter is traced whole, and its graph is
shared too, since the next adapter on its base differs only in weights. Any other model is traced whole each time.
"""

from typing import Any

from exportgate.make.patches.experts import keep_dense
from exportgate.make.patches.padded_features import keep_padding
from exportgate.make.target import Job
from exportgate.make.tracing.layer_repetition import IrregularLayer
from exportgate.make.tracing.shared_graphs import bind_shared_graphs
from exportgate.make.tracing.stacks import find_stacks
from exportgate.make.tracing.stages import PipelineGraphs, trace_stages
from exportgate.make.tracing.trace_module import trace_module
from exportgate.models.pytorch.loading import load_model

# The model types on which `python -m benchmarks.layer_repetition` shows that both ways give the same outputs.
REPEATABLE_TYPES = {
    "bert",
    "distilbert",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt2",
    "llama",
    "mistral",
    "phi3",
    "qwen2",
    "qwen3",
    "t5",
    "vit",
    "vit+trocr",
    "whisper",
}


def make_graphs(job: Job) -> PipelineGraphs:
    """Load the job's checkpoint, and return its graphs with their weights."""
    task = job.source.task
    model = load_model(task, job.checkpoint)
    if job.checkpoint.module:
        return trace_module(model, job)
    model = task.head.completed(model, job.checkpoint.folder)
    if job.options["dense_experts"]:
        keep_dense(model)
    if job.options["pad_image_features"]:
        keep_padding(model)

    architecture = _architecture(model)
    if job.options["trace_whole"] or not architecture:
        return trace_stages(model, job)
    if architecture in REPEATABLE_TYPES:
        # An inner hidden state is asked for by its number among all the layers, so none of those may be left out.
        stacks = [] if "layer" in job.options else find_stacks(model)
        try:
            return bind_shared_graphs(model, job, stacks)
        except IrregularLayer as value_name:
            print(f"{value_name} crosses from one layer to another, so the whole model is traced")
    decoder = job.source.facts.decoder
    is_recurrent = decoder is not None and decoder.replaces_state
    if job.checkpoint.adapter and not is_recurrent:
        return bind_shared_graphs(model, job, stacks=[])
    return trace_stages(model, job)


def _architecture(model: Any) -> str | None:
    """Return the model's type, or None if its code is not transformers' own, whatever it calls itself."""
    if not type(model).__module__.startswith("transformers.models."):
        return None
    config = model.config
    if config.model_type == "vision-encoder-decoder":
        return f"{config.encoder.model_type}+{config.decoder.model_type}"
    return str(config.model_type)
