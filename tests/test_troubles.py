"""After each kind of trouble: a clear message, no worker left, the earlier artifact in place, and a good next run."""

import http.server
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
import pytest

from exportgate.core import hardware
from exportgate.core.errors import GateError, redact
from exportgate.sources import free_space
from exportgate.sources.checkpoint import Checkpoint
from tests import gate

TOKEN = "hf_" + "secret" * 6
MODELS = ("killed", "full", "crash", "hang")


def write(folder, troubles):
    text = ""
    for model, trouble in troubles.items():
        text += f'[targets.t-{model}]\nbase = "troubled"\ntrouble = "{trouble}"\n'
        text += f'[models.{model}]\nminiature = "llama"\ntargets = ["t-{model}"]\n' + "timeout = 8\n" * (
            trouble == "hang"
        )
    gate.use_backends(gate.write_matrix(folder, text), "tests.troubles")
    return folder


@pytest.fixture(scope="module")
def links(tmp_path_factory, store):
    """Each cell's link, and the good build that it leads to."""
    folder = write(tmp_path_factory.mktemp("before"), dict.fromkeys(MODELS, ""))
    outcome = gate.run(folder, f"--store={store}", "-k", "test_valid")
    assert outcome.code == 0, outcome.output
    return {model: (link := store / model / f"t-{model}", link.resolve()) for model in MODELS}


@contextmanager
def stuck(folder, store, moment):
    command = [
        sys.executable,
        "-m",
        "pytest",
        f"--store={store}",
        "-k",
        "test_self_contained",
        "--save-baseline=b.json",
    ]
    settings = {"env": {**os.environ, "TROUBLE": moment}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # A job in the background hands on that it ignores Ctrl-C.
    settings["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **settings) as process:
        while not (folder / "reached").exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.1)
        family = psutil.Process(process.pid).children(recursive=True)
        try:
            yield process
        finally:
            process.kill()
    _, left = psutil.wait_procs(family, timeout=10)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


def test_kill_during_an_export_then_ctrl_c_during_a_check_then_a_run_that_works(tmp_path, store, links):
    link, good = links["killed"]
    with stuck(write(tmp_path, {"killed": "new"}), store, "export"):
        busy = gate.run(tmp_path, f"--store={store}", "--dry-run", command=("exportgate", "gc"))
        assert (busy.code, "A run is using" in busy.output) == (1, True)
    (tmp_path / "reached").unlink()
    with stuck(tmp_path, store, "check") as process:
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, "exporting t-killed" in output, "Traceback" in output) == (2, True, False)
    assert (link.resolve(), (tmp_path / "b.json").exists()) == (good, False)
    assert gate.run(tmp_path, f"--store={store}", "-k", "test_self_contained").code == 0
    assert link.resolve() != good


@pytest.fixture(scope="module")
def refusing_hub():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401 if "private" in self.path else 400, f"Cannot serve {self.headers['Authorization']}")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def troubled(tmp_path_factory, store, links, refusing_hub):
    folder = write(tmp_path_factory.mktemp("troubled"), {name: name for name in ("full", "crash", "hang")})
    with (folder / "models.toml").open("a") as file:
        file.write('[models.private]\nsource = "a/private"\n[models.down]\nsource = "a/down"\n')
    environment = {"HF_ENDPOINT": refusing_hub, "HF_TOKEN": TOKEN, "HF_HOME": str(folder / "hub"), "NO_PROXY": "*"}
    return folder, gate.run(folder, f"--store={store}", "-k", "test_self_contained", environment=environment)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("full/t-full", "the disk is full"),
        ("crash/t-crash", "crashed (SIGABRT) while running"),
        ("hang/t-hang", "at the cell's limit of 8 s"),
        ("private/onnx", "hf auth login"),
        ("down/onnx", "Check the connection"),
    ],
)
def test_the_trouble_costs_one_cell_and_no_artifact(troubled, links, cell, message):
    _, outcome = troubled
    assert (outcome.code, outcome.cells[cell]["status"]) == (1, "error")
    assert message in outcome.cells[cell]["checks"][0]["message"]
    assert "Traceback" not in outcome.output
    if (model := cell.partition("/")[0]) in links:
        assert links[model][0].resolve() == links[model][1]


def test_a_token_reaches_no_output_and_no_file(troubled):
    folder, outcome = troubled
    texts = [outcome.output, *(file.read_text() for file in (folder / "reports").rglob("*") if file.is_file())]
    assert "Cannot serve Bearer ***" in outcome.output
    assert not any(TOKEN in text for text in texts)
    assert redact("https://me:password@host/x") == "https://***@host/x"


def test_too_little_room_is_said_beforehand(llama_checkpoint, tmp_path, monkeypatch):
    free_space.require_memory(Checkpoint(llama_checkpoint, ""))
    monkeypatch.setattr(hardware, "free_memory", lambda: 100_000)
    with pytest.raises(GateError, match="of memory is free"):
        free_space.require_memory(Checkpoint(llama_checkpoint, ""))
    with pytest.raises(GateError, match="Exporting takes"):
        free_space.require_disk(tmp_path / "not yet", 10**18, "Exporting", "")
