"""`openvino`: OpenVINO IR, converted from an ONNX graph, with the cache kept inside as optimum-intel keeps it."""

from exportgate.core.engines import OPENVINO_OPTIONS
from exportgate.graphs.module_outputs import modules_of, write_modules
from exportgate.make.target import Job, Target
from exportgate.runtimes.openvino import OpenVino

from .onnx import ONNX


def export(job: Job) -> None:
    import openvino

    from exportgate.make.rewrites import openvino_experts, openvino_ir

    modules, files = {}, job.parent_graphs(".onnx")
    for file in files.values():
        model, name = openvino_experts.convert(file, job.folder), f"openvino_{file.stem}.xml"
        openvino_ir.fuse_attention(model)
        openvino_ir.store_outputs_first(model)
        # Where one graph starts the cache and another goes on with it, it has to pass between them.
        if "decode" not in files and "use_cache_branch" not in (port.any_name for port in model.inputs):
            openvino_ir.keep_cache_inside(model)
        for key, value in OPENVINO_OPTIONS.items():
            model.set_rt_info(value, ["runtime_options", key])
        openvino.save_model(model, job.folder / name, compress_to_fp16=False)
        modules[name] = modules_of(file)
    write_modules(job.folder, modules)


OPENVINO = Target("openvino", export, OpenVino(), parent=ONNX, requires=("openvino",), extra="openvino")
TARGETS = [OPENVINO]
