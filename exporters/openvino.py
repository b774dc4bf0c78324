"""`openvino`: OpenVINO IR, converted from an ONNX graph, with the cache kept inside as optimum-intel keeps it."""

from exportgate.core.engines import OPENVINO_OPTIONS
from exportgate.graphs.module_outputs import modules_of, write_modules
from exportgate.make.target import Job, Target
from exportgate.runtimes.openvino import OpenVino

from .onnx import ONNX


def export(job: Job) -> None:
    """Convert each of the parent's graphs, and edit it into the form that OpenVINO runs best."""
    import openvino

    from exportgate.make.rewrites import openvino_experts, openvino_ir

    files = job.parent_graphs(".onnx")
    modules = {}
    for file in files.values():
        name = f"openvino_{file.stem}.xml"
        model = openvino_experts.convert(file, job.folder)
        openvino_ir.fuse_attention(model)
        openvino_ir.store_outputs_first(model)
        # optimum's exports start the cache in one graph or branch, and go on with it in another: the graph with the
        # role "decode", or a merged decoder's other branch. Their cache has to stay in ports, to pass between the two.
        is_merged_decoder = any(port.any_name == "use_cache_branch" for port in model.inputs)
        if "decode" not in files and not is_merged_decoder:
            openvino_ir.keep_cache_inside(model)
        for key, value in OPENVINO_OPTIONS.items():
            model.set_rt_info(value, ["runtime_options", key])
        openvino.save_model(model, job.folder / name, compress_to_fp16=False)
        modules[name] = modules_of(file)
    write_modules(job.folder, modules)


OPENVINO = Target("openvino", export, OpenVino(), parent=ONNX, requires=("openvino",), extra="openvino")
TARGETS = [OPENVINO]
