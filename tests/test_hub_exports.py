"""Exports on the hub, and folders of variants. The hub is a stand-in on loopback."""

import hashlib
import http.server
import json
import re
import shutil
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import onnx
import pytest

from exportgate.core.errors import GateError, MatrixError
from exportgate.matrix.exports import GRAPH_STEMS, Exports
from exportgate.matrix.reader import read_matrix
from exportgate.matrix.registry import known_targets
from exportgate.matrix.schema import Foreign
from exportgate.matrix.selection import select, unused_settings
from exportgate.pipelines.pipeline import decoder_only, encoder_decoder
from exportgate.plugin.suites import all_checks
from exportgate.run.foreign import find_foreign
from exportgate.sources.hub_exports import Address, list_files
from exportgate.sources.variants import find_variants
from tests import gate
from tests.catalogue.gguf_surgery import Patient

OLD, NEW = "a" * 40, "b" * 40
SEQ2SEQ = encoder_decoder(("input_ids",))


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("hf://a/b", Address("a/b")),
        ("hf://a/b@v1/onnx/", Address("a/b", "v1", "onnx")),
        ("hf://a/b@refs/pr/3/onnx/*.onnx", Address("a/b", "refs/pr/3", "onnx/*.onnx")),
        ("hf://a/b@my%2Fbranch/m.xml", Address("a/b", "my/branch", "m.xml")),
    ],
)
def test_an_address_is_read_and_written(text, address):
    assert Address.parse(text) == Address.parse(str(address)) == address


@pytest.mark.parametrize("text", ["hf://", "hf://a", "hf://a/b@", "hf://a/b/../c", "hf://a/b/*/model.onnx"])
def test_a_wrong_address_shows_the_form(text):
    with pytest.raises(MatrixError, match="Write hf://OWNER/REPO"):
        Address.parse(text)


def test_graphs_are_grouped_into_variants():
    graphs = {
        "model": ["onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx"],
        "model_q4": ["onnx/decoder_model_q4.onnx", "onnx/decoder_with_past_model_q4.onnx"],
        "model_q4f16": ["onnx/model_q4f16.onnx"],
        "my-graph": ["onnx/my graph.onnx"],
        "openvino_model_qint8_quantized": ["openvino/openvino_model_qint8_quantized.xml"],
    }
    files = [file for group in graphs.values() for file in group]
    files += ["openvino/openvino_detokenizer.xml", "onnx/model.onnx_data", "coreml/data.xml"]
    found = find_variants(files, "", GRAPH_STEMS)
    assert {name: [f"{each.folder}/{file}" for file in each.graphs] for name, each in found.items()} == graphs
    assert list(find_variants(files, "onnx/*_q4*", GRAPH_STEMS)) == ["model_q4", "model_q4f16"]
    assert len(find_variants(["model.onnx", "onnx/model.onnx"], "", GRAPH_STEMS)) == 2


def test_gguf_files_are_variants_and_the_parts_of_one_stay_together():
    parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    files = ["m-Q4_0.gguf", "m-Q4_K_M.gguf", "mmproj-m-f16.gguf", "README.md", *parts]
    assert list(find_variants(files, "*Q4*.gguf", GRAPH_STEMS)) == ["m-Q4_0", "m-Q4_K_M"]
    assert list(find_variants(files, "Q8_0", GRAPH_STEMS)) == ["m-Q8_0"]


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def found_at(folder, text, pipeline):
    cells = Exports().expand(Foreign("v", folder / text), text)
    return {cell.name: find_foreign(cell, pipeline, None, None) for cell in cells}


@pytest.mark.parametrize(
    ("path", "name", "companions"),
    [
        (".", "v", "."),
        ("onnx", "v", "."),
        ("onnx/model.onnx", "v", "."),
        ("onnx/*.onnx", "v-model", "."),
        ("own/onnx/model.onnx", "v", "own/onnx"),
        ("own", "v", "own/onnx"),
        ("loose", "v", "loose"),
        ("loose/model.onnx", "v", None),
    ],
)
def test_a_local_export_finds_its_tokenizer(tmp_path, path, name, companions):
    touch(tmp_path, "tokenizer.json onnx/model.onnx own/onnx/model.onnx own/onnx/vocab.txt loose/model.onnx")
    assert found_at(tmp_path, path, decoder_only())[name][0].folder == (companions and tmp_path / companions)


def test_a_local_folder_stays_one_cell(tmp_path):
    touch(tmp_path, "model.onnx model_q4.onnx")
    assert {name: at.unchecked for name, (at, _) in found_at(tmp_path, ".", decoder_only()).items()} == {
        "v": ("model_q4.onnx not checked",)
    }


def test_a_decoder_takes_the_encoder_of_its_own_variant(tmp_path):
    touch(tmp_path, "encoder_model.onnx encoder_model_q4.onnx decoder_model_merged_q4.onnx decoder_model_int8.onnx")
    _, files = found_at(tmp_path, "decoder*_q4.onnx", SEQ2SEQ)["v-model_q4"]
    assert [file.name for file in files.values()] == ["encoder_model_q4.onnx", "decoder_model_merged_q4.onnx"]
    with pytest.raises(GateError, match=r"cannot run without encoder_model_int8\.onnx, which"):
        found_at(tmp_path, "decoder_model_int8.onnx", SEQ2SEQ)


