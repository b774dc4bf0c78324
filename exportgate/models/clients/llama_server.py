"""Serves a GGUF file in llama-server, which is started on loopback and ends with its worker."""

import os
import secrets
import socket
import subprocess
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress

from exportgate.core.errors import GateError
from exportgate.models.base import Query, Reply
from exportgate.models.clients.base import Client, Server, Serving
from exportgate.models.clients.interpreters import program_of
from exportgate.models.http.replies import Completion, Refusal

_HOST = "127.0.0.1"
# llama-server takes its key from this variable, so no other user of the machine sees it among its arguments.
_KEY_VARIABLE = "LLAMA_API_KEY"
# Its default is all that the model has positions for, whose cache may take more memory than the weights.
_CONTEXT = 8192
_ROUNDING_OFF = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
# The cell's own time-out ends a worker that waits for longer.
_TIMEOUT_SECONDS = 24 * 3600


class LlamaServer(Server):
    """A GGUF file, as llama-server's OpenAI API answers for it."""

    # Its cache is in fp16, and so is its attention.
    rounds = True

    def __init__(self, serving: Serving) -> None:
        from exportgate.models.http.server import ServerModel
        from exportgate.models.http.transport import Transport

        super().__init__(serving)
        port = _free_port()
        os.environ[_KEY_VARIABLE] = secrets.token_hex()
        # Each of its options can also be set by such a variable.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
        process = subprocess.Popen(_command(serving, port), env=environment, stdin=subprocess.DEVNULL)
        weakref.finalize(self, process.kill)
        _wait_until_loaded(process, port)
        self._api = ServerModel(Transport(f"http://{_HOST}:{port}/v1", _KEY_VARIABLE, _TIMEOUT_SECONDS), "model")

    def tokens(self, query: Query) -> list[int]:
        """Return the ids of a text or a chat, by the server's own tokenizer and chat template."""
        text = self._api.render(query) if query.chat else query.text
        ids = None if text is None else self._api.tokenize(text)
        if ids is None:
            raise GateError("it could not render or tokenize a prompt. The cell's log has its reason.")
        return ids

    def generate(self, queries: Sequence[Query], limit: int) -> list[Reply]:
        """Return its greedy replies. The queries are sent at the same time, so that it batches them."""
        return [_reply(result) for result in self._api.complete_together(queries, limit, top_logprobs=0)]


def _command(serving: Serving, port: int) -> list[str]:
    command = [program_of(CLIENT), "--model", str(serving.graph), "--ctx-size", str(_CONTEXT), "--n-gpu-layers", "0"]
    command += ["--host", _HOST, "--port", str(port), "--offline", "--no-webui"]
    # The source's reply has its thoughts in its text.
    command += ["--reasoning-format", "none"]
    if serving.threads:
        command += ["--threads", str(serving.threads)]
    return [*command, *_ROUNDING_OFF] if serving.exact else command


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_until_loaded(process: "subprocess.Popen[bytes]", port: int) -> None:
    """Wait until the server has loaded its model. Until then it does not listen, or answers 503."""
    import httpx2

    while process.poll() is None:
        with suppress(httpx2.TransportError):
            if httpx2.get(f"http://{_HOST}:{port}/health", trust_env=False).is_success:
                return
        time.sleep(0.05)
    raise GateError(f"it exited with code {process.returncode}. The cell's log has its reason.")


def _reply(result: Completion | Refusal) -> Reply:
    if isinstance(result, Refusal):
        raise GateError(f"it refuses a request: {result}.")
    return Reply(result.text)


CLIENT = Client(
    name="llama-server", server=LlamaServer, suffixes=(".gguf",), tasks=("text-generation",), program="llama-server"
)
