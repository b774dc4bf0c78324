"""Faults planted in causal language models. Each is subtle."""

import numpy as np
import onnx_ir as ir

from exportgate.graphs import editing
from tests.catalogue import surgery
from tests.catalogue.registry import files, graph, rewrite


def angles(p):
    return p.nodes("Cos")[0].inputs[0]


def last_linear(p):
    """The last layer's last matrix, before the head."""
    return [weight for _, weight, _ in editing.linear_layers(p.model)][-2]


def packed_layers(p):
    return p.nodes("MatMulNBits")


# Shapes


@graph(1, "test_edges", "llama", "distilgpt2")
def batch_baked(p):
    """Rows past the traced two get the first row's tokens."""
    rows = p.op("Range", 0, p.op("Squeeze", p.size(p.port("position_ids"), 0)), 1)
    p.wrap(p.port("input_ids"), lambda ids: p.op("Gather", ids, p.op("Where", p.op("Less", rows, 2), rows, 0)))


@graph(1, "test_edges")
def length_one(p):
    """A prompt of one token takes a branch that scales its logits by 1.01."""
    p.wrap(p.port("logits"), lambda logits: p.when(p.op("Equal", p.size(p.port("attention_mask"), 1), 1), logits, 1.01))


@graph(1, "test_long_prompt")
def length_capped(p):
    """A table of 600 positions is baked in, so longer input raises an error."""
    p.wrap(p.port("position_ids"), lambda positions: p.op("Gather", list(range(600)), positions))


@graph(1, "test_drawn_shapes")
def four_rows(p):
    """A batch of exactly four rows, which no fixed probe has, takes a branch that scales its logits by 1.01."""
    p.wrap(p.port("logits"), lambda logits: p.when(p.op("Equal", p.size(p.port("input_ids"), 0), 4), logits, 1.01))


# Padding


def _ignore_mask(p):
    p.wrap(p.port("attention_mask"), lambda mask: p.op("Max", mask, 1))


@graph(2, "test_padded_batch", "llama", "distilgpt2")
def mask_ignored(p):
    """The attention mask is read as all ones."""
    _ignore_mask(p)


@graph(2, "test_padded_batch", "gpt2", "distilgpt2")
def positions_shared(p):
    """Every row gets the largest position in its column."""
    p.wrap(p.port("position_ids"), lambda ids: p.op("Add", p.op("Mul", ids, 0), p.op("ReduceMax", ids, [0])))


@graph(2, "test_rows_match_themselves_alone", "llama", base="onnx-int4")
def mask_ignored_int4(p):
    """The mask is ignored in a 4-bit export, whose rounding hides much."""
    _ignore_mask(p)


@graph(3, "test_padded_decoding", "llama", "distilgpt2")
def masked_row_nan(p):
    """Masked scores are minus infinity, so a row that is all padding becomes NaN."""
    scores = p.nodes("Softmax")[0].inputs[0]
    p.wrap(scores, lambda value: p.op("Where", p.op("Less", value, -1e30), float("-inf"), value))


# The cache


@graph(4, "test_one_token_per_step", "llama", "distilgpt2")
def cache_drifts(p):
    """One layer's cached values shrink by 1% each time that they are fed back."""
    p.wrap(p.port("past_key_values.1.value"), lambda past: p.op("Mul", past, 0.99))


@graph(4, "test_from_empty_cache")
def cache_of_one(p):
    """A cache of one token has its values halved."""
    one = p.op("Equal", p.size(p.port("past_key_values.0.key"), 2), 1)
    p.wrap(p.port("past_key_values.1.value"), lambda past: p.when(one, past, 0.5))


@graph(4, "test_several_tokens_per_step")
def chunk_positions(p):
    """On top of a cache, all the tokens of a step get the first one's position."""
    cached = p.op("Greater", p.size(p.port("past_key_values.0.key"), 2), 0)
    p.wrap(p.port("position_ids"), lambda ids: p.op("Where", cached, p.op("Slice", ids, [0], [1], [1]), ids))


@files(4, "test_reordered_rows", "llama", base="openvino")
def beams_ignored(source, folder):
    """A stateful IR takes `beam_idx` and does not follow it."""
    import openvino
    from openvino import opset13 as ops

    model = openvino.Core().read_model(source / "openvino_model.xml")
    beams = model.input("beam_idx")
    consumers = list(beams.get_target_inputs())
    in_order = ops.range(np.int32(0), ops.squeeze(ops.shape_of(beams, "i32"), np.array([0])), np.int32(1), "i32")
    for consumer in consumers:
        consumer.replace_source_output(in_order.output(0))
    surgery.copy_companions(source, folder)
    openvino.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)


