"""From a command line to a session's state."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from exportgate.core import hardware
from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError, MatrixError
from exportgate.core.files import read_text
from exportgate.core.project import MATRIX, PATH_OPTIONS, find_matrix
from exportgate.matrix.exports import Exports
from exportgate.matrix.locating import resolve_path
from exportgate.matrix.reader import read_matrix
from exportgate.matrix.registry import known_targets
from exportgate.matrix.schema import Matrix
from exportgate.matrix.selection import MODEL_KEYS, select, single_matrix, single_model
from exportgate.plugin.benchmarking import turned_off
from exportgate.plugin.clients import with_clients
from exportgate.plugin.options import option, seed, shard
from exportgate.plugin.progress import Progress
from exportgate.plugin.state import State
from exportgate.plugin.suites import all_checks
from exportgate.reports.baseline import existing_entries, read_baseline, with_baseline
from exportgate.run.run_config import RunConfig
from exportgate.runtimes import cuda
from exportgate.runtimes.base import threads
from exportgate.store.objects import Store
from exportgate.timing.lock import TimingLock

# Ours, then those of GitHub, GitLab, Buildkite and Azure. Each stays the same when one job is run again.
_RUN_IDS = ("EXPORTGATE_RUN_ID", "GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_ID", "BUILD_BUILDID")


def make_state(config: pytest.Config) -> State:
    try:
        return _state(config, getattr(config, "workerinput", {}).get("exportgate", {}))
    except GateError as error:
        raise pytest.UsageError(str(error)) from None


def output_path(config: pytest.Config, name: str, default: str = "") -> Path:
    return resolve_path(option(config, name) or default, config.invocation_params.dir)


def shard_identity(config: pytest.Config, state: State) -> dict[str, Any]:
    """What the shards of one run have in common. No path is among it, since each may run on its own machine."""
    entries = state.briefing["baseline"]
    # Shards that take turns to save into the baseline each see another one.
    rewritten = output_path(config, "baseline") == output_path(config, "save-baseline")
    options = {
        "-k": config.getoption("keyword"),
        "-m": config.getoption("markexpr"),
        "--deselect": sorted(config.getoption("deselect") or ()),
        "suites": sorted(path[path.rindex("suites/") :] for path in config.option.file_or_dir if "suites/t" in path),
        "--target": sorted({name.lower() for name in option(config, "target") or ()}),
        **({"--client": sorted(option(config, "client"))} if option(config, "client") else {}),
        "--large": option(config, "large"),
        "--gpu": option(config, "gpu"),
        "--hypothesis-seed": seed(config),
        "--baseline": entries and ("rewritten" if rewritten else value_digest(entries)),
        "--baseline-python": bool(option(config, "baseline-python")),
        "--benchmark-skip": turned_off(config),
        "--benchmark-only": config.getoption("benchmark_only", False),
    }
    run = next(filter(None, map(os.environ.get, _RUN_IDS)), None)
    return {"run": run, "matrix": state.briefing["digest"], "options": options}


def _state(config: pytest.Config, briefed: Mapping[str, Any]) -> State:
    """An xdist worker writes in its own folder. It reads from the controller's, if this machine has that."""
    own = config.invocation_params.dir
    home = Path(briefed.get("home", own))
    folder = home if home.is_dir() else own
    _require_sense(config)
    exports = Exports(briefed.get("listings", {}))
    matrix, file = _matrix(config, folder, briefed.get("matrix"), exports)
    digest = file and value_digest(read_text(file))
    if digest != briefed.get("digest", digest):
        raise MatrixError(f"{file} is not the matrix that the controller has. Give every worker the same one.")
    cells = select(matrix, option(config, "target") or [], option(config, "large"), option(config, "gpu"))
    cells = with_clients(config, matrix, cells)
    entries = briefed.get("baseline")
    if option(config, "baseline"):
        entries = read_baseline(output_path(config, "baseline")) if entries is None else entries
        cells = with_baseline(cells, entries, matrix if file else None)
    if any(cell.gpu for cell in cells):
        _choose_gpu(option(config, "gpu-device"), briefed)
    store, report = output_path(config, "store", "artifacts"), output_path(config, "report", "reports")
    for name, place in (("store", store), ("report", report)):
        if any(part.exists() and not part.is_dir() for part in (place, *place.parents)):
            raise MatrixError(f"{place} cannot be a folder, since a file is in the way. Choose another --{name}.")
    if option(config, "save-baseline") and not briefed:
        # It will be added to, so whatever is there must be a baseline.
        existing_entries(output_path(config, "save-baseline"))
    neighbours, progress = briefed.get("neighbours", 1), Progress(config)
    run_config = RunConfig(
        store=Store(store),
        logs=report / "logs",
        seed=seed(config),
        tell=progress.tell,
        timing_lock=TimingLock(progress.tell),
        home=home,
        threads=max(1, hardware.cores() // neighbours) if neighbours > 1 and not threads() else 0,
        rounds=config.getoption("benchmark_min_rounds", 5),
        seconds=float(config.getoption("benchmark_max_time", 1)),
        recording=bool(option(config, "save-baseline")),
        baseline_python=_interpreter(option(config, "baseline-python"), folder),
        counting=progress.counting,
        for_history=any(config.getoption(f"benchmark_{name}", None) for name in ("autosave", "save", "json")),
    )
    briefing: dict[str, Any] = {"home": str(home), "matrix": file and str(file), "digest": digest, "baseline": entries}
    briefing = {**briefing, "listings": exports.listings}
    return State(cells, matrix, file, report, run_config, briefing, progress, option(config, "reuse-verdicts"))


def _require_sense(config: pytest.Config) -> None:
    model, artifact = option(config, "model"), option(config, "artifact")
    if empty := [name for name in (*PATH_OPTIONS, "task") if option(config, name) == ""]:
        raise MatrixError(f"--{empty[0]} is empty. Give it a value, or leave it out.")
    if artifact and not model:
        raise MatrixError("--artifact needs the model that it was made from. Add --model=SOURCE.")
    if not model and (key := next((key for key in MODEL_KEYS if option(config, key)), None)):
        raise MatrixError(f"--{key} goes with --model=SOURCE. Add that, or set `{key}` for the model in the matrix.")
    if artifact and option(config, "target"):
        raise MatrixError("--artifact checks an existing export, so there is no --target to make. Remove one.")
    if model and option(config, "matrix"):
        raise MatrixError("--model checks one model with no matrix file. Remove it or --matrix; -k selects models.")
    if option(config, "baseline-python") and not option(config, "baseline"):
        raise MatrixError("--baseline-python runs a baseline's artifacts. Add --baseline=FILE.")
    shard(config)


def _matrix(config: pytest.Config, folder: Path, told: str | None, exports: Exports) -> tuple[Matrix, Path | None]:
    targets = known_targets(target for found in config.hook.pytest_exportgate_targets() for target in found)
    if model := option(config, "model"):
        entry = single_model(model, folder, **{key: option(config, key) for key in MODEL_KEYS})
        return single_matrix(entry, option(config, "artifact"), folder, targets, option(config, "gpu"), exports), None
    named = option(config, "matrix") or find_matrix(config.getoption("file_or_dir"), folder) or MATRIX
    file = Path(told) if told and Path(told).is_file() else resolve_path(str(named), folder)
    return read_matrix(file, targets, all_checks(), exports), file


def _interpreter(name: str | None, folder: Path) -> str | None:
    if name is None:
        return None
    path = resolve_path(name, folder)
    if found := shutil.which(path / "bin" / "python" if path.is_dir() else path) or shutil.which(name):
        return found
    raise MatrixError(f"--baseline-python: there is no interpreter at {path}. Name one, such as old/bin/python.")


def _choose_gpu(named: str | None, briefed: Mapping[str, Any]) -> None:
    """Workers get this process's environment, and use the first GPU that it leaves visible."""
    if named:
        os.environ["CUDA_VISIBLE_DEVICES"] = named
    if briefed.get("neighbours", 1) > 1 and (devices := cuda.visible_devices()):
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[briefed["place"] % len(devices)]
