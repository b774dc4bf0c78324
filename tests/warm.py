"""Runs each command that it reads in a process of its own, with one server of workers for them all.

That server takes ten seconds to import PyTorch, and the tests start dozens of runs.
The arguments name more modules for it to import.
"""

import json
import multiprocessing
import os
import runpy
import sys
from importlib import import_module
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

ROOT = str(Path(__file__).parents[1])
PRELOAD = (
    "onnxruntime openvino nncf onnxscript.optimizer onnxscript.function_libs.torch_lib.ops "
    "exportgate.make.tracing.exporting"
)


def run(folder, module, arguments, environment, output):
    os.chdir(folder)
    os.environ.update(environment)
    sys.path[0], sys.argv[1:] = folder, arguments
    descriptor = os.open(output, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    # It is not this process's child, so it cannot be waited for.
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    os.environ["EXPORTGATE_PRELOAD"] = PRELOAD
    multiprocessing.set_forkserver_preload(["exportgate.workers.preload"])
    # Only the server is to find tests.preload.
    with mock.patch.dict(os.environ, PYTHONPATH=ROOT, EXPORTGATE_PRELOAD=f"{PRELOAD} tests.preload"):
        forkserver.ensure_running()
    # Half of a short run's time. None of these is a plugin, which pytest would have to import itself.
    for name in ("pytest", "pygments.lexers.python", "numpy", "filelock", "psutil", "msgspec", "jinja2", "asyncio"):
        import_module(name)
    while line := sys.stdin.readline():
        if not (child := os.fork()):
            run(*json.loads(line))
            break
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
