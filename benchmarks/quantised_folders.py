"""Quantises a model with llm-compressor in five ways, for `exportgate run --artifact` to check.

llm-compressor pins its own transformers, so this runs in an environment of its own:

python -m venv build/llmc && build/llmc/bin/pip install llmcompressor
build/llmc/bin/python -m benchmarks.quantised_folders HuggingFaceTB/SmolLM2-135M-Instruct build/quantised
exportgate run --model=HuggingFaceTB/SmolLM2-135M-Instruct --artifact=build/quantised/gptq-w4a16
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

_LENGTH = 128
_SAMPLES = 16


def _integers(bits, symmetric):
    # 64 divides the widths of small models, where the default of 128 does not.
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": 64}
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}


def _scheme(name):
    return QuantizationModifier(targets="Linear", scheme=name, ignore=["lm_head"])


RECIPES = {
    "rtn-w8a16": lambda: [QuantizationModifier(**_integers(8, symmetric=False))],
    "fp8": lambda: [_scheme("FP8_DYNAMIC")],
    "smoothquant-w8a8": lambda: [SmoothQuantModifier(smoothing_strength=0.8), _scheme("W8A8")],
    "gptq-w4a16": lambda: [GPTQModifier(**_integers(4, symmetric=True))],
    "awq-w4a16": lambda: [AWQModifier(n_grid=5), QuantizationModifier(**_integers(4, symmetric=False))],
}


def _calibration(tokenizer):
    """Return rows of this project's own manual, on which no artifact is scored."""
    text = "\n".join(page.read_text() for page in sorted((Path(__file__).parents[1] / "docs").glob("[a-f]*.md")))
    ids = tokenizer(text)["input_ids"]
    rows = [ids[start : start + _LENGTH] for start in range(0, len(ids) - _LENGTH, len(ids) // _SAMPLES)]
    return Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * _LENGTH] * len(rows)})


def main(source, folder, *names):
    if not torch.accelerator.is_available():
        # llm-compressor 0.15's AWQ pins memory, which raises with no GPU.
        torch.Tensor.pin_memory = lambda tensor: tensor
    tokenizer = AutoTokenizer.from_pretrained(source)
    for name in names or RECIPES:
        model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        dataset = _calibration(tokenizer) if name not in ("rtn-w8a16", "fp8") else None
        oneshot(model=model, recipe=RECIPES[name](), dataset=dataset, num_calibration_samples=_SAMPLES)
        model.save_pretrained(Path(folder, name), save_compressed=True)
        tokenizer.save_pretrained(Path(folder, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
