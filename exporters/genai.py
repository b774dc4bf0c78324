"""`genai`, `genai-int8` and `genai-int4`: the fused graphs, with the cache written in place for onnxruntime-genai."""

from dataclasses import replace

from exportgate.make.target import Job
from exportgate.tasks import TEXT_GENERATION

from . import onnx_blockwise, onnx_fused

_PARENTS = {target.name: target for target in (*onnx_fused.TARGETS, *onnx_blockwise.TARGETS)}
# The builder's has neither a wider head nor zero points. Fewer scales win back the time that RoPE and the mask take.
_PARENTS["onnx-int4"] = _PARENTS["onnx-int4"].with_options(head_bits=4, zero_points=False, group_size=64)


def export(job: Job) -> None:
    from exportgate.make.deriving import edited
    from exportgate.make.rewrites.in_place import write_in_place
    from exportgate.make.rewrites.residual_norms import add_inside_norms

    with edited(job) as models:
        for model in models.values():
            write_in_place(model)
            add_inside_norms(model)


TARGETS = [
    replace(_PARENTS[parent], name=name, export=export, parent=_PARENTS[parent], options={}, tasks=(TEXT_GENERATION,))
    for name, parent in (("genai", "onnx-fused"), ("genai-int8", "onnx-int8"), ("genai-int4", "onnx-int4"))
]
