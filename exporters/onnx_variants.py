"""Graphs without a cache: plain, with log-probabilities, and split before the head."""

from dataclasses import replace

from exportgate.core.errors import GateError
from exportgate.graphs.module_outputs import write_modules
from exportgate.graphs.ports import PAST
from exportgate.make.target import Job, Option, Target
from exportgate.tasks import GENERATIVE, TEXT_GENERATION

from .onnx import ONNX


def add_logprobs(job: Job) -> None:
    """`token_logprobs[b, t]` is the log-probability of token t + 1, given those before it."""
    from functools import partial

    import numpy as np
    import onnx_ir as ir

    from exportgate.graphs import editing
    from exportgate.make.deriving import edited

    with edited(job) as models:
        model, *others = models.values()
        graph, add = model.graph, partial(editing.append, model.graph)
        if others or any(value.name.startswith(PAST) for value in graph.inputs):
            raise GateError("log-probabilities are added to one graph with no cache. Set cache = false.")
        ids, logits = (next(v for v in (*graph.inputs, *graph.outputs) if v.name == n) for n in ("input_ids", "logits"))
        one, two = (editing.constant(graph, f"logprobs/{number}", np.array([number])) for number in (1, 2))
        zero, last, end = (editing.constant(graph, f"logprobs/{n}", np.array([n])) for n in (0, -1, 2**62))
        # Rolled and cut afterwards, so that at length 1 only the result is empty.
        following = add("Concat", add("Slice", ids, one, end, one), add("Slice", ids, zero, one, one), axis=1)
        picked = add("GatherElements", add("LogSoftmax", logits, axis=-1), add("Unsqueeze", following, two), axis=2)
        result = add("Slice", add("Squeeze", picked, two), zero, last, one)
        batch, length = ids.shape
        result.name, result.type = "token_logprobs", logits.type
        result.shape = ir.Shape([batch, length - 1 if isinstance(length, int) else "sequence_length - 1"])
        graph.outputs.append(result)


def split(job: Job) -> None:
    """The head is cut from the model's own graph, so it has the soft-cap and the scale, and no second norm."""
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
_CAUSAL = (TEXT_GENERATION,)
TARGETS = [
    NOCACHE,
    Target(
        "onnx-logprobs", add_logprobs, ONNX.runtime, NOCACHE, outputs=("token_logprobs",), extra="onnx", tasks=_CAUSAL
    ),
    replace(
        ONNX,
        name="onnx-split",
        export=split,
        options={**NO_CACHE, "layer": Option(None, int)},
        outputs=("hidden", "full_hidden"),
        tasks=_CAUSAL,
    ),
]
