"""The HTTP side of the stand-in server, which listens on loopback only."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class TooLong(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
    """Sends what the server's `api` answers."""

    def do_GET(self):
        api = self.server.api
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        given = self.headers.get("authorization", "")
        if api.deployment.key and given != f"Bearer {api.deployment.key}":
            return self.send(401, {"error": {"message": f"{given.removeprefix('Bearer ')} is not a key"}})
        try:
            reply = api.answer(self.path.strip("/"), body)
        except TooLong:
            return self.send(400, {"error": {"message": "The prompt is longer than the context."}})
        if not isinstance(reply, list):
            return self.send(404 if reply is None else 200, reply)
        self.send(200, b"", {"content-type": "text/event-stream"})
        for event in [*map(json.dumps, reply), "[DONE]"]:
            time.sleep(api.deployment.seconds_per_token)
            self.wfile.write(f"data: {event}\n\n".encode())
        return None

    do_POST = do_GET

    def send(self, status, reply, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def listening(api, handler=Handler):
    """Yield a server on a free port of loopback, with its `url`. Its `api` may be replaced while it runs."""
    ThreadingHTTPServer.request_queue_size = 32
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.api, server.url = api, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
