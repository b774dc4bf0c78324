"""`exportgate record`: runs a source once, and saves all that the checks need of it."""

import os
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from exportgate.core.errors import GateError, MatrixError, WorkerLost, disk_cure
from exportgate.core.private import in_full
from exportgate.matrix.schema import Cell, Foreign, ModelEntry
from exportgate.matrix.selection import single_model
from exportgate.plugin.suites import all_checks
from exportgate.run.recorder import record, recorded_name
from exportgate.run.run_config import RunConfig
from exportgate.run.steps import CellContext
from exportgate.sources.recording_file import read_header
from exportgate.store.objects import Store
from exportgate.timing.lock import TimingLock

# A recording is made of the models that take longest, and whoever makes one can interrupt it.
_TIMEOUT_SECONDS = 7 * 24 * 3600


def record_model(source: str, output: Path, inputs: str | None, task: str | None, gpu: bool) -> list[str]:
    """Write a source's recording to `output`, and return the lines that say so."""
    model = single_model(source, Path.cwd(), None, task, inputs)
    model = replace(model, inputs=model.inputs and Path(os.path.normpath(model.inputs)), timeout=_TIMEOUT_SECONDS)
    _refuse_to_overwrite(output, model)
    # Beside the output, since the system's folder for such files is often too small.
    scratch = output.resolve().with_name(f"{output.name}.unfinished")
    try:
        context = CellContext.of(Cell(model, Foreign("recording", output)), _run_config(scratch))
        header = record(context, all_checks(), output, gpu)
    except OSError as error:
        raise GateError(f"Cannot write {output}: {error}. {disk_cure(error, '--output')}") from None
    except WorkerLost as error:
        raise GateError(
            f"{in_full(str(error))}\nThe log and the answers so far are in {scratch}. Run it again to go on."
        ) from None
    except GateError as error:
        shutil.rmtree(scratch, ignore_errors=True)
        raise type(error)(in_full(str(error))) from None
    shutil.rmtree(scratch)

    revision = f" at revision {header.revision}" if header.revision else ""
    lines = [f"Recorded {header.source}{revision} in {output} ({output.stat().st_size / 1e6:,.1f} MB)."]
    if header.inputs:
        lines.append(f"The file holds your inputs, {header.inputs}. Share it only where you would share those.")
    command = shlex.join(["exportgate", "run", f"--reference={output}"])
    return [*lines, f"Use it with `{command}`, and --artifact=PATH or --endpoint=URL."]


def _refuse_to_overwrite(output: Path, model: ModelEntry) -> None:
    """Raise MatrixError if something other than an earlier recording of the same model is at the output's path."""
    if output.is_dir():
        raise MatrixError(f"{output} is a folder. Give --output the name of a file, such as {output / 'model.zip'}.")
    if not output.exists() or not output.stat().st_size:
        return
    with suppress(GateError):
        if read_header(output).source == recorded_name(model):
            return
    raise MatrixError(f"{output} exists, and is no recording of this model. Remove it, or choose another --output.")


def _run_config(scratch: Path) -> RunConfig:
    def tell(message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    return RunConfig(
        store=Store(scratch / "store"),
        logs=scratch / "logs",
        seed=0,
        tell=tell,
        timing_lock=TimingLock(tell),
        home=Path.cwd(),
        threads=0,
        rounds=0,
        seconds=0,
        saves_baseline=False,
        baseline_python=None,
    )
