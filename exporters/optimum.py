"""`optimum` and `optimum-int8`: what optimum's own exporter and quantiser write.

optimum needs an older transformers than ours, so it runs in an interpreter of its own.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from exportgate.core.digests import file_digest
from exportgate.core.errors import GateError
from exportgate.core.libraries import optimum_python
from exportgate.core.limits import Limits
from exportgate.make.target import Job, Option, Target
from exportgate.sources.config_files import read_json
from exportgate.sources.older_transformers import TOKENIZER_CONFIG, respelled
from exportgate.tasks import TRANSFORMERS_TASKS, WITHOUT_VISION_LANGUAGE

from .onnx import ONNX
from .onnx_dynamic import CPU_OPTION, DYNAMIC, serving_cpu

_SCRIPT = Path(__file__).with_name("_optimum_script.py")
# optimum's names for tasks, where they differ.
_TASK_NAMES = {"text-ranking": "text-classification", "image-feature-extraction": "feature-extraction"}
_HOW_TO_INSTALL = "Run `exportgate setup optimum`, or set EXPORTGATE_OPTIMUM_PYTHON to a Python that has optimum-onnx."


def export(job: Job) -> None:
    """Have optimum export the checkpoint, from a copy whose settings transformers 4 can read."""
    if job.checkpoint.model_class:
        raise GateError("optimum cannot load a class of your own. Use the target onnx.")
    with respelled(job.checkpoint.folder, job.folder) as source:
        _run_script(
            job.options,
            "export",
            source=source,
            folder=job.folder,
            task=_optimum_task(job),
            opset=job.options["opset"],
            no_post_process=job.options["no_post_process"],
            trust_remote_code=job.checkpoint.trust_remote_code,
        )
        _restore_tokenizer(source, job.folder)


def quantise(job: Job) -> None:
    """Have optimum quantise the parent's graphs dynamically."""
    from exportgate.make.deriving import private_copy

    with private_copy(job.made_from, job.folder) as source:
        _run_script(job.options, "quantise", source=source, folder=job.folder, cpu=serving_cpu(job))


def _optimum_task(job: Job) -> str:
    name = _TASK_NAMES.get(job.source.task.name, job.source.task.name)
    if job.options["cache"] and job.source.facts.decoder:
        return f"{name}-with-past"
    return name


def _restore_tokenizer(source: Path, folder: Path) -> None:
    """Put back the source's tokenizer files, if transformers 5 saved them.

    transformers 5 keeps in tokenizer.json what 4 looks for in the config, and 4 then writes its defaults over it.
    """
    saved_by_version_5 = "backend" in (read_json(source / TOKENIZER_CONFIG) or {})
    if not saved_by_version_5:
        return
    for name in (TOKENIZER_CONFIG, "tokenizer.json"):
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def _python(options: Mapping[str, Any]) -> str:
    """Return the interpreter in which optimum runs."""
    chosen = options["python"] or os.environ.get("EXPORTGATE_OPTIMUM_PYTHON") or optimum_python()
    return str(Path(chosen).expanduser())


def _run_script(options: Mapping[str, Any], function: str, **arguments: Any) -> dict[str, Any]:
    """Call a function of `_optimum_script.py` in optimum's interpreter, and return its reply."""
    # -I keeps our own packages out of that interpreter.
    command = [_python(options), "-I", str(_SCRIPT), function, json.dumps(arguments, default=str)]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    try:
        reply: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise GateError(f"optimum's interpreter exited with code {result.returncode}. {_HOW_TO_INSTALL}") from None
    if "error" not in reply:
        return reply
    if function == "versions":
        # Reading the versions fails only where optimum is not installed.
        raise GateError(f"{reply['error']} {_HOW_TO_INSTALL}")
    raise GateError(reply["error"].strip())


def _obstacle(options: Mapping[str, Any]) -> str | None:
    """Return the message that says that optimum's interpreter is missing, or None if it is there."""
    if shutil.which(_python(options)):
        return None
    return f"optimum runs in a Python of its own, and there is none at {_python(options)}. {_HOW_TO_INSTALL}"


def _versions(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the artifact's key needs of optimum's interpreter: its libraries' releases, and our script."""
    return _run_script(options, "versions") | {"script": file_digest(_SCRIPT)}


def _limits(options: Mapping[str, Any]) -> Limits:
    """Return the limits on inputs: an image-to-text decoder cannot go on from its cache with several tokens.

    optimum-onnx 0.1 traces TrOCR's cached decoder on one token, which leaves the causal mask out of it.
    """
    return Limits(chunks="none" if options["task"] == "image-to-text" else "any")


OPTIMUM = Target(
    name="optimum",
    export=export,
    runtime=ONNX.runtime,
    options={
        "opset": Option(None, int),
        "no_post_process": Option(False, bool),
        "cache": Option(True, bool),
        "python": Option(None, str),
    },
    environment=_versions,
    precondition=_obstacle,
    limits=_limits,
    tasks=tuple(task for task in WITHOUT_VISION_LANGUAGE if task in TRANSFORMERS_TASKS),
)
TARGETS = [
    OPTIMUM,
    replace(
        OPTIMUM,
        name="optimum-int8",
        export=quantise,
        parent=OPTIMUM,
        options={"cpu": CPU_OPTION},
        precision=DYNAMIC,
        environment=None,
    ),
]
