"""`exportgate setup`: the installs that an extra cannot express."""

import os
import shlex
import site
import subprocess
import sys

from exportgate.core import libraries
from exportgate.models.clients import CLIENTS

_BORROW = (
    "import os, pathlib, sys, sysconfig; "
    "pathlib.Path(sysconfig.get_path('purelib'), 'outer.pth').write_text(sys.argv[1].replace(os.pathsep, os.linesep))"
)


def commands(what: str) -> list[list[str]]:
    pip = [sys.executable, "-m", "pip"]
    if what in CLIENTS:
        python = libraries.own_python(what)
        venv = [sys.executable, "-m", "venv", "--without-pip", str(python.parent.parent)]
        # Its own packages come first, and it finds PyTorch and pip among ours, which spares a second copy.
        borrow = [str(python), "-c", _BORROW, os.pathsep.join(site.getsitepackages())]
        return [venv, borrow, [str(python), "-m", "pip", "install", "--no-warn-conflicts", *CLIENTS[what].packages]]
    # The two builds of ONNX Runtime write the same files, so removing one after the fact would break the other.
    release = libraries.version("onnxruntime|onnxruntime-gpu")
    return [
        [*pip, "uninstall", "--yes", "onnxruntime", "onnxruntime-gpu"],
        [*pip, "install", "onnxruntime-gpu[cuda,cudnn]" + (f"=={release}" if release else "")],
    ]


def set_up(what: str) -> int:
    planned = commands(what)
    if what == "gpu":
        # Nothing is removed until pip has found what will replace it.
        planned.insert(0, [*planned[-1], "--dry-run"])
    print(f"Setting up {what}: {shlex.join(planned[-1][3:])}", flush=True)
    for command in planned:
        # pip reports that it cannot remove our own packages from a client's interpreter, which is as it should be.
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        if result.returncode:
            print(f"$ {shlex.join(command)}\n{result.stdout.decode(errors='replace')}")
            print(f"exportgate: that command failed. Mend what it reports, and run `exportgate setup {what}` again.")
            return 1
    return 0
