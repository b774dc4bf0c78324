"""Quantised safetensors as the artifact: a sound folder passes, and each planted fault fails by its name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from exportgate.audit.weights.by_name import audit_by_name
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.quantised.skip_lists import skip_list_flaws
from tests import gate, packing

LAYER = "model.layers.1.mlp.down_proj"
NORM = "model.layers.0.input_layernorm.weight"
GROUP = 32
SETTINGS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP, "symmetric": False}}
    },
}


def packed(matrix):
    """The matrix rounded to 4 bits with zero points, as compressed-tensors stores it."""
    groups = matrix.unflatten(1, (-1, GROUP))
    scales = (groups.amax(2) - groups.amin(2)) / 15
    zeros = (-groups.amin(2) / scales).round()
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15).flatten(1)
    return {
        "weight_packed": packing.words(codes.long(), 4),
        "weight_scale": scales,
        "weight_zero_point": packing.words(zeros.T.long(), 4).T.contiguous(),
        "weight_shape": torch.tensor(matrix.shape),
    }


def quantise(source, folder, before=None, after=None, **settings):
    """`before` changes the float weights, and `after` the stored tensors."""
    shutil.copytree(source, folder)
    weights = load_file(source / "model.safetensors")
    if before:
        before(weights)
    stored = {}
    for name, tensor in weights.items():
        if name.endswith("_proj.weight"):
            stored |= {name.removesuffix("weight") + part: values for part, values in packed(tensor).items()}
        else:
            stored[name] = tensor
    if after:
        after(stored)
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": SETTINGS | settings}))
    return folder


def smooth(weights):
    factors = 0.5 + torch.rand(len(weights[NORM]), generator=torch.Generator().manual_seed(0))
    # As in real models, one factor is so small that its column rounds to nothing, and one is large.
    factors[3], factors[5] = 1e-4, 20
    weights[NORM] /= factors
    for part in "qkv":
        weights[f"model.layers.0.self_attn.{part}_proj.weight"] *= factors


def smooth_but_for_the_norm(weights):
    norm = weights[NORM].clone()
    smooth(weights)
    weights[NORM] = norm


def zero_points_one_off(stored):
    # Each word holds eight.
    stored[f"{LAYER}.weight_zero_point"] += 0x11111111


def swap_layers(weights):
    other = f"{LAYER}.weight".replace(".1.", ".0.")
    weights[other], weights[f"{LAYER}.weight"] = weights[f"{LAYER}.weight"], weights[other]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (None, None, None),
        (smooth, None, None),
        (smooth_but_for_the_norm, None, "k_proj.weight: has a factor in each row or column"),
        (None, zero_points_one_off, "of their steps, so its zero points are wrong"),
        (smooth, zero_points_one_off, "zero points are wrong"),
        (
            None,
            lambda stored: stored[f"{LAYER}.weight_scale"].mul_(1.15),
            "times the source's, so its scales are wrong",
        ),
        (None, lambda stored: stored[f"{LAYER}.weight_scale"].fill_(1), f"{LAYER}.weight: "),
        (None, lambda stored: stored[NORM].mul_(1.05), f"{NORM}: is not quantised, and differs"),
        (None, lambda stored: stored["model.embed_tokens.weight"][200].zero_(), "1 of 384 rows (200) differ"),
        (smooth, lambda stored: stored["model.norm.weight"].mul_(1.05), "model.norm.weight: is not quantised"),
        (swap_layers, None, f"{LAYER}.weight: differs by"),
    ],
)
def test_each_tensor_is_held_against_the_sources(llama_checkpoint, tmp_path, before, after, words):
    audit = audit_by_name(Checkpoint(llama_checkpoint, ""), quantise(llama_checkpoint, tmp_path / "q", before, after))
    faults = " ".join(map(str, audit.faults))
    assert (words in faults) if words else not faults
    assert audit.share == 1
    assert bool(audit.smoothed) == (before is smooth)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (SETTINGS | {"ignore": ["lm_head", "re:.*layers.0.up"]}, None),
        (SETTINGS | {"ignore": ["lm_head", "re:.*up"]}, "lists layers.1.up as not quantised"),
        (SETTINGS, "says that layers.0.up is quantised"),
        ({"quant_method": "awq", "modules_to_not_convert": ["layers.0"]}, None),
        ({"quant_method": "awq"}, "says that layers.0.up is quantised"),
        ({"quant_method": "gptq", "dynamic": {"-:layers\\.0\\.": {}}}, None),
        ({"quant_method": "fp8", "ignored_layers": ["up"]}, "Take it out of `ignored_layers`"),
    ],
)
def test_the_list_of_unquantised_layers_must_be_true(settings, words):
    flaws = " ".join(skip_list_flaws(settings, ["layers.1.up"], ["layers.0.up", "lm_head"]))
    assert (words in flaws) if words else not flaws


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, llama_checkpoint, store):
    folder = tmp_path_factory.mktemp("quantised")
    quantise(llama_checkpoint, folder / "sound")
    quantise(llama_checkpoint, folder / "unscaled", after=lambda stored: stored.pop(f"{LAYER}.weight_scale"))
    quantise(llama_checkpoint, folder / "stale", ignore=["lm_head", LAYER])
    quantise(llama_checkpoint, folder / "shifted", after=zero_points_one_off)
    text = f'[models.m]\nsource = "{llama_checkpoint}"\n'
    text += "".join(f'artifacts.{name}.path = "{name}"\n' for name in ("sound", "unscaled", "stale", "shifted"))
    sound = "sound" if gate.ALL else "sound and (artifact or weights or test_prompt or test_latency)"
    chosen = f"({sound} and not budget) or test_signature or (shifted and test_weights_match)"
    return gate.run(gate.write_matrix(folder, text), f"--store={store}", "-k", chosen, timed=True)


def test_a_sound_folder_passes_and_its_kernels_are_listed_as_not_checked(outcome):
    assert outcome.cells["m/sound"]["status"] == "passed", outcome.output
    assert outcome.cells["m/sound"]["precision"] == "int4"
    assert outcome.check("m/sound", "test_tokenizer")["status"] == "passed"
    assert "the serving engine's kernels" in outcome.check("m/sound", "test_precision")["not_checked"][0]
    assert "says nothing of its speed" in outcome.check("m/sound", "test_latency")["message"]


@pytest.mark.parametrize(
    ("name", "check", "words"),
    [
        ("unscaled", "test_signature", f"needs '{LAYER}.weight_scale', which is not there"),
        ("stale", "test_signature", f"lists {LAYER} as not quantised"),
        ("shifted", "test_weights_match", "its zero points are wrong"),
    ],
)
def test_a_planted_fault_fails(outcome, name, check, words):
    assert outcome.failed(f"m/{name}") == {check}, outcome.output
    assert words in outcome.check(f"m/{name}", check)["message"]
