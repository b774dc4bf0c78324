"""`genai`, `genai-int8` and `genai-int4`: the fused graphs, with the cache written in place for onnxruntime-genai."""

from dataclasses import replace

from exportgate.make.target import Job, Target
from exportgate.tasks import TEXT_GENERATION

from .onnx_blockwise import INT4, INT8
from .onnx_fused import FUSED


def export(job: Job) -> None:
    """Rewrite the parent's attention and residual norms as ONNX Runtime's own operators."""
    from exportgate.make.deriving import edited
    from exportgate.make.rewrites.in_place import write_in_place
    from exportgate.make.rewrites.residual_norms import fuse_residual_norms

    with edited(job) as models:
        for model in models.values():
            write_in_place(model)
            fuse_residual_norms(model)


def _genai_target(name: str, parent: Target) -> Target:
    """Return a target with the parent's precision and requirements. Its options go to the parent."""
    return replace(parent, name=name, export=export, parent=parent, options={}, tasks=(TEXT_GENERATION,))


# As in what onnxruntime-genai's own builder writes, the head has 4 bits too and there are no zero points. Groups of 64
# have fewer scales, which wins back the time that our graphs spend on RoPE and the mask outside the attention kernel.
_SMALLER_INT4 = INT4.with_options(head_bits=4, zero_points=False, group_size=64)
TARGETS = [
    _genai_target("genai", FUSED),
    _genai_target("genai-int8", INT8),
    _genai_target("genai-int4", _SMALLER_INT4),
]
