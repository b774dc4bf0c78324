"""Runs a miniature of every causal model type through somebody else's converter, and writes the page of results.

    python -m benchmarks.converter_sweep transformers
    python -m benchmarks.converter_sweep gguf

Results are kept as each batch ends, so a sweep that is stopped goes on from there.
"""

import argparse
import json
import random
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pool
from pathlib import Path

from benchmarks.sweep import QUIET, catalogue, verdicts_of, warm_up
from benchmarks.sweep_page import CAUSAL, PASSES
from exportgate.core import libraries
from exportgate.core.files import write_json
from tests import gate

_NOT_RUN = "not run"
_BATCH = 4

# Each target's verdict on each model type, in words.
Results = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Converter:
    """What is swept, and how its page begins."""

    targets: tuple[str, ...]
    page: Path
    title: str
    # The libraries whose releases the results depend on, beside transformers and torch.
    libraries: tuple[str, ...]
    further_reading: str


CONVERTERS = {
    "transformers": Converter(
        ("transformers-onnx", "transformers-openvino"),
        Path("docs/results/transformers-exporters.md"),
        "What transformers.exporters exports rightly",
        ("onnxruntime", "openvino"),
        "[Foreign exports](../foreign.md#transformersexporters) has the settings and the exporter's pitfalls.",
    ),
    "gguf": Converter(
        ("gguf",),
        Path("docs/results/gguf-architectures.md"),
        "What llama.cpp converts rightly",
        ("llama.cpp",),
        "Its sizes and settings are unusual on purpose, so a type may fail here on a setting that llama.cpp takes for\n"
        "granted, and that every released checkpoint happens to have. [GGUF](../gguf.md) says how to check yours.",
    ),
}

_PAGE = """\
# {converter.title}

Each causal model type in transformers, as a miniature with eager attention, through every check but timing. A miniature
proves the graph, not any checkpoint.
{converter.further_reading}

```sh
python -m benchmarks.converter_sweep {name}  # runs the types that have no result yet, and writes this page
```

The releases are {versions}.

{counts}

{sections}
"""


def sweep(work: Path, deadline: float, batch: tuple[str, Sequence[str]]) -> str:
    """Run some types on one target, keep their verdicts, and return those as lines."""
    target, types = batch
    if time.monotonic() > deadline:
        return f"no time for {', '.join(types)}"
    folder = work / f"{target}-{types[0]}"
    entries = [f'[models.{name}]\nminiature = "{name}"\ntask = "{CAUSAL}"\n' for name in types]
    gate.write_matrix(folder, f'targets = ["{target}"]\ntimeout = 1200\n' + "".join(entries))
    verdicts = verdicts_of(partial(gate.run, folder, f"--store={work / 'store'}", *QUIET))
    shutil.rmtree(folder)
    for cell, verdict in verdicts.items():
        write_json(_result_file(work, *cell.split("/")), verdict)
    return "\n".join(f"{cell}: {verdict}" for cell, verdict in verdicts.items())


def page(name: str, results: Results) -> str:
    """Return a converter's page: the counts, and each target's types under their verdicts."""
    converter = CONVERTERS[name]
    kinds = [Counter(verdict.partition(":")[0] for verdict in verdicts.values()) for verdicts in results.values()]
    rows = ["| Result | " + " | ".join(f"`{target}`" for target in results) + " |", "|---" * (1 + len(results)) + "|"]
    for kind, _ in sum(kinds, Counter()).most_common():
        rows.append(f"| {kind} | " + " | ".join(str(counts[kind]) for counts in kinds) + " |")
    versions = [f"{each} {libraries.version(each)}" for each in ("transformers", "torch", *converter.libraries)]
    sections = [_section(target, verdicts) for target, verdicts in results.items()]
    return _PAGE.format(
        name=name,
        converter=converter,
        versions=", ".join(versions),
        counts="\n".join(rows),
        sections="\n\n".join(sections),
    )


def _section(target: str, verdicts: Mapping[str, str]) -> str:
    types_by_verdict = defaultdict(list)
    for name, verdict in verdicts.items():
        types_by_verdict[verdict].append(f"`{name}`")
    parts = [f"## {target}", f"These pass: {', '.join(types_by_verdict.pop(PASSES, ['none']))}."]
    not_run = types_by_verdict.pop(_NOT_RUN, [])
    rows = [f"| {', '.join(names)} | {verdict} |" for verdict, names in sorted(types_by_verdict.items())]
    if rows:
        parts.append("\n".join(["| Model types | Result |", "|---|---|", *rows]))
    if not_run:
        parts.append(f"Not run: {', '.join(not_run)}.")
    return "\n\n".join(parts)


def _result_file(work: Path, model_type: str, target: str) -> Path:
    return work / "results" / target / f"{model_type}.json"


def _kept(work: Path, targets: Sequence[str], types: Sequence[str]) -> Results:
    def verdict(file: Path) -> str:
        return json.loads(file.read_bytes()) if file.exists() else _NOT_RUN

    return {target: {name: verdict(_result_file(work, name, target)) for name in types} for target in targets}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converter", choices=CONVERTERS)
    parser.add_argument("types", nargs="*", help="model types to run again")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="begin no batch after this long")
    parser.add_argument("--work", type=Path, default=Path("build/converter-sweep"), help="holds the results")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    work = options.work.resolve()
    converter = CONVERTERS[options.converter]
    types = catalogue()[CAUSAL]

    # Each batch has the number of its target's types that are done before it, so that the targets keep in step.
    queue = []
    for target, verdicts in _kept(work, converter.targets, types).items():
        waiting = options.types or [name for name, verdict in verdicts.items() if verdict == _NOT_RUN]
        # A sweep that is cut short has then run a fair sample.
        waiting = random.Random(0).sample(waiting, len(waiting))
        for start in range(0, len(waiting), _BATCH):
            queue.append((len(types) - len(waiting) + start, target, waiting[start : start + _BATCH]))
    batches = [(target, names) for _, target, names in sorted(queue)]
    if batches and options.minutes:
        with Pool(options.jobs, warm_up) as pool:
            for lines in pool.imap_unordered(partial(sweep, work, time.monotonic() + 60 * options.minutes), batches):
                print(lines, flush=True)
    converter.page.write_text(page(options.converter, _kept(work, converter.targets, types)), encoding="utf-8")


if __name__ == "__main__":
    main()