@graph(4, "test_cached_matches_uncached", "llama", "distilgpt2", base="onnx-int8")
def cache_drifts_int8(p):
    """In an 8-bit export, one layer's cached values shrink by 10% at each step."""
    p.wrap(p.port("past_key_values.1.value"), lambda past: p.op("Mul", past, 0.9))


# Windows and positions


def _resize_window(p, size):
    (window,) = {
        value
        for node in p.nodes("Sub")
        for value in node.inputs
        if value.const_value is not None and value.const_value.size == 1 and value.const_value.numpy() == 24
    }
    window.const_value = ir.tensor(np.array(size), name=window.name)


@graph(5, "test_across_windows", "gemma2")
def window_lost(p):
    """Sliding layers see everything."""
    _resize_window(p, 10**6)


@graph(5, "test_across_windows", "gemma2")
def window_off_by_one(p):
    """The window is one token too wide."""
    _resize_window(p, 25)


@graph(6, "test_long_prompt", "llama", "smollm2")
def rope_stretched(p):
    """RoPE's angles are 0.01% too large."""
    p.wrap(angles(p), lambda value: p.op("Mul", value, 1.0001))


@graph(6, "test_long_prompt", "phi3")
def rope_switch_lost(p):
    """The long-context frequencies are never chosen."""
    (switch,) = [
        node for node in p.nodes("Greater") if any(use.node.op_type == "Where" for use in node.outputs[0].uses())
    ]
    p.wrap(switch.outputs[0], lambda chosen: p.op("And", chosen, p.constant(False)))


@graph(6, "test_long_prompt", "gpt2", "distilgpt2")
def positions_stop(p):
    """Positions stop growing at 1,000."""
    p.wrap(p.port("position_ids"), lambda positions: p.op("Min", positions, 1000))


# Arithmetic


def _without(p, tanh):
    p.wrap(tanh.outputs[0], lambda _: p.op("Identity", tanh.inputs[0]))


@graph(7, "test_prompt", "gemma2")
def final_cap_lost(p):
    """The soft-cap on the logits is gone."""
    _without(p, p.nodes("Tanh")[-1])


@graph(7, "test_prompt", "gemma2")
def attention_cap_lost(p):
    """The soft-cap on one layer's attention scores is gone."""
    _without(p, p.nodes("Tanh")[0])


@graph(7, "test_prompt", "llama", "smollm2")
def norm_twice(p):
    """The final norm's weight is applied twice."""
    p.edit_weight(p.graph.initializers["model.model.norm.weight"], np.square)


@graph(7, "test_prompt", "llama", "distilgpt2")
def logits_shifted(p):
    """Every logit is 0.1 too high, which KL cannot see."""
    p.wrap(p.port("logits"), lambda logits: p.op("Add", logits, 0.1))


@graph(7, "test_greedy_generation", "llama")
def head_favours_token(p):
    """One token's logit is 3 too high."""
    p.wrap(p.port("logits"), lambda logits: p.op("Add", logits, p.constant(np.eye(384)[100] * 3, np.float32)))


@graph(7, "test_not_broken", "llama", "distilgpt2", base="onnx-fp16")
def attention_scale_fp16(p):
    """In an fp16 export, one layer's attention scores are 5% too large."""
    surgery.sharpen_attention(p)


@graph(8, "test_prompt", "smollm2", base="onnx-fp16")
def norm_overflows(p):
    """The norms square their input in fp16, where a real checkpoint's outliers overflow."""
    for node in p.nodes("Pow"):
        p.wrap(node.outputs[0], lambda squares: p.op("Cast", p.op("Cast", squares, to=10), to=1))


@graph(8, "test_prompt", "llama", base="onnx-fp16")
def scaled_sum_overflows(p):
    """A hidden state is scaled up by 30,000, kept in fp16, and scaled down again."""
    hidden = p.nodes("Pow")[-1].inputs[0]
    p.wrap(hidden, lambda value: p.op("Div", p.op("Cast", p.op("Cast", p.op("Mul", value, 3e4), to=10), to=1), 3e4))


