"""Decode time of a hybrid at 128 and 2,048 tokens of context.

The model is one period of Qwen3.5 (three gated-delta layers and one of attention) at a width of 1,024, with random
weights and the miniatures' vocabulary. The targets take turns, step by step.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.serving import in_turns, open_cells
from exportgate.core import hardware
from exportgate.timing.workload import Workload

_TARGETS = ["onnx", "onnx-fused", "onnx-int8", "onnx-int4", "openvino"]
_CONTEXTS = (128, 2048)


def write_model(folder: Path) -> None:
    import torch
    import transformers

    from exportgate.miniatures.tokenizer import VOCABULARY, make_tokenizer

    attention = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4, "linear_num_value_heads": 16}
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(vocab_size=VOCABULARY, **sizes, **attention)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer(pairs=False).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/hybrid"))
    work = parser.parse_args().work.resolve()
    if not (work / "model").exists():
        write_model(work / "model")
    cells = open_cells(work, f'[models.hybrid]\nsource = "./model"\ntargets = {_TARGETS}\n')
    workloads = [Workload(prompt_tokens=size, new_tokens=41) for size in _CONTEXTS]
    times = in_turns({name: side for name, (_, side) in cells.items()}, workloads, loads=1)
    columns = [f"{kind} {size}" for kind in ("decode", "prompt") for size in _CONTEXTS]
    print(hardware.describe_cpu(), f"| Target | {' | '.join(columns)} |", "|---" * 5 + "|", sep="\n")
    for name, found in times.items():
        print(f"| `{name}` |", *(f"{1000 * statistics.median(found[column]):,.1f} ms |" for column in columns))


if __name__ == "__main__":
    main()
