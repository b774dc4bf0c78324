"""Faults planted in GGUF files. Each is planted twice: in the F32 file, and inside the Q4_0 one."""

from tests.catalogue import gguf_surgery
from tests.catalogue.registry import FAULTS, Fault

# What a fault's name and summary end with, by the target that it is a copy of.
_BASES = {"gguf": ("f32", "F32"), "gguf-q4_0": ("q4_0", "Q4_0")}


def in_gguf(kind, check, *models):
    def register(edit):
        def plant(source, folder):
            with gguf_surgery.operate(source, folder) as patient:
                edit(patient)

        for base, (suffix, type_name) in _BASES.items():
            name = f"{edit.__name__.replace('_', '-')}-{suffix}"
            summary = f"GGUF, {type_name}: {edit.__doc__}"
            FAULTS.append(Fault(name, kind, check, plant, models or ("llama",), base, summary))
        return edit

    return register


@in_gguf(28, "test_prompt", "llama", "smollm2")
def epsilon_wrong(patient):
    """the norms' epsilon is ten times too large."""
    patient.metadata["llama.attention.layer_norm_rms_epsilon"] *= 10


@in_gguf(28, "test_long_prompt", "llama", "smollm2")
def rope_base_wrong(patient):
    """RoPE's base is 1% too large."""
    patient.metadata["llama.rope.freq_base"] *= 1.01


@in_gguf(28, "test_signature")
def context_short(patient):
    """the context length is 512."""
    patient.metadata["llama.context_length"] = 512


# Every pre-tokenizer gives the same ids with a miniature's few merges.
@in_gguf(28, "test_tokenizer", "smollm2")
def pre_tokenizer_wrong(patient):
    """the pre-tokenizer is another model's."""
    patient.metadata["tokenizer.ggml.pre"] = "llama-bpe"


@in_gguf(28, "test_tokenizer")
def bos_not_added(patient):
    """no BOS is added to a text."""
    patient.metadata["tokenizer.ggml.add_bos_token"] = False


@in_gguf(28, "test_tokenizer")
def template_changed(patient):
    """the chat template opens the reply with another word."""
    template = patient.metadata["tokenizer.chat_template"]
    patient.metadata["tokenizer.chat_template"] = template.replace("<turn>assistant", "<turn>model")


@in_gguf(28, "test_generation_settings")
def end_of_turn_lost(patient):
    """the token that ends a turn is no end token."""
    del patient.metadata["tokenizer.ggml.eom_token_id"]


@in_gguf(31, "test_weights_match", "llama", "smollm2")
def last_layer_dropped(patient):
    """the last layer is gone, and the count of layers agrees with that."""
    patient.metadata["llama.block_count"] -= 1
    prefix = f"blk.{patient.metadata['llama.block_count']}."
    patient.tensors = {name: tensor for name, tensor in patient.tensors.items() if not name.startswith(prefix)}


@in_gguf(31, "test_weights_match")
def head_dropped(patient):
    """the head is gone, so the engine takes the embedding for it."""
    del patient.tensors["output.weight"]


@in_gguf(31, "test_weights_match", "llama", "smollm2")
def queries_not_permuted(patient):
    """the rows of Q and K are in transformers' order, which the engine's RoPE does not take."""
    half_of_head = patient.metadata["llama.rope.dimension_count"] // 2
    for name, rows in patient.tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            by_pair = rows.reshape(-1, half_of_head, 2, rows.shape[-1])
            patient.tensors[name] = by_pair.swapaxes(1, 2).reshape(rows.shape)


@in_gguf(31, "test_weights_match", "gemma")
def norm_offset_twice(patient):
    """1 is added to the weight of one of Gemma's norms twice."""
    patient.tensors["blk.1.ffn_norm.weight"] += 1
