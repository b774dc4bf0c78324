"""Whole runs: alone, under xdist, on remote workers and in shards."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from exportgate.plugin.distributed import _host, _model_in
from tests import gate

MATRIX = """
[models.first]
miniature = "llama"
targets = ["onnx", "openvino"]
[models."second-2.0"]
miniature = "llama"
targets = ["safetensors"]
[models.big]
source = "nobody/nothing"
large = true
"""
CELLS = ["first/onnx", "first/openvino", "second-2.0/safetensors"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return gate.write_matrix(tmp_path_factory.mktemp("spreading"), MATRIX)


@pytest.fixture(scope="module")
def shards(folder, store):
    runs = []
    for index in (1, 2):
        runs.append(gate.run(folder, f"--store={store}", f"--shard={index}/2", timed=True))
        shutil.copytree(folder / "reports", folder / "shards" / str(index))
    return runs


@pytest.fixture(scope="module")
def whole(folder, shards):
    return gate.run(folder, "shards", command=("exportgate", "merge"))


def test_shards_split_the_models_and_merge_joins_them(shards, whole):
    assert [list(shard.cells) for shard in shards] == [CELLS[:2], CELLS[2:]]
    assert (whole.code, whole.statuses()) == (0, dict.fromkeys(CELLS, "passed")), whole.output


def test_merge_fails_if_a_shard_is_missing(folder, shards):
    outcome = gate.run(folder, "shards/1", "shards/absent", command=("exportgate", "merge"))
    assert (outcome.code, "Shard 2/2 is missing" in outcome.output) == (1, True)


def test_a_whole_run_reports_every_check(whole, store):
    for name, cell in whole.cells.items():
        assert (cell["complete"], cell["miniature"], Path(cell["artifact"]["path"])) == (True, True, store / name)
        assert {"manifest.json", "config.json", "tokenizer.json", "generation_config.json"} <= set(
            cell["artifact"]["files"]
        )
        for check in cell["checks"]:
            if name.endswith("safetensors") and gate.name_of(check) == "test_no_randomness":
                assert check["message"] == "does not apply: this format does not show its operators"
                continue
            if not name.endswith("openvino") and gate.name_of(check) == "test_extra_graphs":
                assert check["message"] == "does not apply: its folder has no other graphs"
                continue
            # A miniature has no budgets, neither for its time nor for what OpenVINO loses on a CPU with bf16.
            unjudged = check["suite"] == "latency" or check.get("defaults", {}).get("arithmetic") == "bf16"
            found = check["status"], check["compared"] > 0, check.get("measured", False)
            assert found == (("skipped", False, True) if unjudged else ("passed", True, False))
        assert whole.check(name, "test_drawn_shapes")["metrics"]["cases"] >= 25
        assert whole.check(name, "test_stops_at_same_place")["metrics"]["stops_reached"] >= 1
        assert whole.check(name, "test_greedy_generation")["metrics"]["distinct_tokens"] >= 8
        assert len(whole.check(name, "test_not_broken")["by_layer"]) == 2
        assert json.loads((store / name / "manifest.json").read_bytes())["verdicts"][name]["complete"]
    assert "proves the graph, not any checkpoint" in whole.output


@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_remote_workers_in_other_folders_give_the_same_report_and_build_nothing_again(folder, store, whole, tmp_path):
    names = ("test_valid", "test_prompt", "test_drawn_shapes", "test_latency[")
    workers = [f"--tx=popen//chdir={tmp_path / name}" for name in "ab"]
    outcome = gate.run(
        folder,
        f"--store={store}",
        "--dist=load",
        *workers,
        "--benchmark-json=b.json",
        "-k",
        " or ".join(names),
        timed=True,
    )
    assert outcome.code == 0, outcome.output
    assert "exporting" not in outcome.output
    assert " in PyTorch" not in outcome.output
    assert "Left out (add --large)" in outcome.output

    def verdicts(run):
        checks = (check for cell in run.cells.values() for check in cell["checks"])
        return [(check["id"], check["status"]) for check in checks if any(f"::{name}" in check["id"] for name in names)]

    assert verdicts(outcome) == verdicts(whole)
    homes = [Path(cell["log"]).relative_to(tmp_path).parts[0] for cell in outcome.cells.values()]
    assert homes[0] == homes[1] != homes[2]
    entry = json.loads((folder / "b.json").read_bytes())["benchmarks"][0]["extra_info"]
    assert {"parity", "size_mb", "revision", "libraries", "hardware"} <= set(entry)


@contextmanager
def socket_worker(home):
    """Only this run's controller connects to it, and it serves that one connection."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = "import socket, sys; from execnet import gateway_base; from execnet.script import socketserver\n"
        script += "socketserver.execmodel = gateway_base.get_execmodel('thread')\n"
        script += "socketserver.startserver(socket.socket(fileno=int(sys.argv[1])))"
        command = [sys.executable, "-c", script, str(listener.fileno())]
        with subprocess.Popen(command, cwd=gate.write_matrix(home, MATRIX), pass_fds=[listener.fileno()]) as server:
            port = listener.getsockname()[1]
            listener.close()
            try:
                yield f"--tx=socket=127.0.0.1:{port}//chdir={home}"
            finally:
                server.kill()


@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_workers_behind_sockets_each_fill_a_store_of_their_own(tmp_path):
    with socket_worker(tmp_path / "a") as first, socket_worker(tmp_path / "b") as second:
        home = gate.write_matrix(tmp_path / "controller", MATRIX)
        outcome = gate.run(home, "--dist=load", first, second, "-k", "test_prompt or test_latency[", timed=True)
    assert (outcome.code, outcome.statuses()) == (0, dict.fromkeys(CELLS, "passed")), outcome.output
    stores = [[path.name for path in (tmp_path / name).glob("artifacts/[!.]*")] for name in "ab"]
    assert sorted(stores) == [["first"], ["second-2.0"]]
    assert not (home / "artifacts").exists()


DROPPING = """
import os, pytest

@pytest.mark.parametrize("number", range(9))
def test_dropping(number):
    os._exit(1)
"""


def test_a_remote_worker_that_drops_for_good_is_named_and_fails_the_run(tmp_path):
    for name in ("a", "controller"):
        (gate.write_matrix(tmp_path / name, MATRIX) / "test_own.py").write_text(DROPPING)
    with socket_worker(tmp_path / "a") as worker:
        outcome = gate.run(tmp_path / "controller", "--dist=load", worker, "-k", "test_dropping")
    assert (outcome.code, "INTERNALERROR" in outcome.output) == (1, False), outcome.output
    assert "dropped, and cannot be reached" in outcome.output
    assert "Some checks were not run" in outcome.output


def test_workers_are_told_apart_by_their_machine():
    specs = ["popen//chdir=a", "socket=127.0.0.1:8888", "ssh=-p 22 me@far//python=python3", "socket=far:8888//chdir=x"]
    assert list(map(_host, specs)) == ["", "", "far", "far"]


def test_a_users_test_goes_with_its_model():
    models = {"a-b/onnx-int8": "a-b", "b/onnx": "b"}
    assert _model_in("test_x.py::test_y[7-a-b/onnx-int8-last]", models) == "model a-b"
    assert _model_in("test_x.py::test_y[7]", models) is None
