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
from exportgate.workers.wire import encode


def serve_descriptor(descriptor: int, log: str) -> None:
    serve(Connection(descriptor), Path(log), dict(os.environ))


def serve(connection: Connection, log: Path, environment: dict[str, str]) -> None:
    """Answer requests until the connection closes. A request either makes the held object, or calls a function."""
    os.environ.clear()
    os.environ.update({**environment, **telemetry.OPT_OUTS})
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable()
    if (torch := sys.modules.get("torch")) and environment.get("OMP_NUM_THREADS", "").lstrip("0").isdecimal():
        # It read that variable when the server imported it.
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    if sys.platform != "win32":
        # A group of our own: Ctrl-C is pytest's to handle, and programs that we start end with us.
        os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    held: list[Any] = []
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        reply: tuple[Any, Exception | None]
        try:
            hold, function, arguments = pickle.loads(request)
            result = function(*held, *arguments)
            if hold:
                held, result = [result], None
            reply = result, None
        except (GateError, NotApplicable, Refused) as error:
            reply = None, type(error)(str(error))
        except Exception as error:
            # On a full disk the log cannot be written, and the reply says why.
            with contextlib.suppress(OSError):
                print(redact(traceback.format_exc()), file=sys.stderr)
            reply = None, GateError(summarise(error))
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        connection.send_bytes(encode(reply))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    else:
        os.read(0, 1)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
