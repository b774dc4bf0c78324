"""Faults that show only in the library that serves a folder."""

from tests.catalogue import faults, surgery
from tests.catalogue.registry import files, graph, rewrite

# The client that each is checked in, by the target that it is a copy of.
CLIENTS = {"onnx": "onnxruntime-genai", "openvino": "openvino-genai"}
_CONFIG, _HEAD = "genai_config.json", 16


@files(26, "test_client_loads")
def engine_type_unknown(source, folder):
    """genai_config.json names a model type that the engine does not know."""
    rewrite(source, folder, _CONFIG, lambda values: values["model"].update(type="unheard-of"))


@files(26, "test_client_tokens")
def engine_merges_cut(source, folder):
    """The tokenizer that the engine reads has lost merges."""
    faults.merges_cut(source, folder)


@files(26, "test_client_tokens")
def engine_template_changed(source, folder):
    """The chat template opens the reply with another word."""
    surgery.copy(source, folder)
    file = folder / "chat_template.jinja"
    file.write_text(file.read_text().replace("<turn>assistant", "<turn>model"))


@graph(26, "test_client_answers")
def engine_graph_wrong(patient):
    """One layer's attention scores are doubled, and the engine is not to blame."""
    surgery.sharpen_attention(patient, 2.0)


@files(26, "test_client_stops")
def engine_end_token_lost(source, folder):
    """genai_config.json lacks one of the end tokens."""
    rewrite(source, folder, _CONFIG, lambda values: values["model"]["eos_token_id"].pop())


@files(26, "test_client_batch")
def engine_batch_unmasked(source, folder):
    """The graph attends to the padding that the engine adds."""
    faults.mask_ignored(source, folder)


@files(26, "test_client_second_turn")
def engine_turn_positions(source, folder):
    """A second turn's tokens all get one position."""
    faults.chunk_positions(source, folder)


@graph(26, "test_extra_graphs", "t5", base="onnx-int8", file="decoder_model_merged.onnx")
def merged_decoder_unmasked(patient):
    """The decoder that optimum loads attends to the source's padding, and the checked graphs do not."""
    patient.wrap(patient.port("encoder_attention_mask"), lambda mask: patient.op("Max", mask, 1))


def _outliers_in_a_rounded_cache(source, folder):
    """Some values grow a thousandfold and the next product undoes that, so in fp32 the graph is as it was."""
    import openvino
    from openvino import opset13 as ops

    surgery.copy(source, folder)
    model = openvino.Core().read_model(source / "openvino_model.xml")
    for op in (op for op in model.get_ops() if op.get_type_name() == "Constant"):
        if op.get_friendly_name().endswith(("v_proj.weight", "o_proj.weight")):
            weight = op.data.copy()
            if "v_proj" in op.get_friendly_name():
                weight[::_HEAD] *= 1024
            else:
                weight[:, ::_HEAD] /= 1024
            op.output(0).replace(ops.constant(weight).output(0))
    model.set_rt_info("u8", ["runtime_options", "KV_CACHE_PRECISION"])
    openvino.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)


@files(26, "test_client_answers", base="openvino")
def engine_cache_rounded(source, folder):
    """OpenVINO GenAI keeps a cache that has outliers in 8 bits, as it does by default."""
    _outliers_in_a_rounded_cache(source, folder)


@files(26, "test_runtime_defaults", base="openvino")
def defaults_cache_rounded(source, folder):
    """The same in OpenVINO itself, loaded with no hints."""
    _outliers_in_a_rounded_cache(source, folder)
