"""Runs a miniature of every model type in transformers on onnx and openvino, and writes the support table.

A pass counts only if a fault planted in that miniature is then caught. Results are kept as each batch ends, so a sweep
that is stopped goes on from there.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import Any

from benchmarks.sweep_page import CAUSAL, FAMILIES, PASSES, TARGETS, Results, page, passes
from exportgate.core.files import write_json
from exportgate.workers import telemetry  # noqa: F401
from tests import gate
from tests.catalogue import surgery

_ROOT = Path(__file__).parents[1]
_BATCH = 8
_GRAPHS = ("model.onnx", "encoder_model.onnx", "vision_encoder.onnx", "decoder_model.onnx")
# Nobody reads these runs' output, and no other plugin takes part.
QUIET = ("-q", "--tb=no", "-p", "no:cacheprovider", "-p", "no:xdist", "-p", "no:hypothesispytest")
Run = Callable[..., gate.Outcome]


def catalogue() -> dict[str, list[str]]:
    """Each family's model types. transformers lists some decoders that hear among its sequence-to-sequence models."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto

    def listed(kind: str) -> set[str]:
        return set(getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES"))

    def paired(kind: str) -> set[str]:
        return {name for name in listed(kind) if getattr(CONFIG_MAPPING[name], "is_encoder_decoder", False)}

    text, speech = paired("SEQ_TO_SEQ_CAUSAL_LM"), paired("SPEECH_SEQ_2_SEQ")
    found = listed("CAUSAL_LM"), listed("MASKED_LM") - text, listed("IMAGE_CLASSIFICATION"), text, speech
    found += (listed("IMAGE_TEXT_TO_TEXT"),)
    return dict(zip(FAMILIES, map(sorted, found), strict=True))


def sweep(task: str, types: Sequence[str], work: Path) -> dict[str, dict[str, Any]]:
    folder, store = work / task / f"batch-{types[0]}", work / task / "store"
    shutil.rmtree(folder, ignore_errors=True)

    def run(*arguments: str) -> gate.Outcome:
        outcome = gate.run(folder, f"--store={store}", *QUIET, *arguments)
        if not outcome.cells:
            raise RuntimeError(f"The run in {folder} wrote no report:\n{outcome.output}")
        return outcome

    entries = {name: f'[models.{name}]\nminiature = "{name}"\ntask = "{task}"\n' for name in types}
    gate.write_matrix(folder, f"targets = {json.dumps(TARGETS)}\ntimeout = 600\n" + "".join(entries.values()))
    verdicts = verdicts_of(run)
    sound = [name for name in types if verdicts[f"{name}/onnx"] == PASSES]
    copies = {name: lines for name in sound if (lines := _plant(store / name / "onnx", folder, name))}
    gate.write_matrix(folder, "".join(entries[name] + lines for name, lines in copies.items()))
    planted = run("--no-diagnosis", "-k", "test_not_broken or test_valid") if copies else None
    results = {name: {target: verdicts[f"{name}/{target}"] for target in TARGETS} for name in types}
    for name in sound:
        if name not in copies:
            results[name] = dict.fromkeys(TARGETS, "not counted: its graph has no place for the fault")
        elif not all(_caught(planted, cell) for cell in planted.cells if cell.startswith(f"{name}/")):
            results[name] = dict.fromkeys(TARGETS, "not counted: the planted fault was not caught")
    return {name: {**results[name], "experts": name in sound and _has_experts(store / name / "onnx")} for name in types}


def verdicts_of(run: Run) -> dict[str, str]:
    """A check that fails is run again with its diagnosis, for the words."""
    firsts = {name: _first_trouble(cell) for name, cell in run("--no-diagnosis").cells.items()}
    if failed := [
        check["id"].rpartition("::")[2] for check in firsts.values() if check and check["status"] == "failed"
    ]:
        again = run("-k", " or ".join(failed)).cells
        firsts |= {name: _first_trouble(cell) for name, cell in again.items() if cell["status"] == "failed"}
    return {name: _worded(check) if check else PASSES for name, check in firsts.items()}


def _first_trouble(cell: dict[str, Any]) -> dict[str, Any] | None:
    if cell["status"] == "passed":
        return None
    unexplained = {"status": "error", "message": f"the cell's status is {cell['status']}"}
    return next((check for check in cell["checks"] if check["status"] == cell["status"]), unexplained)


def _worded(check: dict[str, Any]) -> str:
    # The page takes a known cause from its table, and the result keeps what happened.
    lines = re.sub(r"^\S+ is not supported\. .*\n(?=.)", "", check["message"]).splitlines()
    first = re.sub(r"\S*\.store/\S*", "the miniature", lines[0]).replace("|", "/")
    if check["status"] == "failed":
        patterns = [line.partition(":")[2].partition(" (if you")[0].strip() for line in lines if "pattern:" in line]
        suspects = [line.partition(":")[2].strip() for line in lines if "suspect:" in line]
        return "; ".join([f"exports wrongly: `{gate.name_of(check)}`: {first[:140]}", *(suspects or patterns)[:1]])
    if re.search(r"converter fails .*Architecture '\w+' not supported", first):
        return "unknown to the converter"
    first = first.partition(" A newer one may take it")[0]
    if refusal := re.search(r"llama\.cpp cannot load it: (.*)", first):
        return f"the engine cannot load it: {refusal[1].removeprefix('check_tensor_dims: ')[:160]}"
    if first.startswith("Cannot make a miniature"):
        return f"no miniature: {first.partition(': ')[2].removesuffix('. Use a checkpoint.')[:140]}"
    kind = "cannot be exported" if first.startswith("Cannot export") else "cannot be checked"
    return f"{kind}: {re.sub('^Cannot export [a-z-]+: ', '', first)[:160]}"


def _plant(export: Path, folder: Path, name: str) -> str:
    """The model's entries for copies of its export, each with a fault in one graph. Empty if one takes none."""
    entries = ""
    for file in (export / graph for graph in _GRAPHS if (export / graph).is_file()):
        with surgery.operate(export, folder / name / file.stem, file.name) as patient:
            if not surgery.sharpen_any(patient):
                return ""
        entries += f'artifacts.planted_{file.stem}.path = "{name}/{file.stem}"\n'
    return entries


def _caught(outcome: gate.Outcome, cell: str) -> bool:
    """By its answers. A graph that the surgery has broken fails too, and shows nothing."""
    return outcome.failed(cell) == {"test_not_broken"} and "worst" in outcome.check(cell, "test_not_broken")


def _has_experts(folder: Path) -> bool:
    return any(word in (folder / "module_outputs.json").read_text() for word in ("expert", "moe"))


def warm_up() -> None:
    """Each job has one server of workers for all its runs, which ends when the job does."""
    command = [sys.executable, _ROOT / "tests" / "warm.py"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    gate.WARM.append(
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )


def _keep(work: Path, deadline: float, batch: tuple[str, Sequence[str]]) -> str:
    """Runs one batch. If that breaks down, its types are left as not run, and the sweep goes on."""
    task, types = batch
    if time.monotonic() > deadline:
        return f"no time for {', '.join(types)}"
    for name in types:
        _file(work, task, name).unlink(missing_ok=True)
    try:
        results = sweep(task, types, work)
    except Exception as error:
        return f"not run: {', '.join(types)}: {error!r}"
    for name, result in results.items():
        write_json(_file(work, task, name), result)
    said = {name: dict.fromkeys(result[target] for target in TARGETS) for name, result in results.items()}
    return "\n".join(f"{task} {name}: {' / '.join(verdicts)}" for name, verdicts in said.items())


def _file(work: Path, task: str, name: str) -> Path:
    return work / task / "results" / f"{name}.json"


def _kept(work: Path, task: str, types: Sequence[str]) -> Results:
    files = {name: _file(work, task, name) for name in types}
    return {name: json.loads(file.read_bytes()) if file.exists() else None for name, file in files.items()}


def _chosen(options: argparse.Namespace, results: Results) -> list[str]:
    if options.types:
        return [name for name in results if name in options.types]
    return [name for name, result in results.items() if result is None or (options.failed and not passes(result))]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("types", nargs="*", help="model types to run again, as causal ones unless --task says otherwise")
    add("--task", action="append", choices=FAMILIES, help="only the family that is swept as this task; repeatable")
    add("--failed", action="store_true", help="run again the types that did not pass")
    add("--page-only", action="store_true", help="run nothing, and write the page from the results so far")
    add("--minutes", type=float, default=float("inf"), help="begin no batch after this long")
    add("--work", type=Path, default=Path("build/sweep"), help="holds the results")
    add("--jobs", type=int, default=2)
    add("--page", type=Path, default=Path("docs/results/architectures.md"))
    return parser


def main() -> None:
    options, families, started = _parser().parse_args(), catalogue(), time.monotonic()
    work, tasks = options.work.resolve(), options.task or ([CAUSAL] if options.types else list(FAMILIES))
    if unknown := set(options.types).difference(*(families[task] for task in tasks)):
        sys.exit(
            f"Not among the types for {', '.join(tasks)}: {', '.join(sorted(unknown))}. Name its task with --task."
        )
    chosen = {task: _chosen(options, _kept(work, task, families[task])) for task in tasks if not options.page_only}
    batches = [(task, types[at : at + _BATCH]) for task, types in chosen.items() for at in range(0, len(types), _BATCH)]
    if batches:
        keep = partial(_keep, work, started + 60 * options.minutes)
        with Pool(min(options.jobs, len(batches)), warm_up) as pool:
            for done, lines in enumerate(pool.imap_unordered(keep, batches), 1):
                print(f"{lines}\n{done} of {len(batches)} batches in {time.monotonic() - started:.0f} s", flush=True)
    results = {task: _kept(work, task, types) for task, types in families.items()}
    options.page.write_text(page(results), encoding="utf-8")
    for task, found in results.items():
        sound, absent = sum(map(passes, found.values())), list(found.values()).count(None)
        print(f"{FAMILIES[task]}: {sound} of {len(found)} pass on both, and {absent} were not run")


if __name__ == "__main__":
    main()
