"""Faults in convolution and recurrent state."""

from tests.catalogue import surgery
from tests.catalogue.registry import files, graph

HYBRID = "qwen3_5_text"


def _step_mask(p):
    """The columns of the mask that belong to this step. Attention reads the whole mask in another way."""
    return next(use.node.outputs[0] for use in p.port("attention_mask").uses() if use.node.op_type == "Gather")


@graph(25, "test_padded_batch", HYBRID)
def state_takes_in_padding(p):
    """Attention is masked, and the recurrent layer takes padding for tokens."""
    p.wrap(_step_mask(p), lambda mask: p.op("Max", mask, 1))


@graph(25, "test_padded_decoding", HYBRID, base="onnx-int8")
def state_decays_over_padding(p):
    """In an 8-bit export, each padded position shrinks the recurrent state by 1%."""
    padding = p.op("Unsqueeze", p.op("Cast", p.op("Sub", 1, _step_mask(p)), to=1), [2])
    (kernel,) = p.nodes("LinearAttention")
    kernel.replace_input_with(4, p.op("Sub", kernel.inputs[4], p.op("Mul", padding, 0.01)))


@graph(25, "test_one_token_per_step", HYBRID)
def convolution_forgets(p):
    """The convolution's state is read as zeros."""
    p.wrap(p.port("past_key_values.0.conv_state"), lambda state: p.op("Mul", state, 0.0))


@files(25, "test_reordered_rows", HYBRID, base="openvino")
def state_not_reordered(source, folder):
    """A stateful IR reorders its keys and values by `beam_idx`, and not its recurrent state."""
    import openvino

    surgery.copy_companions(source, folder)
    model = openvino.Core().read_model(source / "openvino_model.xml")
    for gather in [use.get_node() for use in model.input("beam_idx").get_target_inputs()]:
        if "recurrent_state" in gather.input_value(0).get_node().get_variable_id():
            gather.output(0).replace(gather.input_value(0))
    openvino.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
