"""The speed of SmolLM2's artifacts, beside those of optimum, onnxruntime-genai's builder and optimum-intel.

All are served by the same loop, in turns, so that they differ only in their graphs.
"""

import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import SMOLLM2, fetched, measure
from benchmarks.serving import in_turns, judged, open_cells
from benchmarks.verdict import export_with_optimum
from exportgate.core import hardware
from exportgate.metrics.measure import MEAN_KL
from exportgate.timing.workload import Workload

_OURS = ["onnx", "onnx-fused", "onnx-int8", "onnx-int4", "openvino"]
_PEERS = {"onnx-fused": "builder-fp32", "onnx-int4": "builder-int4", "openvino": "optimum-intel"}
_SHORT, _LONG = Workload(prompt_tokens=128, new_tokens=17), Workload(prompt_tokens=1024, new_tokens=41)


def _peers(work: Path, genai: Path | None, intel: Path | None) -> dict[str, Path]:
    source, made = fetched(SMOLLM2), {"optimum-fp32": work / "optimum"}
    if not (work / "optimum").exists():
        export_with_optimum(work)
    commands: dict[str, list[Any]] = {}
    for precision in ("fp32", "int4") if genai else ():
        builder = [genai, "-m", "onnxruntime_genai.models.builder", "-i", source, "-p", precision, "-e", "cpu", "-o"]
        commands[f"builder-{precision}"] = builder
    if intel:
        arguments = ["--model", source, "--task", "text-generation-with-past", "--weight-format", "fp32"]
        commands["optimum-intel"] = [intel, "-m", "optimum.commands.optimum_cli", "export", "openvino", *arguments]
    for name, command in commands.items():
        made[name] = work / name
        if not made[name].exists():
            measure([*command, made[name]], work)
    return made


def rows(work: Path, genai: Path | None, intel: Path | None, loads: int) -> Iterator[str]:
    peers = _peers(work, genai, intel)
    text = f'[models.smollm2]\nsource = "{SMOLLM2}"\ntargets = {json.dumps(_OURS)}\n'
    text += "".join(f'artifacts.{name}.path = "{path}"\n' for name, path in peers.items())
    cells = open_cells(work / "decoding", text)
    sides = {name: side for name, (_, side) in cells.items()}
    kl = {name: judged(run).values[MEAN_KL] for name, (run, _) in cells.items()}
    times = in_turns(sides, (_SHORT, _SHORT, _SHORT, _LONG), loads)
    limit = bandwidth()
    columns = "Artifact | Mean KL | Decode at 128 | At 1,024 | Prompt of 128 | Of 1,024"
    yield f"| {columns} | Speed over optimum's | Over its peer's | Of the memory's limit |"
    yield "|---" * 9 + "|"
    for name, found in times.items():
        against = [
            " / ".join(f"{_ratio(times[other][key], found[key]):.2f}" for key in ("decode 128", "decode 1024"))
            if other in times
            else ""
            for other in ("optimum-fp32", _PEERS.get(name))
        ]
        shown = [
            f"{1000 * statistics.median(found[f'{kind} {n}']):,.1f} ms"
            for kind in ("decode", "prompt")
            for n in (128, 1024)
        ]
        # Each step reads every weight of ours once. A peer may keep an embedding that it does not read.
        share = cells[name][0].artifact.bytes / limit / statistics.median(found["decode 128"])
        yield f"| {' | '.join([f'`{name}`', f'{kl[name]:.2g}', *shown, *against, f'{share:.0%}' * (name in _OURS)])} |"
    yield f"\nMemory is read at {limit / 1e9:.0f} GB/s."
    for name in ("onnx-fused", "onnx-int4"):
        overhead = sides[name].launcher.run("timing a bare loop", _overhead, sides[name].source)
        yield f"On `{name}`, our runner takes {overhead:.3f} of the time of a bare ONNX Runtime loop."


def _ratio(theirs: list[float], ours: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def bandwidth() -> float:
    """Bytes a second, with each thread reading its own half gigabyte."""
    blocks = [np.ones(2**27, np.int32) for _ in range(min(4, hardware.cores()))]

    def once() -> float:
        started = time.perf_counter()
        list(pool.map(np.max, blocks))
        return sum(block.nbytes for block in blocks) / (time.perf_counter() - started)

    with ThreadPoolExecutor(len(blocks)) as pool:
        return max(once() for _ in range(9))


def _overhead(source: Any) -> float:
    """Our loop over one that does nothing but feed the same session."""
    driver = source.load()
    session, workload = driver.sessions["model"]._session, _SHORT
    pasts = [port for port in session.get_inputs() if port.name.startswith("past")]
    wanted = ["logits", *(port.name.replace("past_key_values", "present") for port in pasts)]

    def bare() -> Iterator[None]:
        feeds = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in pasts}
        ids, total = np.full((1, workload.prompt_tokens), 5), 0
        for _ in range(workload.new_tokens):
            positions = np.arange(total, total := total + ids.shape[1])[None]
            feeds |= {"input_ids": ids, "position_ids": positions, "attention_mask": np.ones((1, total), np.int64)}
            logits, *presents = session.run(wanted, feeds)
            ids, feeds = (
                logits[:, -1:].argmax(-1),
                {port.name: value for port, value in zip(pasts, presents, strict=True)},
            )
            yield

    def step(loop: Iterator[Any]) -> float:
        started = time.perf_counter()
        next(loop)
        return time.perf_counter() - started

    ratios: list[float] = []
    for _ in range(6):
        ours, theirs = driver.serve(workload), bare()
        ratios += [step(ours) / step(theirs) for _ in range(workload.new_tokens)][1:]
    return statistics.median(ratios)
