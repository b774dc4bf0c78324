"""`exportgate setup`: the installs that an extra cannot express."""

import os
import shlex
import site
import subprocess
import sys

from exportgate.cli.gpu_setup import gpu_commands
from exportgate.core import libraries
from exportgate.models.clients import CLIENTS

Command = list[str]

# A program that adds the folders in its argument to the end of its own interpreter's path.
_ADD_TO_PATH = (
    "import os, pathlib, sys, sysconfig; "
    "pathlib.Path(sysconfig.get_path('purelib'), 'outer.pth').write_text(sys.argv[1].replace(os.pathsep, os.linesep))"
)


def set_up(what: str) -> int:
    """Set up a client, or "gpu", and return the exit code."""
    commands = _client_commands(what) if what in CLIENTS else gpu_commands()
    _python, _dash_m, _pip, *install_arguments = commands[-1]
    print(f"Setting up {what}: {shlex.join(install_arguments)}", flush=True)
    for command in commands:
        # The output is shown only on failure. pip reports that it cannot remove our own packages from a client's
        # interpreter, which is as it should be.
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        if result.returncode:
            print(f"$ {shlex.join(command)}\n{result.stdout.decode(errors='replace')}")
            print(f"exportgate: that command failed. Mend what it reports, and run `exportgate setup {what}` again.")
            return 1
    return 0


def _client_commands(client: str) -> list[Command]:
    """Return the commands that give a serving library an environment of its own."""
    python = libraries.own_python(client)
    create = [sys.executable, "-m", "venv", "--without-pip", str(python.parent.parent)]
    # Its own packages come first, and it finds PyTorch and pip among ours, which spares a second copy.
    borrow_ours = [str(python), "-c", _ADD_TO_PATH, os.pathsep.join(site.getsitepackages())]
    install = [str(python), "-m", "pip", "install", "--no-warn-conflicts", *CLIENTS[client].packages]
    return [create, borrow_ours, install]
