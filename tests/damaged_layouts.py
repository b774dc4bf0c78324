"""OpenVINO targets whose checked graphs are sound, and whose graphs for OpenVINO GenAI are not."""

from dataclasses import replace

from exportgate.exporters.openvino import OPENVINO


def scale_cross_attention(job):
    """The folder is laid out after this, in the same worker."""
    import numpy as np
    from openvino import opset13 as ops

    from exportgate.make.rewrites import openvino_ir

    keep_cross_inside = openvino_ir.keep_cross_inside

    def with_scaled_values(decoder, cross):
        port = cross.get_results()[-1].input(0)
        names = port.get_source_output().get_names()
        scaled = ops.multiply(port.get_source_output(), np.float32(1.05)).output(0)
        port.replace_source_output(scaled)
        scaled.get_tensor().set_names(names)
        keep_cross_inside(decoder, cross)

    OPENVINO.export(job)
    openvino_ir.keep_cross_inside = with_scaled_values


def swap_two_tokens(job):
    """The converted tokenizer is copied into the folder after this, and two of its pieces change places."""
    from exportgate.run import building

    equip = building.equip

    def with_swapped_pieces(*arguments):
        equip(*arguments)
        file = job.folder / "openvino_tokenizer.bin"
        file.write_bytes(file.read_bytes().replace(b"abcde", b"ebcda"))

    OPENVINO.export(job)
    building.equip = with_swapped_pieces


def add_a_stray_graph(job):
    """The folder is not equipped, so this is its only other graph."""
    from exportgate.run import building

    OPENVINO.export(job)
    building.equip = lambda *arguments: None
    (job.folder / "more").mkdir()
    (job.folder / "more" / "draft.xml").write_bytes((job.folder / "openvino_model.xml").read_bytes())


def pytest_exportgate_targets():
    return [
        replace(OPENVINO, name="cross-scaled", export=scale_cross_attention),
        replace(OPENVINO, name="tokens-swapped", export=swap_two_tokens),
        replace(OPENVINO, name="stray-graph", export=add_a_stray_graph),
    ]
