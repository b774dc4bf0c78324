"""A worker in a new interpreter, ours or another, that has imported nothing it does not need."""

import contextlib
import json
import os
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from exportgate.core.errors import GateError

# Another interpreter gets this package, and none of the libraries that lie beside it.
_START = """
import importlib.util, json, sys
descriptor, log, package, path = json.loads(sys.argv[1])
if sys.version_info < (3, 11):
    sys.exit("exportgate needs Python 3.11 or later.")
if path:
    sys.path[:] = path
else:
    spec = importlib.util.spec_from_file_location("exportgate", package)
    sys.modules["exportgate"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["exportgate"])
from exportgate.workers.serve import serve_descriptor
serve_descriptor(descriptor, log)
"""


class Interpreter:
    """A subprocess with the methods of a multiprocessing.Process that a Worker uses."""

    def __init__(self, python: str, connection: Connection, log: Path, environment: dict[str, str]) -> None:
        is_ours = python == sys.executable
        package = Path(__file__).parents[1] / "__init__.py"
        search_path = [os.fspath(entry) for entry in sys.path] if is_ours else None
        settings = [connection.fileno(), str(log), str(package), search_path]
        # -I keeps our environment variables and working folder out of another interpreter's imports.
        options = [] if is_ours else ["-I"]
        try:
            with log.open("ab") as noise:
                self._process = subprocess.Popen(
                    [python, *options, "-c", _START, json.dumps(settings)],
                    stdin=subprocess.PIPE,
                    stdout=noise,
                    stderr=noise,
                    pass_fds=[connection.fileno()],
                    env=environment,
                )
        except OSError as error:
            raise GateError(f"Cannot start {python}: {error.strerror}. Name a Python interpreter.") from None
        self.pid = self._process.pid

    @property
    def exitcode(self) -> int | None:
        return self._process.poll()

    def is_alive(self) -> bool:
        return self.exitcode is None

    def kill(self) -> None:
        self._process.kill()

    def join(self, timeout: float | None = None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=timeout)