@graph(8, "test_not_broken", "llama", base="onnx-fp16")
def product_overflows(p):
    """One fp16 product is 60,000 times larger and is then scaled down, which a CPU would compute in fp32."""
    (product,) = (use.node.outputs[0] for use in last_linear(p).uses())
    p.edit_weight(last_linear(p), lambda weight: weight * np.float16(60000))
    (widened,) = (use.node.outputs[0] for use in product.uses())
    p.wrap(widened, lambda value: p.op("Div", value, 60000.0))


# Quantisation


@graph(9, "test_not_broken", "llama", "distilgpt2", base="onnx-int8")
def int8_keeps_five_bits(p):
    """An 8-bit export has only 5 bits in each weight."""
    for node in packed_layers(p)[:-1]:
        p.edit_weight(node.inputs[1], lambda steps: steps & 0xF8 | 4)


@graph(9, "test_not_broken", "llama", "distilgpt2", base="onnx-int4")
def int4_nibbles_swapped(p):
    """In the first layer of a 4-bit export, each byte's two weights are swapped."""
    # Four of the source's matrices. Where queries, keys and values have been joined, they are in two products.
    joined = packed_layers(p)[0].outputs[0].consumers()[0].op_type == "Split"
    for node in packed_layers(p)[: 2 if joined else 4]:
        p.edit_weight(node.inputs[1], lambda steps: steps << 4 | steps >> 4)


@graph(10, "test_not_broken", "llama", "distilgpt2", base="onnx-int8-dynamic")
def products_saturate(p):
    """Sums of byte products clip at 16 bits. This imitates a CPU without VNNI, on any CPU."""
    low, high = p.constant(-32768, np.int32), p.constant(32767, np.int32)
    for node in p.nodes("MatMulInteger"):
        p.wrap(node.outputs[0], lambda sums: p.op("Clip", sums, low, high))


@graph(11, "test_rows_match_themselves_alone", "llama", base="onnx-int8-dynamic")
def batch_mates_leak(p):
    """Under dynamic int8, a third of each row's embedding comes from its batch mates."""
    hidden = p.nodes("Pow")[0].inputs[0]
    p.wrap(hidden, lambda x: p.op("Add", p.op("Mul", x, 2 / 3), p.op("Div", p.op("ReduceMean", x, [0]), 3.0)))


@graph(12, "test_one_token_per_step", "llama", "smollm2")
def cache_in_bf16(p):
    """An fp32 export rounds its cache to bf16."""
    for past in [value for value in p.graph.inputs if value.name.startswith("past_key_values.")]:
        p.wrap(past, lambda value: p.op("Cast", p.op("Cast", value, to=16), to=1))


@graph(12, "test_prompt", "llama", "smollm2")
def weights_through_fp16(p):
    """An fp32 export's products get inputs that are rounded to fp16, as TF32 rounds them."""
    for value in {node.inputs[0] for node, _, _ in editing.linear_layers(p.model)}:
        p.wrap(value, lambda exact: p.op("Cast", p.op("Cast", exact, to=10), to=1))


@graph(13, "test_prompt", "gpt2", "distilgpt2")
def fused_norm_epsilon(p):
    """The fused norms get an epsilon of 0.001 in place of 0.00001."""
    for node in p.nodes("LayerNormalization"):
        node.attributes["epsilon"] = ir.AttrFloat32("epsilon", 1e-3)


@graph(14, "test_one_token_per_step", "llama", "distilgpt2")
def cache_outputs_swapped(p):
    """One layer's key and value outputs have each other's names."""
    key, value = p.port("present.1.key"), p.port("present.1.value")
    key.name, value.name = value.name, key.name


@graph(14, "test_signature", "llama")
def ids_retyped(p):
    """input_ids is uint8."""
    ids = p.port("input_ids")
    p.wrap(ids, lambda narrow: p.op("Cast", narrow, to=7))
    ids.type = ir.TensorType(ir.DataType.UINT8)


@graph(14, "test_other_outputs", "llama", base="onnx-logprobs")
def logprobs_shifted(p):
    """Beside right logits, the log-probabilities are 0.05 too low."""
    p.wrap(p.port("token_logprobs"), lambda values: p.op("Sub", values, 0.05))


@graph(15, "test_prompt", "llama", "distilgpt2")
def stale_weights(p):
    """One matrix is from before a fine-tuning step that moved it by 2%."""
    noise = np.random.default_rng(0).standard_normal
    p.edit_weight(last_linear(p), lambda weight: weight + 0.02 * weight.std() * noise(weight.shape, np.float32))