def read(folder, text, path="*.onnx"):
    touch(folder, "model.onnx model_q4.onnx")
    gate.write_matrix(folder, f'[models.m]\nsource = "a/b"\nartifacts.v.path = "{path}"\n{text}')
    return read_matrix(folder / "models.toml", known_targets(), all_checks())


SETTINGS = """
budgets = { v = { size_mb = 9, max_drift = 0.1 }, v-model_q4 = { size_mb = 2 } }
known_failures = [
    { target = "v", check = "test_prompt", reason = "r" },
    { target = "v-model_q4", check = "test_precision", reason = "r" },
]
[budgets.v]
memory_mb = 5
"""


def test_variants_have_their_entrys_settings_and_their_own(tmp_path):
    cells = select(matrix := read(tmp_path, SETTINGS), [], False, False)
    shared = {"max_drift": 0.1, "memory_mb": 5}
    assert [cell.budgets for cell in cells] == [{**shared, "size_mb": 9}, {**shared, "size_mb": 2}]
    assert [(known.target, known.check) for known in matrix.models[0].known_failures] == [
        ("v-model", "test_prompt"),
        ("v-model_q4", "test_prompt"),
        ("v-model_q4", "test_precision"),
    ]
    assert not list(unused_settings(matrix, cells, ["m"]))
    assert select(matrix, ["v"], False, False) == cells
    assert [cell.id for cell in select(matrix, ["v-model_q4"], False, False)] == ["m/v-model_q4"]


def test_an_entry_that_cannot_be_listed_stands_in_for_its_variants(tmp_path):
    (cell,) = select(read(tmp_path, SETTINGS, "*.xml"), ["v-model_q4"], False, False)
    assert cell.id == "m/v"
    assert cell.target.problem.startswith("No .onnx, .xml or .gguf file matches")


@pytest.mark.parametrize(
    ("text", "message"),
    [("budgets.v-model_q8.size_mb = 1", "Did you mean 'v-model_q4'"), ('artifacts.v-model.path = "x"', "Rename this")],
)
def test_a_wrong_name_for_a_variant_is_refused(tmp_path, text, message):
    with pytest.raises(MatrixError, match=message):
        read(tmp_path, text)


@pytest.mark.exports
def test_a_matrix_with_no_hub_export_does_not_import_the_hubs_client(tmp_path):
    read(tmp_path, "")
    command = [sys.executable, "-X", "importtime", "-m", "exportgate", "list"]
    listed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "v-model_q4" in listed.stdout
    assert "huggingface_hub" not in listed.stderr


def test_offline_a_cache_that_another_tool_filled_is_known_to_be_partial(tmp_path, monkeypatch):
    for name, value in {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": tmp_path, "HF_ASSETS_CACHE": tmp_path}.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    touch(tmp_path / "models--a--b", f"refs/main snapshots/{OLD}/onnx/model.onnx")
    (tmp_path / "models--a--b" / "refs" / "main").write_text(OLD)
    listing = list_files(Address("a/b"))
    assert (listing["commit"], list(listing["sizes"]), listing["partial"]) == (OLD, ["onnx/model.onnx"], True)
    assert "HF_HUB_OFFLINE" in listing["unreached"]


class Hub(http.server.BaseHTTPRequestHandler):
    """Every repository but a/absent has the files of `server.root`, a folder for each commit."""

    def do_GET(self):
        pattern = r"/(?:api/models/)?(a/\w+)(?:/(?:revision|resolve)/([^/]+))?(?:/(.+))?"
        repo, revision, name = re.fullmatch(pattern, unquote(urlsplit(self.path).path)).groups()
        commit = self.server.main if revision in (None, "main") else revision
        folder = self.server.root / commit
        if repo == "a/absent" or not folder.is_dir():
            return self.answer(404, {"X-Error-Code": "RepoNotFound" if folder.is_dir() else "RevisionNotFound"})
        if name is None:
            self.server.listed.append(repo)
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            return self.answer(200, {}, json.dumps({"id": repo, "sha": commit, "siblings": files}).encode())
        if repo == "a/gated" or "withheld" in name:
            return self.answer(403, {"X-Error-Code": "GatedRepo"} if repo == "a/gated" else {})
        self.server.fetched.add((repo, commit, name))
        body = (folder / name).read_bytes()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for pair in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory, llama_checkpoint, llama_files):
    root = tmp_path_factory.mktemp("hub")
    repo = shutil.copytree(llama_checkpoint, root / OLD)
    touch(repo, "README.md onnx/model_withheld.onnx onnx/unused.onnx_data")
    (repo / "openvino").mkdir()
    for file in llama_files["openvino"].glob("openvino_model.*"):
        shutil.copy(file, repo / "openvino")
    for target, name in (("onnx", "model"), ("onnx-int8", "model_quantized")):
        save(llama_files[target] / "model.onnx", repo / "onnx" / f"{name}.onnx", f"{target}.weights")
    (repo / "gguf").mkdir()
    Patient(llama_files["gguf"] / "model.gguf").save(repo / "gguf" / "tiny-F32.gguf", tensors_per_part=12)
    shutil.copytree(repo, root / NEW)
    save(llama_files["onnx"] / "model.onnx", root / NEW / "onnx" / "model.onnx", "renamed.weights")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.main, server.fetched, server.listed = root, OLD, set(), []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def save(source, file, weights):
    model = onnx.load(source, load_external_data=False)
    for tensor in filter(onnx.external_data_helper.uses_external_data, model.graph.initializer):
        location = next(entry for entry in tensor.external_data if entry.key == "location")
        if not file.with_name(weights).exists():
            shutil.copyfile(source.with_name(location.value), file.with_name(weights))
        location.value = weights
    onnx.save(model, file)


