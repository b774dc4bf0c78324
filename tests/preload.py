"""Does once, in the server that the tests' workers are forked from, what each run would repeat. It runs no model."""

import pkgutil
from contextlib import suppress
from functools import cache
from importlib import import_module

from torch.onnx._internal._lazy_import import onnxscript_apis

import exportgate
from exportgate.probes import shapes

_PARTS = (
    "audit",
    "graphs",
    "inputs",
    "miniatures",
    "models",
    "pipelines",
    "plan",
    "probes",
    "run",
    "runtimes",
    "sources",
    "tasks",
)
_LIBRARIES = (
    "torch.export._trace",
    "torch._inductor.sizevars",
    "torch._inductor.compiler_bisector",
    "torch.onnx._internal.exporter._compat",
    "sympy.tensor.tensor",
    "transformers.image_processing_backends",
    "transformers.models.vit.image_processing_pil_vit",
    "transformers.models.auto.image_processing_auto",
    "transformers.models.auto.feature_extraction_auto",
)

_ours = [module.name for module in pkgutil.walk_packages(exportgate.__path__, "exportgate.")]
for name in (*_LIBRARIES, *(name for name in _ours if name.split(".")[1] in _PARTS)):
    with suppress(ImportError):
        import_module(name)

# The first parses the source of every operator's translation, and the second depends on the seed alone.
onnxscript_apis.get_torchlib_ops = cache(onnxscript_apis.get_torchlib_ops)
onnxscript_apis.get_torchlib_ops()
shapes.draw_shapes = cache(shapes.draw_shapes)
shapes.draw_shapes(0)
