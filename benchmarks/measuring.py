"""The time and the peak memory of a command with all its processes."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from exportgate.workers import telemetry  # noqa: F401

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTGATE = [sys.executable, "-m", "exportgate", "run", "--no-diagnosis"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float
    # Without the pages of mapped files, which the kernel takes back when memory is short.
    anonymous: float


def measure(command: Sequence[object], folder: Path, codes: Sequence[int] = (0,), every: float = 0.5) -> Cost:
    """Memory is the proportional set size, so a page that processes share counts once. It needs Linux.

    Reading it takes time from the command, so where that matters it is read less often.
    """
    folder.mkdir(parents=True, exist_ok=True)
    started, peaks = time.monotonic(), [0.0, 0.0]
    with (folder / "output.log").open("a") as log:
        environment = {**os.environ, "COLUMNS": "200"}
        process = psutil.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log, env=environment)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                peaks = list(map(max, peaks, _memory(process)))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(every)
    if process.returncode not in codes:
        raise SystemExit(f"{command[0]} exited with code {process.returncode}. See {folder / 'output.log'}.")
    return Cost(time.monotonic() - started, *peaks)


def _memory(process: psutil.Process) -> list[float]:
    text = "".join(Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in (process, *process.children(True)))
    return [sum(map(int, re.findall(rf"{field}:\s*(\d+)", text))) * 1024 / 1e9 for field in ("\nPss", "Pss_Anon")]


def fetched(repo: str) -> Path:
    from exportgate.sources import hub

    return hub.download(hub.plan(repo, None, code=False))
