"""Checkpoints that are stored quantised. benchmarks/quantised_layouts.py holds each layout against its own library."""

import json
from functools import cache, partial

import pytest
import torch

from exportgate.core.errors import GateError
from exportgate.miniatures.miniature import write_miniature
from exportgate.sources.checkpoint import Checkpoint, digest_files
from exportgate.sources.pretrained import load_model
from exportgate.sources.quantised.copying import write_dequantised
from exportgate.sources.quantised.declared import declared
from tests import gate, packing

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
FP8 = {"quant_method": "fp8", "weight_block_size": [24, 40]}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def compressed(form, **weights):
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": {"weights": weights}}}


INT4 = compressed("pack-quantized", num_bits=4, group_size=32)


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    @cache
    def make(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        write_miniature(model_type, None, folder)
        return folder

    return make


def loaded(folder):
    """Return the folder's model, by way of a dequantised copy if it declares that it is quantised."""
    settings = declared(folder)
    if settings:
        copy = folder.with_name("copy")
        copy.mkdir()
        write_dequantised(folder, list(digest_files(folder, False, False)), settings, copy)
        folder = copy
    return load_model(Checkpoint(folder, ""), "AutoModelForCausalLM")


LAYOUTS = {
    "fp8 in blocks": ("llama", FP8, packing.fp8),
    "fp8 per tensor": ("llama", {"quant_method": "fp8", "activation_scheme": "static"}, packing.fp8_per_tensor),
    "compressed fp8": ("llama", compressed("float-quantized", num_bits=8), packing.fp8_per_tensor),
    "compressed int4": ("llama", INT4, packing.compressed_int4),
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, packing.mxfp4_experts),
    "gptq": ("llama", GPTQ, packing.gptq),
    "gptq at 3 bits": ("llama", GPTQ | {"bits": 3}, partial(packing.gptq, bits=3)),
    "gptq v2": ("llama", GPTQ | {"checkpoint_format": "gptq_v2"}, partial(packing.gptq, less=0)),
    "gptq of Conv1D": ("gpt2", GPTQ, packing.gptq),
    "awq": ("llama", AWQ, packing.awq),
    "nf4 twice": ("llama", NF4, packing.bnb_double),
    "int8": ("llama", {"load_in_8bit": True}, packing.bnb_int8),
}


@pytest.mark.exports
@pytest.mark.parametrize(("model_type", "settings", "pack"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_model_gets_the_weights_that_were_packed(miniature, tmp_path, model_type, settings, pack):
    meant = packing.rewrite(miniature(model_type), tmp_path / "packed", settings, pack, model_type == "gpt2")
    model = loaded(tmp_path / "packed")
    weights = model.state_dict()
    torch.testing.assert_close({name: weights[name] for name in meant}, meant, rtol=1e-6, atol=0)
    assert not hasattr(model.config, "quantization_config")


def changed(pack, **parts):
    """Return a packer like `pack`, which stores these other tensors and leaves out those that are None."""

    def pack_changed(shape):
        stored, _ = pack(shape)
        return {name: part.clone() for name, part in (stored | parts).items() if part is not None}, None

    return pack_changed


REFUSED = {
    "quant_method is hqq": ({"quant_method": "hqq"}, packing.gptq),
    "bits is 5": (GPTQ | {"bits": 5}, packing.gptq),
    "not packed at the 8 bits": (GPTQ | {"bits": 8}, packing.gptq),
    "format is marlin": (GPTQ | {"checkpoint_format": "marlin"}, packing.gptq),
    "sets rotation": (GPTQ | {"rotation": "hadamard"}, packing.gptq),
    "needs .*g_idx": (GPTQ, changed(packing.gptq, g_idx=None)),
    "version is gemv": (AWQ | {"version": "GEMV"}, packing.awq),
    "in groups of 128": (AWQ | {"group_size": 128}, packing.awq),
    "in blocks of": (FP8 | {"weight_block_size": [128, 128]}, packing.fp8),
    "not finite": (FP8, changed(packing.fp8, weight_scale_inv=torch.tensor(torch.nan))),
    "format is nvfp4": (INT4 | {"format": "nvfp4-pack-quantized"}, packing.compressed_int4),
    "weight_global_scale is no part": (INT4, changed(packing.compressed_int4, weight_global_scale=torch.ones(1))),
    "weight_format is 2": ({"load_in_8bit": True}, changed(packing.bnb_int8, weight_format=torch.tensor(2))),
    "none of its tensors is packed": (NF4, packing.gptq),
    "not as expected": (INT4 | {"config_groups": 3}, packing.compressed_int4),
    "no quantization_config to say": (None, packing.fp8_per_tensor),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_understood_is_refused(miniature, tmp_path, cause):
    packing.rewrite(miniature("llama"), tmp_path / "packed", *REFUSED[cause])
    with pytest.raises(GateError, match=f"cannot be dequantised: .*{cause}.*Give the checkpoint that it was made from"):
        loaded(tmp_path / "packed")


def test_the_gate_exports_the_dequantised_checkpoint_and_says_so(miniature, tmp_path, store):
    packing.rewrite(miniature("llama"), tmp_path / "packed", GPTQ, packing.gptq)
    gate.write_matrix(tmp_path, '[models.packed]\nsource = "packed"\ntargets = ["onnx"]\n')
    chosen = () if gate.ALL else ("-k", "test_prompt or test_weights_match or test_tokenizer or test_generation")
    outcome = gate.run(tmp_path, f"--store={store}", *chosen)
    assert outcome.code == 0, outcome.output
    assert "the reference is the gptq checkpoint dequantised, with no activation quantisation" in outcome.output
    assert outcome.check("packed/onnx", "test_weights_match")["metrics"]["matched_share"] == 1
    export = tmp_path / outcome.cells["packed/onnx"]["artifact"]["path"]
    assert "quantization_config" not in json.loads((export / "config.json").read_bytes())
