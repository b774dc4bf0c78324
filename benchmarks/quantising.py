"""Each recipe's size, KL and decoding time, beside NNCF's and the genai builder's 4 bits, all on the same text.

python -m benchmarks.quantising smollm2 distilgpt2

Each peer is followed by ours at its size. The builder needs `exportgate setup onnxruntime-genai`.
"""

import argparse
import json
import shutil
import statistics
import time
from pathlib import Path

from benchmarks.measuring import SMOLLM2, fetched, measure
from benchmarks.serving import in_turns, judged, open_cells
from exportgate.core import hardware
from exportgate.judge.larger_samples import growing_samples
from exportgate.metrics.measure import MEAN_KL
from exportgate.models.clients import CLIENTS
from exportgate.models.clients.interpreters import interpreter
from exportgate.run.steps import Export
from exportgate.samples.calibration_texts import CODE, DIALOGUES, EVERYDAY, TECHNICAL
from exportgate.timing.workload import Workload

_MODELS = {"smollm2": SMOLLM2, "distilgpt2": "distilbert/distilgpt2"}
_OURS = ["onnx-int8", "onnx-int4", "onnx-int4-plain", "onnx-auto", "openvino-int4", "openvino-int4-plain"]
_OURS += ["openvino-auto"]
# The builder does not know GPT-2.
_BUILDER = {"smollm2": ("default", "rtn", "k_quant", "rtn_last", "k_quant_last", "k_quant_mixed")}
_NNCF_TEXTS = 32


def _matrix(name: str, targets: list[str], more: str = "") -> str:
    plain = (f'[targets.{each}-plain]\nbase = "{each}"\ncalibrate = false\n' for each in ("onnx-int4", "openvino-int4"))
    model = f'[models.{name}]\nsource = "{_MODELS[name]}"\ntargets = {json.dumps(targets)}\n'
    budgets = "".join(f"budgets.{each}.max_kl = 0.05\n" for each in ("onnx-auto", "openvino-auto"))
    return "".join(plain) + model + budgets + more


def compress_with_nncf(source: Path, folder: Path) -> None:
    """AWQ and scale estimation, on texts that calibrate ours too."""
    import nncf
    import numpy as np
    import openvino
    import transformers

    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(source), []
    for each in zip(TECHNICAL, EVERYDAY, CODE, map("\n".join, DIALOGUES), strict=False):
        texts += each
    rows = [np.array([tokenizer(text)["input_ids"][:256]]) for text in texts[:_NNCF_TEXTS]]
    masks = [{"attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.shape[1])[None]} for ids in rows]
    feeds = [
        {"input_ids": ids, **mask, "beam_idx": np.zeros(1, np.int32)} for ids, mask in zip(rows, masks, strict=True)
    ]
    model = nncf.compress_weights(
        openvino.Core().read_model(source / "openvino_model.xml"),
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        group_size=32,
        dataset=nncf.Dataset(feeds),
        awq=True,
        scale_estimation=True,
    )
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("openvino_*", "manifest.json"))
    openvino.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)


def _peers(name: str, work: Path) -> dict[str, str]:
    """Each one's entry in the matrix."""
    entries = {}
    for mode in _BUILDER.get(name, ()):
        if not (folder := work / f"{name}-builder-{mode}").exists():
            builder = [interpreter(CLIENTS["onnxruntime-genai"]), "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
            options = ["-p", "int4", "-o", folder, "--extra_options", f"algo_config={mode}"]
            measure([*builder, "-i", fetched(_MODELS[name]), *options], work)
        entries[f"builder-{mode}"] = f'{{ path = "{folder.name}", limits.padding = "right" }}'
    if not (folder := work / f"{name}-nncf").exists():
        run, _ = open_cells(work, _matrix(name, ["openvino"]))["openvino"]
        started = time.monotonic()
        run.context.launcher.run("compressing with NNCF", compress_with_nncf, run.artifact.path, folder)
        print(f"NNCF took {time.monotonic() - started:.0f} s.")
    return entries | {"nncf-awq-se": f'{{ path = "{folder.name}" }}'}


def _row(name: str, run: Export, decode: float) -> str:
    score = judged(run, lambda *arguments: next(growing_samples(*arguments)))
    shown = [
        f"{each.values[MEAN_KL]:.3f} ({' to '.join(f'{end:.3f}' for end in each.intervals[MEAN_KL])})"
        for each in (score, score.kinds["technical"])
    ]
    size, whole = run.artifact.bytes, 4 * run.model.source.facts.parameters.needed
    return f"| `{name}` | {size / 1e6:.1f} | {size / whole:.3f} | {' | '.join(shown)} | {1000 * decode:.1f} |"


def table(name: str, work: Path, parts: list[str]) -> None:
    for target in _OURS if "ours" in parts else ():
        started = time.monotonic()
        run, _ = open_cells(work, _matrix(name, [target]))[target]
        if run.stored and not run.stored.reused:
            print(f"`{target}` took {time.monotonic() - started:.0f} s, with whatever it is made from.", flush=True)
    targets, more = _OURS * ("ours" in parts), ""
    if "peers" in parts:
        more = "".join(f"artifacts.{peer} = {entry}\n" for peer, entry in _peers(name, work).items())
        cells = open_cells(work, _matrix(name, [], more))
        sizes = {(int(run.artifact.bytes / 1e5) / 10, "nncf" in peer) for peer, (run, _) in cells.items()}
        for size, intel in sorted(sizes):
            targets.append(f"{(base := 'openvino-int4' if intel else 'onnx-int4')}-at-{size}")
            more += f'[targets."{targets[-1]}"]\nbase = "{base}"\nsize_mb = {size}\n'
    cells = open_cells(work, _matrix(name, targets, more))
    times = in_turns({target: side for target, (_, side) in cells.items()}, [Workload(new_tokens=33)], 1)
    print("| Artifact | MB | Of fp32 | KL | On technical prose | Decode, ms |\n" + "|---" * 6 + "|")
    for target, (run, _) in cells.items():
        print(_row(target, run, statistics.median(times[target]["decode 128"])), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(_MODELS))
    parser.add_argument("--only", choices=["ours", "peers"])
    parser.add_argument("--work", type=Path, default=Path("build/quantising"))
    options = parser.parse_args()
    print(hardware.describe_cpu())
    for name in options.models:
        table(name, options.work.resolve(), [options.only] if options.only else ["ours", "peers"])


if __name__ == "__main__":
    # Workers find compress_with_nncf by the name of its module.
    from benchmarks import quantising

    quantising.main()
