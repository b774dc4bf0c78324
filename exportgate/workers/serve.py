"""The inside of a worker."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError, NotApplicable, Refused, redact, summarise
from exportgate.workers import telemetry
from exportgate.workers.wire import Call, encode


def serve_descriptor(descriptor: int, log: str) -> None:
    """Serve in a new interpreter, which has inherited its connection as a file descriptor."""
    serve(Connection(descriptor), Path(log), dict(os.environ))


def serve(connection: Connection, log: Path, environment: dict[str, str]) -> None:
    """Answer calls until the connection closes. Each reply is a result and an error, of which one is None."""
    _set_up_process(log, environment)
    # The object that the worker holds, such as a model. The list is empty until there is one.
    held: list[Any] = []
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        reply = _reply_to(message, held)
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        connection.send_bytes(encode(reply))


def _set_up_process(log: Path, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update({**environment, **telemetry.OPT_OUTS})
    with log.open("ab") as file:
        for stdout_or_stderr in (1, 2):
            os.dup2(file.fileno(), stdout_or_stderr)
    faulthandler.enable()
    threads = environment.get("OMP_NUM_THREADS", "")
    if "torch" in sys.modules and threads.isdecimal() and int(threads) > 0:
        # PyTorch read that variable when the server imported it.
        sys.modules["torch"].set_num_threads(int(threads))
    if sys.platform != "win32":
        # A group of our own: Ctrl-C is pytest's to handle, and programs that we start end with us.
        os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _reply_to(message: bytes, held: list[Any]) -> tuple[Any, Exception | None]:
    """Make a call. Only our own errors cross to pytest's process, which may not be able to import a library's."""
    try:
        call: Call = pickle.loads(message)
        result = call.function(*held, *call.arguments)
    except (GateError, NotApplicable, Refused) as error:
        return None, type(error)(str(error))
    except Exception as error:
        # On a full disk the log cannot be written, and the reply says why.
        with contextlib.suppress(OSError):
            print(redact(traceback.format_exc()), file=sys.stderr)
        return None, GateError(summarise(error))
    if call.holds_result:
        held[:] = [result]
        return None, None
    return result, None


def _end_with_parent() -> None:
    """Wait for pytest's process to end, however it does, and then end this one."""
    if parent := multiprocessing.parent_process():
        parent.join()
    else:
        # A new interpreter's stdin is a pipe from its parent, which never writes to it.
        os.read(0, 1)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
