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
from exportgate.tasks import WITHOUT_SIGHT

from .onnx import ONNX
from .onnx_dynamic import CPU_OPTION, DYNAMIC, serving_cpu

_SCRIPT = Path(__file__).with_name("_optimum_script.py")
# optimum's names for tasks, where they differ.
_NAMES = {"text-ranking": "text-classification", "image-feature-extraction": "feature-extraction"}
_CURE = "Run `exportgate setup optimum`, or set EXPORTGATE_OPTIMUM_PYTHON to a Python that has optimum-onnx."


def _python(options: Mapping[str, Any]) -> str:
    return str(Path(options["python"] or os.environ.get("EXPORTGATE_OPTIMUM_PYTHON") or optimum_python()).expanduser())


def _obstacle(options: Mapping[str, Any]) -> str | None:
    found = shutil.which(_python(options))
    return None if found else f"optimum runs in a Python of its own, and there is none at {_python(options)}. {_CURE}"


def _ask(options: Mapping[str, Any], command: str, **arguments: Any) -> dict[str, Any]:
    # -I keeps our own packages out of that interpreter.
    words = [_python(options), "-I", str(_SCRIPT), command, json.dumps(arguments, default=str)]
    result = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    try:
        reply: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise GateError(f"optimum's interpreter exited with code {result.returncode}. {_CURE}") from None
    if "error" in reply:
        raise GateError(f"{reply['error']} {_CURE if command == 'versions' else ''}".strip())
    return reply


def _versions(options: Mapping[str, Any]) -> dict[str, Any]:
    return _ask(options, "versions") | {"script": file_digest(_SCRIPT)}


def export(job: Job) -> None:
    if job.checkpoint.model_class:
        raise GateError("optimum cannot load a class of your own. Use the target onnx.")
    name = job.source.task.name
    with respelled(job.checkpoint.folder, job.folder) as source:
        _ask(
            job.options,
            "export",
            source=source,
            folder=job.folder,
            task=_NAMES.get(name, name) + ("-with-past" if job.options["cache"] and job.source.facts.decoder else ""),
            opset=job.options["opset"],
            no_post_process=job.options["no_post_process"],
            trust_remote_code=job.checkpoint.trust_remote_code,
        )
        # Version 5 keeps in tokenizer.json what version 4 looks for in the config, and then writes its defaults over.
        if "backend" in (read_json(source / TOKENIZER_CONFIG) or {}):
            for file in (file for file in (source / TOKENIZER_CONFIG, source / "tokenizer.json") if file.exists()):
                shutil.copyfile(file, job.folder / file.name)


def quantise(job: Job) -> None:
    from exportgate.make.deriving import private_copy

    with private_copy(job.made_from, job.folder) as source:
        _ask(job.options, "quantise", source=source, folder=job.folder, cpu=serving_cpu(job))


def _limits(options: Mapping[str, Any]) -> Limits:
    """optimum-onnx 0.1 traces TrOCR's cached decoder on one token, which leaves the causal mask out of it."""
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
    tasks=WITHOUT_SIGHT,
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