@pytest.fixture(scope="module")
def run(hub, tmp_path_factory, store, llama_checkpoint):
    folder = tmp_path_factory.mktemp("project")
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder / "hf"), "NO_PROXY": "*"}

    def run(paths, *arguments, **variables):
        entries = "".join(f'artifacts.{name}.path = "hf://a/{path}"\n' for name, path in paths.items())
        gate.write_matrix(folder, f'[models.m]\nsource = "{llama_checkpoint}"\n{entries}')
        return gate.run(folder, f"--store={store}", *arguments, environment=environment | variables)

    run.folder = folder
    return run


@pytest.fixture(scope="module")
def online(run):
    paths = {"all": "all", "one": "one/onnx/model.onnx", "typo": "all/onnx/modle.onnx", "bare": "all/coreml"}
    paths |= {"absent": "absent", "gated": "gated/onnx/model.onnx", "future": "all@v9/onnx"}
    paths["split"] = "split/gguf/*.gguf"
    return run(paths, "-n1", "-k", "test_self_contained or test_precision or test_tokenizer")


@pytest.mark.parametrize(
    ("cell", "precision"),
    [
        ("one", "fp32"),
        ("all-model", "fp32"),
        ("all-model_quantized", "int8"),
        ("all-openvino_model", "fp32"),
        ("split-tiny-F32", "fp32"),
    ],
)
def test_each_variant_is_checked_with_the_tokenizer_above_it(online, cell, precision):
    found = online.cells[f"m/{cell}"]
    assert (found["precision"], [check["status"] for check in found["checks"]]) == (precision, ["passed"] * 3)
    assert f"@{OLD}/" in found["provenance"]["export"]


def test_nothing_unneeded_is_fetched(online, hub, llama_checkpoint):
    small = {file.name for file in llama_checkpoint.iterdir() if file.suffix not in (".safetensors", ".md")}
    fetched = {name for repo, _, name in hub.fetched if repo == "a/one"}
    assert fetched == {"onnx/model.onnx", "onnx/onnx.weights", *small}
    # Once for the controller and its worker, and once for the named file.
    assert hub.listed.count("a/all") == 2


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("all-model_withheld", "Cannot fetch onnx/model_withheld.onnx of a/all: it is withheld"),
        ("typo", "Did you mean 'onnx/model.onnx'?"),
        ("bare", "OpenVINO IR (.xml) or GGUF file at hf://a/all/coreml"),
        ("absent", "there is no such repository"),
        ("gated", "it is gated. Accept its terms"),
        ("future", "it has no revision 'v9'"),
    ],
)
def test_what_cannot_be_fetched_is_an_error_of_its_cell(online, cell, message):
    assert (online.code, online.cells[f"m/{cell}"]["status"]) == (1, "error")
    assert message in online.cells[f"m/{cell}"]["checks"][0]["message"]
    assert "Traceback" not in online.output


def test_offline_no_variant_goes_missing(online, run):
    paths = {"one": "one/onnx/model*.onnx", "new": "new"}
    outcome = run(paths, "-k", "test_self_contained", f"--store={run.folder / 'empty'}", HF_HUB_OFFLINE="1")
    errors = ["m/one-model_quantized", "m/one-model_withheld", "m/new"]
    assert outcome.statuses() == {"m/one-model": "passed", **dict.fromkeys(errors, "error")}
    assert all("not cached, and HF_HUB_OFFLINE" in outcome.cells[cell]["checks"][0]["message"] for cell in errors)


@pytest.mark.skipif(not gate.ALL, reason="only in make test-all")
def test_a_baselines_export_is_fetched_again_at_its_commit(online, run, hub, monkeypatch):
    paths = {"v": "moving/onnx/model.onnx"}
    assert run(paths, "-k", "test_prompt", "--save-baseline=b.json").code == 0
    monkeypatch.setattr(hub, "main", NEW)
    hub.fetched.clear()
    elsewhere = {"HF_HOME": str(run.folder / "other")}
    outcome = run(paths, "-k", "test_no_slowdown", "--baseline=b.json", f"--store={run.folder / 'second'}", **elsewhere)
    assert {("a/moving", OLD, "onnx/onnx.weights"), ("a/moving", NEW, "onnx/renamed.weights")} <= hub.fetched
    assert "timing it beside the baseline's artifact" in outcome.output
