"""Graphs without a cache: plain, with log-probabilities, and split before the head."""

from dataclasses import replace

from exportgate.core.errors import GateError
from exportgate.graphs.module_outputs import write_modules
from exportgate.graphs.ports import PAST
from exportgate.make.target import Job, Option, Target
from exportgate.tasks import GENERATIVE, TEXT_GENERATION

from .onnx import ONNX


def add_logprobs(job: Job) -> None:
    """Add the output `token_logprobs[b, t]`, which is the log-probability of token t + 1, given those before it."""
    from exportgate.make.deriving import edited
    from exportgate.make.rewrites.logprobs import add_token_logprobs

    with edited(job) as models:
        model, *others = models.values()
        if others or any(port.name.startswith(PAST) for port in model.graph.inputs):
            raise GateError("log-probabilities are added to one graph with no cache. Set cache = false.")
        add_token_logprobs(model.graph)


def split(job: Job) -> None:
    """Write the backbone and the head as two graphs.

    The head is cut from the model's own graph, so it has the soft-cap and the scale, and no second norm.
    """
    import onnx_ir as ir

    from exportgate.graphs.editing import tidy
    from exportgate.make.rewrites.saving import save
    from exportgate.make.tracing.exporting import make_graphs

    traced = make_graphs(job)
    backbone = traced.graphs["model.onnx"]
    logits, _, full_hidden = backbone.graph.outputs
    try:
        graph = ir.convenience.extract(backbone.graph, [full_hidden], [logits])
    except ValueError:
        raise GateError(
            "this model's logits do not follow from its last hidden state alone. Use onnx-nocache."
        ) from None
    head = ir.Model(graph, ir_version=backbone.ir_version)
    backbone.graph.outputs.remove(logits)
    tidy(backbone)
    save({"backbone.onnx": backbone, "lm_head.onnx": head}, job.folder)
    write_modules(job.folder, {"backbone.onnx": traced.module_outputs["model.onnx"]})


NO_CACHE = {**ONNX.options, "cache": Option(False, bool, (False,))}
NOCACHE = replace(ONNX, name="onnx-nocache", options=NO_CACHE, tasks=GENERATIVE)
LOGPROBS = Target(
    name="onnx-logprobs",
    export=add_logprobs,
    runtime=ONNX.runtime,
    parent=NOCACHE,
    outputs=("token_logprobs",),
    extra="onnx",
    tasks=(TEXT_GENERATION,),
)
SPLIT = replace(
    ONNX,
    name="onnx-split",
    export=split,
    # The output "hidden" is hidden_states[layer]. "full_hidden" is the last hidden state, which the head takes.
    options={**NO_CACHE, "layer": Option(None, int)},
    outputs=("hidden", "full_hidden"),
    tasks=(TEXT_GENERATION,),
)
TARGETS = [NOCACHE, LOGPROBS, SPLIT]