@graph(16, "test_repeated_call", "llama")
def calls_differ(p):
    """Noise of 0.0002 is added to the logits, so that no call repeats."""
    p.wrap(p.port("logits"), lambda logits: p.op("Add", logits, p.op("RandomUniformLike", logits, high=2e-4)))


# Files


@files(17, "test_self_contained", "llama")
def weights_left_behind(source, folder):
    """The weight file was not copied."""
    surgery.copy(source, folder).unlink()


@files(17, "test_valid", "llama")
def weights_cut_short(source, folder):
    """The weight file has lost its end."""
    weights = surgery.copy(source, folder)
    weights.write_bytes(weights.read_bytes()[:-9])


@files(17, "test_weights_stored_once", "llama", "distilgpt2")
def weights_appended(source, folder):
    """A second export was appended to the weight file."""
    weights = surgery.copy(source, folder)
    weights.write_bytes(weights.read_bytes() * 2)


@graph(17, "test_weights_stored_once", "gemma2", "distilgpt2")
def tied_twice(p):
    """The head has its own copy of the embedding."""
    editing.untie(p.model)


@files(18, "test_tokenizer", "llama", "smollm2")
def chat_template_lost(source, folder):
    """The chat template is gone."""
    rewrite(source, folder, "tokenizer_config.json", lambda values: values.pop("chat_template", None))
    (folder / "chat_template.jinja").unlink(missing_ok=True)


@files(18, "test_tokenizer", "llama", "distilgpt2")
def merges_cut(source, folder):
    """The tokenizer has lost its last tenth of merges."""

    def cut(values):
        del values["model"]["merges"][-len(values["model"]["merges"]) // 10 :]

    rewrite(source, folder, "tokenizer.json", cut)


@files(18, "test_stops_at_same_place", "llama")
def end_token_lost(source, folder):
    """The last of the end tokens is gone."""
    rewrite(source, folder, "generation_config.json", lambda values: values["eos_token_id"].pop())


@files(18, "test_stops_at_same_place", "llama")
def end_token_added(source, folder):
    """An ordinary token ends replies too."""
    rewrite(source, folder, "generation_config.json", lambda values: values["eos_token_id"].append(200))


@files(18, "test_generation_settings", "llama", "distilgpt2")
def sampling_changed(source, folder):
    """A repetition penalty has crept in."""
    rewrite(source, folder, "generation_config.json", lambda values: values.update(repetition_penalty=1.1))


# Rare inputs


@graph(20, "test_special_tokens", "llama", "smollm2")
def special_token_wrong(p):
    """One special token is read as an ordinary one."""
    # Not as its neighbour: SmolLM2's unused special tokens have all but the same embedding.
    p.wrap(p.port("input_ids"), lambda ids: p.op("Where", p.op("Equal", ids, 11), 100, ids))


@graph(20, "test_whole_vocabulary", "llama", "smollm2")
def last_ids_clamped(p):
    """The last three ids are read as the one before them."""
    p.wrap(p.port("input_ids"), lambda ids: p.op("Min", ids, p.port("logits").shape[-1] - 4))


@graph(20, "test_own_inputs", "llama+inputs")
def repeats_wrong(p):
    """After eight equal tokens, as only the user's input has, the logits are 1% too large."""
    tail, long = (
        p.op("Slice", p.port("input_ids"), [-8], [2**62], [1]),
        p.op("Greater", p.size(p.port("input_ids"), 1), 8),
    )
    equal = p.op("Equal", p.op("ReduceMin", tail), p.op("ReduceMax", tail))
    p.wrap(p.port("logits"), lambda logits: p.when(p.op("And", equal, long), logits, 1.01))


@graph(30, "test_degenerate_input", "llama")
def repeats_give_nan(p):
    """The logits are divided by the spread of the last 32 tokens and multiplied by it again, which is NaN for 0."""
    tail = p.op("Cast", p.op("Slice", p.port("input_ids"), [-32], [2**62], [1]), to=1)
    spread = p.op("Sub", p.op("ReduceMax", tail), p.op("ReduceMin", tail))
    is_short = p.op("Cast", p.op("Less", p.size(p.port("input_ids"), 1), 32), to=1)
    ratio = p.op("Div", p.op("Add", spread, is_short), p.op("Add", spread, is_short))
    p.wrap(p.port("logits"), lambda logits: p.op("Mul", logits, ratio))
