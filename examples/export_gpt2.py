"""Exports distilgpt2 to gpt2.onnx as a one-off script would, and tries one prompt. The export has a fault."""

import os

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import torch
import transformers

SOURCE = "distilbert/distilgpt2"


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)
module = Logits(transformers.AutoModelForCausalLM.from_pretrained(SOURCE, attn_implementation="eager")).eval()
inputs = dict(tokenizer(["The ferry leaves at"] * 2, return_tensors="pt", return_token_type_ids=False))
free_axes = {name: {0: "batch", 1: "length"} for name in inputs}
torch.onnx.export(
    module, kwargs=inputs, f="gpt2.onnx", output_names=["logits"], dynamic_shapes=free_axes, verbose=False
)

(logits,) = onnxruntime.InferenceSession("gpt2.onnx").run(None, {name: ids.numpy() for name, ids in inputs.items()})
print("One prompt agrees:", torch.allclose(torch.from_numpy(logits), module(**inputs), atol=1e-3))
