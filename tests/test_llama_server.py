"""The client llama-server. It is no part of `make setup`, so the real one is run only where it is installed."""

import os
import shutil

import psutil
import pytest

from exportgate.core.errors import GateError
from exportgate.models.clients import llama_server
from exportgate.models.clients.base import Serving
from exportgate.models.clients.interpreters import releases
from tests import gate

VARIABLE = "EXPORTGATE_LLAMA_SERVER"


def test_a_missing_program_is_named_with_its_cure(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "gone"))
    with pytest.raises(GateError, match=f"is missing.*set {VARIABLE}"):
        releases(llama_server.CLIENT)


def test_it_is_started_offline_on_loopback_with_a_key_and_an_early_exit_is_an_error(monkeypatch, tmp_path):
    program = tmp_path / "llama-server"
    program.write_text(f'#!/bin/sh\necho "$@ host=$LLAMA_ARG_HOST key=${{#LLAMA_API_KEY}}" > {tmp_path}/seen\nexit 3\n')
    program.chmod(0o755)
    for name, value in {VARIABLE: str(program), "LLAMA_ARG_HOST": "elsewhere", "LLAMA_API_KEY": ""}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(GateError, match="exited with code 3"):
        llama_server.LlamaServer(Serving(tmp_path, tmp_path / "model.gguf", "text-generation"))
    seen = (tmp_path / "seen").read_text()
    assert all(words in seen for words in ("--host 127.0.0.1", "--offline", "host= key=64"))


@pytest.mark.skipif(not shutil.which(os.environ.get(VARIABLE, "llama-server")), reason="llama-server is not installed")
def test_a_real_checkpoint_is_served_rightly_and_the_server_is_stopped(tmp_path, store):
    options = "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--target=gguf-q8_0", "--client=llama-server"
    outcome = gate.run(tmp_path, *options, f"--store={store}", "-k", "test_client")
    assert outcome.code == 0, outcome.output
    assert not [each for each in psutil.process_iter(["cmdline"]) if str(store) in " ".join(each.info["cmdline"] or ())]
