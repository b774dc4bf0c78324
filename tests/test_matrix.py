"""Reading models.toml, and selecting from it."""

import contextlib
import json
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies

from exportgate.cli.init import init
from exportgate.core.errors import GateError
from exportgate.inputs.files import read_texts
from exportgate.matrix.reader import read_matrix
from exportgate.matrix.registry import known_targets
from exportgate.matrix.selection import select, unused_settings
from exportgate.plugin.suites import all_checks

MODEL = '[models.a]\nminiature = "llama"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "models.toml").write_bytes(text.encode(encoding))
        return read_matrix(tmp_path / "models.toml", known_targets(), all_checks())

    return read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "larg = true", "unknown key 'larg'. Did you mean 'large'"),
        (MODEL + 'large = "yes"', "large must be true or false"),
        (MODEL + 'targets = ["onx"]', "unknown target 'onx'. Did you mean 'onnx'"),
        (MODEL + "targets = []", "nothing would be checked"),
        (MODEL + 'source = "x"', "give either source"),
        (MODEL + "budgets.onnx.min_top1 = 95", "from 0 to 1"),
        (MODEL + "budgets.onnx.max_kl = nan", "must be from 0 to"),
        (MODEL + "budgets.onnx.size_mb = 2e9", "from 0 to 1,000,000,000, not 2e.09. It is in megabytes"),
        (MODEL + "workload.batch = 1000000000", "batch is 1,000,000,000, and the limit is 4,096"),
        (MODEL + "workload = { batch = 4096, prompt_tokens = 4096 }", "batch times prompt_tokens is over"),
        (MODEL + 'inputs = "C:\\Users\\me"', "line 3.*a backslash starts an escape"),
        (MODEL + 'inputs = "C:\\temp"', "control character .* a backslash starts an escape"),
        pytest.param(MODEL + "timeout = " + "9" * 400, "larger than TOML's numbers", id="huge"),
        pytest.param(MODEL + "a." * 100_000 + "a = 1", "nested more than 100 levels", id="dotted"),
        pytest.param(MODEL + "targets = " + "[" * 100_000, "nested more than 100 levels", id="open"),
        pytest.param(MODEL + "targets = " + "[" * 150 + "]" * 150, "nested more than 100 levels", id="closed"),
        (MODEL + "[budgets.onnx-int9]\nmax_kl = 1", "unknown target 'onnx-int9'"),
        (MODEL + 'artifacts.onnx.path = "x"', "is the name of a target"),
        (MODEL + 'artifacts.x = { path = "x", limits = { padding = "rigth" } }', "Did you mean 'right'"),
        (MODEL + 'known_failures = [{ target = "onnx", check = "test_padded_batch" }]', "reason is missing"),
        (
            MODEL + 'known_failures = [{ target = "onnx", check = "test_paded_batch", reason = "r" }]',
            "test_padded_batch",
        ),
        (MODEL + '[targets.t]\nbase = "onnx"\nlayer = 1', "unknown key 'layer'"),
        (MODEL + '[targets.t]\nbase = "onnx"\nstatic_shape = [0]', r"must be the batch size and then"),
        (MODEL + '[targets.t]\nbase = "tensorrt"\nfrom = "openvino"', "writes .onnx files"),
        (MODEL + '[targets.t]\nbase = "u"\n[targets.u]\nbase = "t"', "in a circle"),
        ('[models."../up"]\nminiature = "llama"', "a name becomes a folder"),
        ('[models.qwen2.5]\nsource = "x"', r'needs quotes: \[models."qwen2.5"\]'),
        (MODEL + "probe_length = 999999", "the limit is 131,072"),
        (MODEL + "workload.new_tokens = 1", "at least 2"),
        ("[exportgate]", "there are no models"),
        ("[models.a\n", "not valid TOML.*line 1"),
    ],
)
def test_a_wrong_matrix_says_what_to_write(read, text, message):
    with pytest.raises(GateError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_may_come_from_windows(read, encoding):
    matrix = read((MODEL + 'targets = ["OpenVINO"]\n').replace("\n", "\r\n"), encoding)
    assert [target.name for target in matrix.models[0].targets] == ["openvino"]


def test_budgets_override_key_by_key(read):
    matrix = read("[budgets.onnx]\nmax_kl = 1\nmin_top1 = 0.5\n" + MODEL + "budgets.onnx.max_kl = 0.25")
    assert matrix.models[0].budgets["onnx"] == {"max_kl": 0.25, "min_top1": 0.5}


def test_a_model_with_artifacts_gets_only_those(read, tmp_path):
    matrix = read(
        '[exportgate]\ntargets = ["onnx"]\n' + MODEL + 'artifacts.v = { path = "out", names.present.0.key = "k" }'
    )
    (vendor,) = matrix.models[0].targets
    assert (vendor.path, vendor.names) == (tmp_path / "out", {"present.0.key": "k"})


def test_options_and_from_reach_along_the_chain(read):
    target = read(
        MODEL + '[targets.t]\nbase = "tensorrt-fp16"\nfrom = "optimum"\ncache = false\nmax_batch = 4'
    ).targets["t"]
    assert [link.name for link in target.chain] == ["t", "onnx-fp16", "optimum"]
    assert (target.chain[-1].settings["cache"], target.settings["max_batch"]) == (False, 4)


@pytest.mark.parametrize(
    ("large", "gpu", "expected"),
    [
        (False, False, [None, "--gpu", "--large", "--gpu"]),
        (True, False, [None, "--gpu", None, "--gpu"]),
        (False, True, [None, None, None, None]),
    ],
)
def test_selection(read, large, gpu, expected):
    matrix = read(
        '[exportgate]\ntargets = ["onnx", "onnx-cuda"]\n' + MODEL + '[models.b]\nsource = "x/y"\nlarge = true'
    )
    assert [cell.left_out for cell in select(matrix, [], large, gpu)] == expected


def test_named_targets_replace_the_lists(read):
    cells = select(read(MODEL), ["tensorrt", "openvino", "openvino"], large=False, gpu=False)
    assert [(cell.id, cell.left_out) for cell in cells] == [("a/tensorrt", None), ("a/openvino", None)]


def test_settings_for_a_target_that_is_not_there_are_named(read):
    known = 'known_failures = [{ target = "onnx-fp16", check = "test_prompt", reason = "r" }]\n'
    budgets = "budgets = { ONNX.max_kl = 1, onnx-int8.max_kl = 1 }\n[budgets]\nonnx.max_kl = 1\nopenvino.max_kl = 1\n"
    matrix = read(MODEL + known + budgets + '[models.b]\nminiature = "llama"')

    def remarks(running, *named):
        found = unused_settings(matrix, select(matrix, named, False, False), running)
        return [remark.removeprefix("Not used: ").partition(",")[0] for remark in found]

    assert remarks("a") == ["a has a budget for onnx-int8", "a has a known failure for onnx-fp16", "[budgets.openvino]"]
    assert remarks("b") == ["[budgets.openvino]"]
    assert remarks("a", "onnx-int8", "onnx-fp16", "openvino") == []


def test_init_writes_a_matrix_with_nothing_unused(read, tmp_path):
    list(init(tmp_path))
    matrix = read((tmp_path / "models.toml").read_text() + MODEL)
    cells = select(matrix, [], False, False)
    assert [cell.target.name for cell in cells] == ["onnx", "openvino"] * 2
    assert not list(unused_settings(matrix, cells, ["a", "llama-mini"]))


def test_the_shipped_matrix_reads():
    matrix = read_matrix(Path(__file__).parent.parent / "models.toml", known_targets(), all_checks())
    assert sum(bool(model.source.miniature) for model in matrix.models) == 29
    assert sum(model.large for model in matrix.models) == 9


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffone, two\r\n\r\ntrès\r\n"),
        ("a.jsonl", '{"text": "one, two"}\n\n{"prompt": "très"}\n'),
        ("a.csv", 'id,Text\n1,"one, two"\n2,très\n'),
        ("a.csv", "id;prompt\n1;one, two\n\n2;très\n"),
    ],
)
def test_prompts_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_texts(tmp_path / name).inputs == [("one, two",), ("très",)]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"\n \n", "holds no prompts"),
        ("a.txt", b"ok\ntr\xe8s", "line 2: this is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: there is no text"),
        ("a.csv", b"text\none, two\n", "line 2: more fields"),
    ],
)
def test_unclear_prompts_name_the_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(GateError, match=message):
        read_texts(tmp_path / name)


