"""Runs a miniature of every causal language model in transformers on onnx and openvino, and writes the support table.

A pass counts only if a fault planted in that miniature is then caught.
"""

import argparse
import json
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from exportgate.workers import telemetry  # noqa: F401
from tests import gate
from tests.catalogue import surgery

TARGETS = ("onnx", "openvino")
_BATCH = 12
_PAGE = """\
# Architectures

Each causal language model in transformers {transformers}, as a miniature, through every check on `onnx` and `openvino`
(torch {torch}, ONNX Runtime {onnxruntime}, OpenVINO {openvino}). A pass counts only if the gate then catches a
fault planted in that miniature: one layer's attention scores made 5% larger. A miniature proves the graph, not any
checkpoint. `python -m benchmarks.sweep` writes this page.

{summary}

## Passes on both

{passes}

\\* Has mixture-of-experts layers.

## The rest

| Model type | `onnx` | `openvino` |
|---|---|---|
{rest}

A model whose state is not plain keys and values (recurrent, linear or indexed attention) has no graph with a cache.
`onnx-nocache` may still serve it, and has not been swept.

Where the causes are known, they are branches that no single graph can follow. `git` widens its mask over image tokens
only when the cache is not empty, and the trace keeps that branch for every call. `moshi` applies its window only by
dropping old columns from the cache, and our graphs keep them all.
"""


def sweep(types: list[str], folder: Path) -> dict[str, dict[str, Any]]:
    shutil.rmtree(folder, ignore_errors=True)
    store = folder.parent / "store"

    def run(*arguments: str) -> gate.Outcome:
        return gate.run(folder, f"--store={store}", *arguments, environment={"OMP_NUM_THREADS": "1"})

    entries = {name: f'[models.{name}]\nminiature = "{name}"\ntask = "text-generation"\n' for name in types}
    gate.write_matrix(folder, f"targets = {json.dumps(TARGETS)}\ntimeout = 240\n" + "".join(entries.values()))
    cells = run().cells
    results = {name: {target: _verdict(cells[f"{name}/{target}"]) for target in TARGETS} for name in types}
    sound = [name for name in types if results[name]["onnx"] == "passes"]
    for name in sound:
        with surgery.operate(store / name / "onnx", folder / name) as patient:
            surgery.sharpen_attention(patient)
    planted = "".join(f'{entries[name]}artifacts.planted.path = "{name}"\n' for name in sound)
    gate.write_matrix(folder, planted)
    caught = run("--no-diagnosis", "-k", "test_not_broken or test_valid") if sound else None
    found: dict[str, dict[str, Any]] = {}
    for name in types:
        blind = caught is not None and name in sound and caught.failed(f"{name}/planted") != {"test_not_broken"}
        verdicts = dict.fromkeys(TARGETS, "not counted: the planted fault was not caught") if blind else results[name]
        found[name] = {**verdicts, "experts": name in sound and _has_experts(folder / name)}
    return found


def _has_experts(folder: Path) -> bool:
    return any(word in (folder / "module_outputs.json").read_text() for word in ("expert", "moe"))


def _verdict(cell: dict[str, Any]) -> str:
    if cell["status"] == "passed":
        return "passes"
    check = next(check for check in cell["checks"] if check["status"] == cell["status"])
    lines = check["message"].splitlines()
    first = re.sub(r"\S*\.store/\S*", "the miniature", lines[0]).replace("|", "/")
    if cell["status"] == "failed":
        pattern = next((line.partition(":")[2].strip() for line in lines if "pattern:" in line), "")
        return f"exports wrongly: `{gate.name_of(check)}`: {first[:140]}; {pattern.partition(' (if you')[0]}".rstrip(
            "; "
        )
    if "not plain keys and values" in first:
        return "cannot be exported: its state is not plain keys and values"
    if first.startswith("Cannot make a miniature"):
        return f"no miniature: {first.partition(': ')[2].removesuffix('. Use a checkpoint.')[:140]}"
    kind = "cannot be exported" if first.startswith("Cannot export") else "cannot be checked"
    return f"{kind}: {re.sub('^Cannot export [a-z]+: ', '', first)[:160]}"


def _plainly(verdict: str) -> str:
    reasons = {
        "Constraints violated": "its code fixes the length when it is traced",
        "for the complex-v": "its RoPE uses complex numbers, which the ONNX exporter cannot translate",
        "requires the PIL": "its vision tower needs timm and Pillow",
    }
    return next(
        (f"{verdict.partition(':')[0]}: {plain}" for sign, plain in reasons.items() if sign in verdict), verdict
    )


def page(results: dict[str, dict[str, Any]]) -> str:
    passes = [name for name, result in results.items() if all(result[target] == "passes" for target in TARGETS)]
    kinds = {target: Counter(result[target].partition(":")[0] for result in results.values()) for target in TARGETS}
    counts = [f"| {kind} | {count} | {kinds['openvino'][kind]} |" for kind, count in kinds["onnx"].most_common()]
    counts += [f"| {kind} | 0 | {count} |" for kind, count in kinds["openvino"].items() if kind not in kinds["onnx"]]
    experts = sum(results[name]["experts"] for name in passes)
    rest = [
        f"| `{name}` | {_plainly(result['onnx'])} | {result['openvino'].replace(result['onnx'], 'the same')} |"
        for name, result in results.items()
        if name not in passes
    ]
    total = f"{len(passes)} of {len(results)} model types pass on both, {experts} of them with experts.\n"
    return _PAGE.format(
        summary="\n".join([total, "| Result | `onnx` | `openvino` |", "|---|---|---|", *counts]),
        passes=", ".join(f"`{name}`" + "\\*" * results[name]["experts"] for name in passes),
        rest="\n".join(rest),
        **{name: metadata.version(name) for name in ("transformers", "torch", "onnxruntime", "openvino")},
    )


def main() -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as TYPES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types to run again (default: those with no result yet)")
    parser.add_argument("--work", type=Path, default=Path("build/sweep"), help="holds results, so a sweep can resume")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--page", type=Path, default=Path("docs/architectures.md"))
    options = parser.parse_args()
    saved = options.work.resolve() / "results"
    saved.mkdir(parents=True, exist_ok=True)
    types = options.types or [name for name in TYPES if not (saved / f"{name}.json").exists()]

    def batch(start: int) -> None:
        for name, result in sweep(types[start : start + _BATCH], saved.parent / f"batch-{types[start]}").items():
            (saved / f"{name}.json").write_text(json.dumps(result))
            print(name, *(f"\n  {target}: {result[target]}" for target in TARGETS), flush=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(batch, range(0, len(types), _BATCH)))
    results = {file.stem: json.loads(file.read_bytes()) for file in sorted(saved.glob("*.json"))}
    options.page.write_text(page(results), encoding="utf-8")


if __name__ == "__main__":
    main()
