"""Checkpoints from a hub that refuses, stumbles or cannot be reached. The hub is a stand-in on loopback."""

import hashlib
import http.server
import json
import re
import threading
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from exportgate.core.errors import GateError
from exportgate.matrix.schema import Source
from exportgate.run.checkpoints import resolve
from exportgate.sources.checkpoint import Checkpoint, files_in
from exportgate.sources.hub_exports import Address, list_files
from exportgate.sources.pretrained import companion_files
from exportgate.workers.worker import WorkerLauncher

OLD, NEW = "a" * 40, "b" * 40
NEEDED = {
    "config.json": "{}",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}),
    "one.safetensors": "1",
    "two.safetensors": "2",
    "tokenizer_config.json": '{"vocab_file": "/home/ann/words.bpe"}',
    "words.bpe": "w",
    "bpe.codes": "c",
}
FILES = NEEDED | dict.fromkeys(["model.fp16.safetensors", "pytorch_model.bin", "README.md", "other.bpe"], "x")
HANG_UP = 0


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as the hub does.

    `server.troubles` holds the statuses of its next answers to a listing, and `server.withheld` those for some files.
    """

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        status, commit, body = self.answer_listing(path) if path.startswith("/api/") else self.answer_file(path)
        if status == HANG_UP:
            return
        self.send_response(status)
        etag = hashlib.sha256(body.encode()).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": etag, "Content-Length": len(body)}
        for name, value in (headers | self.server.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def answer_listing(self, path):
        status = self.server.troubles.pop(0) if self.server.troubles else 200
        commit = OLD if path.endswith(OLD) else self.server.main
        files = [{"rfilename": name, "size": 1} for name in FILES]
        return status, commit, json.dumps({"sha": commit, "siblings": files, "cardData": {"license": "mit"}})

    def answer_file(self, path):
        commit, name = path.split("/resolve/")[1].split("/", 1)
        body = FILES[name]
        if name.endswith(".safetensors"):
            # Each commit has other weights.
            body += commit
        return self.server.withheld.get(name, 200), commit, body

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main = OLD
        server.troubles = []
        server.withheld = {}
        server.headers = {}
        # The seconds that the client has asked to sleep.
        server.waits = []
        url = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_ASSETS_CACHE": tmp_path / "assets",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setattr("time.sleep", server.waits.append)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


class Here(WorkerLauncher):
    """A launcher that runs its work in this process."""

    def run(self, doing, function, *arguments):
        return function(*arguments)


def fetch(revision=None):
    return resolve(Source(hub_id="a/b", revision=revision), None, None, Here(Path(), 0, lambda message: None))


def test_only_what_the_index_and_the_tokenizer_name_is_fetched(hub):
    found = fetch()
    assert ({file.name for file in found.folder.iterdir()}, found.commit, found.notes) == (set(NEEDED), OLD, ())
    assert found.licence == "mit"
    assert {"bpe.codes", "words.bpe"} <= set(companion_files(found))
    assert huggingface_hub.try_to_load_from_cache("a/b", "config.json") == str(found.folder / "config.json")


def test_every_file_that_a_tokenizer_of_transformers_reads_is_fetched_and_exported(tmp_path):
    sources = Path(find_spec("transformers").origin).parent.glob("models/*/tokenization_*.py")
    tables = (table for file in sources for table in re.findall(r"(?s)VOCAB_FILES_NAMES = \{.*?\}", file.read_text()))
    names = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    for name in names:
        (tmp_path / name).touch()
    assert "bpe.codes" in names
    assert set(files_in(tmp_path)) == set(companion_files(Checkpoint(tmp_path, ""))) == names


@pytest.mark.exports
@pytest.mark.parametrize("ask", [fetch, lambda: list_files(Address("a/b"))], ids=["checkpoint", "export"])
@pytest.mark.parametrize(("status", "retries"), [(401, 0), (403, 0), (429, 5), (503, 5)])
def test_a_refusal_is_named_though_there_is_a_cached_copy(hub, ask, status, retries):
    fetch()
    hub.main, hub.troubles = NEW, [status] * 9
    hub.headers = {"X-Error-Message": "Invalid credentials in Authorization header"}
    with pytest.raises(GateError, match=f"Cannot fetch a/b: .*answers {status}"):
        ask()
    assert len(hub.waits) == retries


@pytest.mark.exports
@pytest.mark.parametrize("troubles", [[503, 502], [429], [HANG_UP, HANG_UP]])
def test_what_is_transient_is_tried_again(hub, troubles):
    old = fetch()
    hub.main, hub.troubles, hub.headers = NEW, list(troubles), {"Retry-After": "30"}
    new = fetch()
    assert (new.commit, new.notes, new.digest != old.digest) == (NEW, (), True)
    assert (hub.waits[0] > 30) == (HANG_UP not in troubles)


def test_a_cached_copy_is_used_aloud_and_only_if_it_is_whole(hub, monkeypatch):
    old = fetch()
    hub.troubles = [HANG_UP] * 99
    assert fetch().notes == ("the hub was not reached, so a/b is the cached commit aaaaaaaaaa",)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (fetch().digest, fetch().notes[0][:21]) == (old.digest, "HF_HUB_OFFLINE is set")
    (old.folder / "two.safetensors").unlink()
    with pytest.raises(GateError, match=r"lacks two\.safetensors"):
        fetch()
    # As if another tool had filled the cache.
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", old.folder / "none")
    with pytest.raises(GateError, match=r"lacks two\.safetensors"):
        fetch()


def test_a_download_that_is_refused_half_way_never_gives_the_old_weights(hub):
    fetch()
    hub.main, hub.withheld = NEW, {"two.safetensors": 403}
    with pytest.raises(GateError, match=r"Cannot fetch two\.safetensors of a/b: it is withheld"):
        fetch()
    hub.troubles = [HANG_UP] * 99
    with pytest.raises(GateError, match="The cached commit bbbbbbbbbb lacks"):
        fetch()


def test_a_commit_cannot_be_stale_so_its_cached_copy_outlasts_an_outage(hub):
    old = fetch(OLD)
    hub.troubles = [503] * 6 + [403]
    assert fetch(OLD) == old
    with pytest.raises(GateError, match="answers 403"):
        fetch(OLD)
