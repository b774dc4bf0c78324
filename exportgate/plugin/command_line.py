"""Makes a session's state from its command line: the matrix, the cells, and the settings of the run."""

import shutil
from pathlib import Path

import pytest

from exportgate.core import hardware
from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError, MatrixError
from exportgate.core.files import read_text
from exportgate.core.project import MATRIX, PATH_OPTIONS, find_matrix
from exportgate.core.threads import threads
from exportgate.make.target import Target
from exportgate.matrix.endpoint_tables import ENDPOINT_KEYS, endpoint_from_options
from exportgate.matrix.exports import Exports
from exportgate.matrix.locating import resolve_path
from exportgate.matrix.reader import read_matrix
from exportgate.matrix.registry import known_targets
from exportgate.matrix.schema import Endpoint, Foreign, Matrix
from exportgate.matrix.selection import (
    MODEL_KEYS,
    select,
    single_export,
    single_matrix,
    single_model,
    single_module,
    single_recording,
)
from exportgate.plugin.benchmarking import saves_times
from exportgate.plugin.briefing import Briefing, received_briefing
from exportgate.plugin.clients import with_clients
from exportgate.plugin.devices import choose_gpu
from exportgate.plugin.options import names_one_model, option, path_option, seed
from exportgate.plugin.progress import Progress
from exportgate.plugin.sharding import requested_shard
from exportgate.plugin.state import State
from exportgate.plugin.suites import all_checks
from exportgate.reports.baseline import Entries, existing_entries, read_baseline, with_baseline
from exportgate.run.run_config import RunConfig
from exportgate.store.objects import Store
from exportgate.tasks import TENSORS
from exportgate.timing.lock import TimingLock

# pytest-benchmark's own defaults, for a run in which that plugin is not loaded.
_DEFAULT_ROUNDS = 5
_DEFAULT_SECONDS = 1


def make_state(config: pytest.Config) -> State:
    """Return the session's state. Whatever is wrong with the options, the matrix or the baseline is a usage error."""
    try:
        return _make_state(config)
    except GateError as error:
        raise pytest.UsageError(str(error)) from None


def _make_state(config: pytest.Config) -> State:
    _require_consistent_options(config)
    received = received_briefing(config)
    folder = _folder_to_read_from(config, received)

    exports = Exports(received.listings if received else {})
    matrix_file = _matrix_file(config, folder, received)
    if matrix_file:
        matrix = read_matrix(matrix_file, _known_targets(config), all_checks(), exports)
        matrix_digest = value_digest(read_text(matrix_file))
    else:
        matrix = _matrix_of_one_model(config, folder, exports)
        matrix_digest = None
    if received and matrix_digest != received.matrix_digest:
        raise MatrixError(f"{matrix_file} is not the matrix that the controller has. Give every worker the same one.")

    cells = select(matrix, option(config, "target") or [], option(config, "large"), option(config, "gpu"))
    cells = with_clients(config, matrix, cells)
    baseline = _baseline(config, received)
    if baseline is not None:
        cells = with_baseline(cells, baseline, matrix if matrix_file else None)

    briefing = received or Briefing(
        home=str(config.invocation_params.dir),
        matrix_file=str(matrix_file) if matrix_file else None,
        matrix_digest=matrix_digest,
        baseline=baseline,
        listings=exports.listings,
    )
    if any(cell.gpu for cell in cells):
        choose_gpu(option(config, "gpu-device"), briefing.place_on_machine, briefing.workers_on_machine)

    store_folder = _output_folder(config, "store", default="artifacts")
    report_folder = _output_folder(config, "report", default="reports")
    if option(config, "save-baseline") and not received:
        # It will be added to, so whatever is there must be a baseline. This raises if it is not.
        existing_entries(path_option(config, "save-baseline"))

    progress = Progress(config)
    run_config = RunConfig(
        store=Store(store_folder),
        logs=report_folder / "logs",
        seed=seed(config),
        tell=progress.tell,
        timing_lock=TimingLock(progress.tell),
        home=Path(briefing.home),
        threads=_share_of_cores(briefing.workers_on_machine),
        rounds=config.getoption("benchmark_min_rounds", _DEFAULT_ROUNDS),
        seconds=float(config.getoption("benchmark_max_time", _DEFAULT_SECONDS)),
        saves_baseline=bool(option(config, "save-baseline")),
        baseline_python=_baseline_python(config, folder),
        gpu=option(config, "gpu"),
        counting=progress.counting,
        heartbeat=progress.heartbeat,
        for_history=saves_times(config),
    )
    return State(
        cells=cells,
        matrix=matrix,
        matrix_file=matrix_file,
        report_folder=report_folder,
        run_config=run_config,
        briefing=briefing,
        progress=progress,
        reusing=option(config, "reuse-verdicts"),
    )


def _require_consistent_options(config: pytest.Config) -> None:
    for name in (*PATH_OPTIONS, "task", "module", "endpoint"):
        if option(config, name) == "":
            raise MatrixError(f"--{name} is empty. Give it a value, or leave it out.")
    _require_consistent_module_options(config)
    _require_consistent_endpoint_options(config)
    _require_consistent_reference_options(config)
    model = names_one_model(config)
    artifact = option(config, "artifact")
    if artifact and not model:
        raise MatrixError("--artifact needs the model that it was made from. Add --model=SOURCE or --module.")
    for key in MODEL_KEYS:
        if option(config, key) and not model:
            raise MatrixError(
                f"--{key} goes with --model=SOURCE. Add that, or set `{key}` for the model in the matrix."
            )
    if option(config, "limit") and not artifact:
        raise MatrixError("--limit goes with --artifact. Add that, or set `limits` for the export in the matrix.")
    if artifact and option(config, "target"):
        raise MatrixError("--artifact checks an existing export, so there is no --target to make. Remove one.")
    if model and option(config, "matrix"):
        raise MatrixError("--model checks one model with no matrix file. Remove it or --matrix; -k selects models.")
    if option(config, "baseline-python") and not option(config, "baseline"):
        raise MatrixError("--baseline-python runs a baseline's artifacts. Add --baseline=FILE.")
    # This raises for a malformed --shard.
    requested_shard(config)


