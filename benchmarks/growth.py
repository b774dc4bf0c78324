"""How time and memory grow with the model, on random checkpoints of real sizes, with the matrix, and with inputs."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import EXPORTGATE, measure
from exportgate.core import hardware
from exportgate.workers.worker import WorkerLauncher
from tests import gate

_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_GEMMA4_E2B = {
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "sliding_window": 512,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 131072,
}
# The dimensions of SmolLM2-135M and Qwen2.5-0.5B, and a decoder of two billion parameters with Gemma 3's vocabulary.
MODELS = {
    "135m": ("llama", (49152, 576, 1536, 30, 9), {"num_key_value_heads": 3}),
    "0.5b": ("qwen2", (151936, 896, 4864, 24, 14), {"num_key_value_heads": 2}),
    "2b": ("gemma", (262144, 2048, 8192, 24, 8), {"num_key_value_heads": 2, "head_dim": 256}),
    # As Gemma 4 E2B's text model, Llama 2 7B and Llama 3.1 8B, with the head tied. They need 50 to 80 GB of disk.
    "e2b": ("gemma4_text", (262144, 1536, 6144, 35, 8), _GEMMA4_E2B),
    "7b": ("llama", (32000, 4096, 11008, 32, 32), {}),
    "8b": ("llama", (128256, 4096, 14336, 32, 32), {"num_key_value_heads": 8}),
}
_RUN_BY_DEFAULT = ("135m", "0.5b", "2b")
_TARGETS = ("onnx", "onnx-int8", "openvino")
# Those with the largest inputs, and one of each kind of work.
_HEAVIEST = "artifact or test_long_prompt or test_not_broken or test_from_empty_cache"


def write_checkpoint(name: str, folder: Path) -> None:
    import torch
    import transformers

    from exportgate.miniatures.tokenizer import make_tokenizer

    model_type, sizes, others = MODELS[name]
    usual = {"tie_word_embeddings": True, "max_position_embeddings": 8192}
    config = transformers.AutoConfig.for_model(model_type, **dict(zip(_FIELDS, sizes, strict=True)), **(usual | others))
    torch.manual_seed(0)
    # The weights are drawn on a GPU if there is one, since that takes seconds and not minutes.
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Gemma 4 leaves the scaling of attention to its query norms. Left at 1, they make a model in which the least
    # rounding changes every answer.
    for parameter_name, weight in model.named_parameters():
        if parameter_name.endswith("q_norm.weight"):
            weight.data.fill_(len(weight) ** -0.5)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def model_rows(work: Path, names: list[str], targets: list[str], arguments: list[str]) -> Iterator[str]:
    yield "| Model | fp32 weights | Target | Verdict | Time | Peak memory | Not mapped files | 1.5 x weights + 2 GB |"
    yield "|---" * 8 + "|"
    for name in names:
        folder = work / name
        if not (folder / "source").exists():
            WorkerLauncher(folder / "writing.log", 3600, print, fresh=True).run(
                "writing", write_checkpoint, name, folder / "source"
            )
        weights = 2 * sum(file.stat().st_size for file in (folder / "source").glob("*.safetensors")) / 1e9
        # Random weights have no quality to lose, and near-ties everywhere. The twin still judges the rounding.
        plain = '[targets.plain-int4]\nbase = "onnx-int4"\ncalibrate = false\n'
        model = '[models.m]\nsource = "source"\ntimeout = 20000\n'
        budgets = "".join(f"budgets.{target}.min_top1 = 0\n" for target in targets if "int" in target)
        gate.write_matrix(folder, plain + model + budgets)
        for target in targets:
            shutil.rmtree(folder / "artifacts", ignore_errors=True)
            command = [*EXPORTGATE, f"--target={target}", *arguments]
            cost = measure(command, folder, codes=(0, 1, 5), every=3 if weights > 20 else 0.5)
            verdict = json.loads((folder / "reports" / "report.json").read_bytes())["cells"][0]["verdict"]
            sizes = " | ".join(f"{size:.1f} GB" for size in (cost.gigabytes, cost.anonymous, 1.5 * weights + 2))
            yield f"| {name} | {weights:.1f} GB | `{target}` | {verdict} | {cost.seconds:.0f} s | {sizes} |"
        shutil.rmtree(folder / "artifacts")


def matrix_rows(work: Path) -> Iterator[str]:
    def write(models: int) -> None:
        entries = (f'[models.m{number}]\nminiature = "llama"\n' for number in range(models))
        gate.write_matrix(work, 'targets = ["onnx", "onnx-fused"]\n' + "".join(entries))

    yield "| Matrix | Work | Time | Peak memory |\n|---|---|---|---|"
    for models in (50, 500):
        write(models)
        cost = measure([*EXPORTGATE, "--collect-only", "-qq"], work)
        yield f"| {2 * models:,} cells | collecting | {cost.seconds:.1f} s | {cost.gigabytes:.2f} GB |"
    empty = (f'@pytest.mark.parametrize("x", range(1000))\ndef test_{number}(x): ...\n' for number in range(30))
    (work / "plain").mkdir(exist_ok=True)
    (work / "plain" / "test_empty.py").write_text("import pytest\n" + "".join(empty))
    cost = measure([sys.executable, "-m", "pytest", "--rootdir=.", "-c", os.devnull, "--co", "-qq"], work / "plain")
    yield f"| none | pytest alone, collecting as many empty tests | {cost.seconds:.1f} s | {cost.gigabytes:.2f} GB |"
    for index, models in enumerate((1, 1, 10)):
        write(models)
        cost = measure([*EXPORTGATE, "-m", "not latency"], work)
        if index:
            yield f"| {2 * models} cells | checking, from the store | {cost.seconds:.0f} s | {cost.gigabytes:.2f} GB |"


def inputs_rows(work: Path) -> Iterator[str]:
    yield "| Inputs | Time | Peak memory |\n|---|---|---|"
    gate.write_matrix(work, '[models.m]\nminiature = "llama"\ninputs = "prompts.txt"\n')
    for index, count in enumerate((1, 1, 1000, 10_000)):
        lines = (f"Run {index} has a prompt with the number {number}.\n" for number in range(count))
        (work / "prompts.txt").write_text("".join(lines))
        cost = measure([*EXPORTGATE, "-k", "test_own_inputs"], work)
        if index:
            yield f"| {count:,} | {cost.seconds:.0f} s | {cost.gigabytes:.2f} GB |"


def main() -> None:
    others = {"matrix": matrix_rows, "inputs": inputs_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=[*_RUN_BY_DEFAULT, *others], help=f"of {', '.join([*MODELS, *others])}"
    )
    parser.add_argument("-k", dest="selection", default=_HEAVIEST, help="the checks, as pytest takes them")
    parser.add_argument("--targets", nargs="+", default=_TARGETS)
    parser.add_argument("--gpu", action="store_true", help="run the reference on the GPU")
    parser.add_argument("--work", type=Path, default=Path("build/growth"))
    options = parser.parse_args()
    work, names = options.work.resolve(), [part for part in options.parts if part not in others]
    arguments = ["-k", options.selection]
    if options.gpu:
        arguments.append("--gpu")
    tables = [rows(work / part) for part, rows in others.items() if part in options.parts]
    if names:
        tables.insert(0, model_rows(work, names, options.targets, arguments))
    print(hardware.describe_cpu())
    for table in tables:
        print()
        for row in table:
            print(row, flush=True)


if __name__ == "__main__":
    # Workers find write_checkpoint by the name of its module.
    from benchmarks import growth

    growth.main()
