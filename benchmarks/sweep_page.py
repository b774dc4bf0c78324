"""The families of models that are swept, and the page that their results make."""

from collections import Counter
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from exportgate.tasks.unsupported import cause_of

TARGETS = ("onnx", "openvino")
PASSES, CAUSAL = "passes", "text-generation"
# By the task that each is swept as.
FAMILIES = {
    CAUSAL: "Causal language models",
    "feature-extraction": "Text encoders",
    "image-classification": "Image classifiers",
    "text2text-generation": "Text encoder-decoders",
    "automatic-speech-recognition": "Speech encoder-decoders",
    "image-text-to-text": "Vision-language models",
}
# By model type: each target's verdict, and whether it has `experts`. None if it has not been run.
Results = Mapping[str, Mapping[str, Any] | None]

_PAGE = """\
# Architectures

Each model type in transformers {transformers}, as a miniature, through every check but timing on `onnx` and `openvino`
(torch {torch}, ONNX Runtime {onnxruntime}, OpenVINO {openvino}). A pass counts only if the gate then catches a fault
planted in the miniature's graph: the input of its first softmax, or else of an activation, made 5% larger. An
encoder-decoder or a vision-language model gets one in each half. A miniature proves the graph, not any checkpoint.

```sh
python -m benchmarks.sweep              # runs the types that have no result yet, and writes this page
python -m benchmarks.sweep llama mamba  # runs these again
```

| Family | Task | Types | Pass on both | Do not | Not run |
|---|---|---|---|---|---|
{families}

The text encoders are the masked language models, without their heads.

The next two sections are of the causal language models. {summary}

## Passes on both

{passes}

\\* Has mixture-of-experts layers.

## The rest

{rest}
"""


def page(families: Mapping[str, Results]) -> str:
    causal = families[CAUSAL]
    text = _PAGE.format(
        families="\n".join(_counts(task, results) for task, results in families.items()),
        summary=_summary(causal),
        passes=_listed(causal),
        rest=_rest(CAUSAL, causal),
        **{name: metadata.version(name) for name in ("transformers", "torch", "onnxruntime", "openvino")},
    )
    for task, results in families.items():
        if task != CAUSAL:
            sound = f"These pass on both: {_listed(results)}.\n\n" if _passing(results) else ""
            text += f"\n## {FAMILIES[task]}\n\n{sound}{_rest(task, results)}\n"
    return text


def passes(result: Mapping[str, Any] | None) -> bool:
    return result is not None and all(result[target] == PASSES for target in TARGETS)


def _passing(results: Results) -> list[str]:
    return [name for name, result in results.items() if passes(result)]


def _listed(results: Results) -> str:
    return ", ".join(f"`{name}`" + "\\*" * results[name]["experts"] for name in _passing(results))


def _counts(task: str, results: Results) -> str:
    sound, absent = len(_passing(results)), list(results.values()).count(None)
    return f"| {FAMILIES[task]} | `{task}` | {len(results)} | {sound} | {len(results) - sound - absent} | {absent} |"


def _summary(results: Results) -> str:
    sound = _passing(results)
    kinds = {
        target: Counter(result[target].partition(":")[0] if result else "not run" for result in results.values())
        for target in TARGETS
    }
    order = [kind for kind, _ in sum(kinds.values(), Counter()).most_common()]
    rows = [f"| {kind} | {kinds['onnx'][kind]} | {kinds['openvino'][kind]} |" for kind in order]
    experts = sum(results[name]["experts"] for name in sound)
    total = f"{len(sound)} of {len(results)} model types pass on both, {experts} of them with experts.\n"
    return "\n".join([total, "| Result | `onnx` | `openvino` |", "|---|---|---|", *rows])


def _rest(task: str, results: Results) -> str:
    rows = [_row(task, name, result) for name, result in results.items() if result and not passes(result)]
    absent = [f"`{name}`" for name, result in results.items() if result is None]
    table = "\n".join(["| Model type | `onnx` | `openvino` |", "|---|---|---|", *rows]) if rows else ""
    not_run = f"Not run ({len(absent)}): {', '.join(absent)}." if absent else ""
    return "\n\n".join(filter(None, (table, not_run))) or "No type is left."


def _row(task: str, name: str, result: Mapping[str, Any]) -> str:
    cause = cause_of(name, task)
    first, second = (
        f"{verdict.partition(':')[0]}: {cause}" if cause and verdict != PASSES else verdict
        for verdict in (result[target] for target in TARGETS)
    )
    return f"| `{name}` | {first} | {'the same' if second == first else second} |"