KEYS = "source miniature targets task inputs large workload budgets budgets.onnx budgets.onnx.max_kl artifacts.v.path"
KEYS += " workload.batch known_failures artifacts.v.limits artifacts.v.names probe_length revision class"
VALUES = strategies.recursive(
    strategies.sampled_from(["onnx", "llama", "", "~nobody/x", "a\0b", "../é"])
    | strategies.integers()
    | strategies.booleans(),
    strategies.lists,
    max_leaves=3,
)


@pytest.mark.exports
@hypothesis.seed(0)
@hypothesis.settings(max_examples=100, deadline=None, database=None, suppress_health_check=hypothesis.HealthCheck)
@hypothesis.given(
    strategies.text(max_size=5), strategies.dictionaries(strategies.sampled_from(KEYS.split()), VALUES, max_size=3)
)
def test_any_entry_is_read_or_refused_and_no_name_leaves_the_store(read, name, entry):
    lines = [f"{key} = {json.dumps(value)}" for key, value in {"source": "x", **entry}.items()]
    for header in ("[models.a]", f"[models.{json.dumps(name)}]"):
        with contextlib.suppress(GateError):
            (model,) = read("\n".join([header, *lines])).models
            assert Path("store", model.name).resolve().parent == Path("store").resolve()
            assert not model.name.startswith(".")
