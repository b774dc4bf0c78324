"""Puts a graph that is over protobuf's limit of 2 GB through the gate. Extra arguments go to pytest."""

import sys
from pathlib import Path

import torch
import transformers

from exportgate.miniatures.tokenizer import make_tokenizer
from tests import gate


def main() -> int:
    folder = Path("build/over-2gb").resolve()
    # Random weights, mostly in the embedding and the head, which are quick to trace.
    config = transformers.LlamaConfig(
        vocab_size=262144, hidden_size=1024, intermediate_size=2048, num_hidden_layers=2, num_attention_heads=8
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "wide")
    make_tokenizer().save_pretrained(folder / "wide")
    outcome = gate.run(folder, "--model=wide", *sys.argv[1:])
    print(outcome.output)
    return outcome.code


if __name__ == "__main__":
    raise SystemExit(main())