def _require_consistent_module_options(config: pytest.Config) -> None:
    if not option(config, "module"):
        if option(config, "dynamic"):
            raise MatrixError("--dynamic goes with --module. Add that, or set `dynamic` for the model in the matrix.")
        return
    for name in ("model", "matrix", "adapter"):
        if option(config, name):
            raise MatrixError(
                f"--module checks one module of your own, so it takes no --{name}. Remove one of the two."
            )
    if option(config, "task") not in (None, TENSORS):
        raise MatrixError(f"The task of a module is {TENSORS}. Remove --task.")


def _require_consistent_endpoint_options(config: pytest.Config) -> None:
    if not option(config, "endpoint"):
        for key, value in _endpoint_options(config).items():
            if value is not None:
                name = key.replace("_", "-")
                raise MatrixError(f"--{name} goes with --endpoint=URL. Add that, or set `{key}` in the matrix.")
        return
    if not option(config, "model") and not option(config, "reference"):
        raise MatrixError(
            "--endpoint needs the model that it should answer as. Add --model=SOURCE or --reference=FILE."
        )
    if option(config, "target"):
        raise MatrixError("--endpoint checks a running server, so there is no --target to make. Remove one.")


def _require_consistent_reference_options(config: pytest.Config) -> None:
    if not option(config, "reference"):
        return
    for name in ("model", "module", "matrix", *MODEL_KEYS):
        if option(config, name):
            raise MatrixError(f"--reference takes the place of the source and its settings. Remove it or --{name}.")


def _endpoint_options(config: pytest.Config) -> dict[str, str | None]:
    """Return the values of the options that go with --endpoint, by their keys in a matrix."""
    return {key: option(config, key.replace("_", "-")) for key in ENDPOINT_KEYS}


def _folder_to_read_from(config: pytest.Config, received: Briefing | None) -> Path:
    """Return the folder from which the relative paths of inputs start.

    An xdist worker writes in its own folder. It reads from the controller's, if this machine has that.
    """
    if received and Path(received.home).is_dir():
        return Path(received.home)
    return config.invocation_params.dir


def _matrix_file(config: pytest.Config, folder: Path, received: Briefing | None) -> Path | None:
    """Return the matrix file to read, or None under --model, --module or --reference."""
    if names_one_model(config):
        return None
    if received and received.matrix_file and Path(received.matrix_file).is_file():
        return Path(received.matrix_file)
    named = option(config, "matrix") or find_matrix(config.getoption("file_or_dir"), folder) or MATRIX
    return resolve_path(str(named), folder)


def _matrix_of_one_model(config: pytest.Config, folder: Path, exports: Exports) -> Matrix:
    """Return the matrix that --model, --module or --reference stands for, with the options that go with it."""
    targets = _known_targets(config)
    if module := option(config, "module"):
        model = single_module(module, folder, option(config, "inputs"), option(config, "dynamic") or ())
    elif reference := option(config, "reference"):
        model = single_recording(reference, folder)
    else:
        settings = {key: option(config, key) for key in MODEL_KEYS}
        model = single_model(option(config, "model"), folder, **settings)
    elsewhere: list[Foreign | Endpoint] = []
    if artifact := option(config, "artifact"):
        elsewhere += single_export(artifact, option(config, "limit") or (), folder, exports)
    if url := option(config, "endpoint"):
        elsewhere.append(endpoint_from_options(url, _endpoint_options(config)))
    return single_matrix(model, elsewhere, targets, option(config, "gpu"))


def _known_targets(config: pytest.Config) -> dict[str, Target]:
    """Return the built-in targets and those that the project registers, by name."""
    registered: list[Target] = []
    for targets in config.hook.pytest_exportgate_targets():
        registered.extend(targets)
    return known_targets(registered)


def _baseline(config: pytest.Config, received: Briefing | None) -> Entries | None:
    """Return the entries of --baseline, or None if that is not given."""
    if not option(config, "baseline"):
        return None
    if received and received.baseline is not None:
        return received.baseline
    return read_baseline(path_option(config, "baseline"))


def _output_folder(config: pytest.Config, name: str, default: str) -> Path:
    """Return the folder that an option names, having made sure that no file stands where it would be."""
    folder = path_option(config, name, default)
    for path in (folder, *folder.parents):
        if path.exists() and not path.is_dir():
            raise MatrixError(f"{folder} cannot be a folder, since a file is in the way. Choose another --{name}.")
    return folder


def _share_of_cores(workers_on_machine: int) -> int:
    """Return this process's number of threads, or 0 to leave that to OMP_NUM_THREADS or to each library."""
    if workers_on_machine <= 1 or threads():
        return 0
    return max(1, hardware.cores() // workers_on_machine)


def _baseline_python(config: pytest.Config, folder: Path) -> str | None:
    """Return the interpreter that --baseline-python names: by its path, by its environment's folder, or on PATH."""
    name = option(config, "baseline-python")
    if name is None:
        return None
    path = resolve_path(name, folder)
    executable = path / "bin" / "python" if path.is_dir() else path
    found = shutil.which(executable) or shutil.which(name)
    if not found:
        raise MatrixError(f"--baseline-python: there is no interpreter at {path}. Name one, such as old/bin/python.")
    return found
