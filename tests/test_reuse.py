"""`--reuse-verdicts`, and what makes a checkpoint the same model."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace as Fake

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from exportgate.core.limits import Limits
from exportgate.core.precision import Precision
from exportgate.matrix.registry import builtin_target
from exportgate.matrix.schema import Cell, ModelEntry, Source, Waiver
from exportgate.reports.baseline import changes
from exportgate.run import verdict_key
from exportgate.sources.checkpoint import digest_files
from exportgate.sources.contents import by_contents
from tests import gate
from tests.test_sources import edit_weights

MATRIX = """
probe_length = 64
workload = { prompt_tokens = 8, new_tokens = 3 }
[models.r-kept]
source = "kept"
[models.r-tuned]
source = "tuned"
[models.r-foreign]
source = "kept"
targets = []
artifacts.theirs.path = "theirs"
"""


def save_again(folder):
    """In two shards, in another order, and as by another release."""
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    homes = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(sorted(weights)[::-1])}
    for shard in set(homes.values()):
        save_file({k: v for k, v in weights.items() if homes[k] == shard}, folder / shard, {"format": "pt", "by": "x"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "5.99.0"}))


def reused(outcome):
    return {cell.partition("/")[0] for cell in outcome.cells if outcome.cells[cell]["verdict_reused"]}


@pytest.fixture(scope="module")
def run(tmp_path_factory, store, llama_checkpoint, llama_onnx):
    folder = gate.write_matrix(tmp_path_factory.mktemp("reuse"), MATRIX)
    for name, source in (("kept", llama_checkpoint), ("tuned", llama_checkpoint), ("theirs", llama_onnx)):
        shutil.copytree(source, folder / name)

    def run(*arguments, **options):
        return gate.run(folder, f"--store={store}", "--reuse-verdicts", *arguments, **options)

    run.folder, run.first = folder, run("--save-baseline=base.json")
    assert (run.first.code, reused(run.first)) == (0, set()), run.first.output
    return run


def test_only_the_model_that_changed_is_checked_again(run):
    save_again(run.folder / "kept")
    edit_weights(run.folder / "tuned", lambda weights: weights["model.norm.weight"].fill(3))
    outcome = run()
    assert (outcome.code, reused(outcome)) == (0, {"r-kept", "r-foreign"}), outcome.output
    assert "r-tuned/onnx: checking it again, for a change in its files, source" in outcome.output
    for cell in ("r-kept/onnx", "r-foreign/theirs"):
        before, after = run.first.cells[cell], outcome.cells[cell]
        assert [check | {"reused": True} for check in before["checks"]] == after["checks"]
        assert (after["notes"], after["status"]) == (before["notes"], "passed")


def test_timing_is_never_reused_and_a_checkpoint_saved_again_has_not_changed(run):
    outcome = run("--baseline=base.json", "--benchmark-max-time=0.05", "-k", "r-kept and not other_s", timed=True)
    cell = outcome.cells["r-kept/onnx"]
    ran = {check["suite"] for check in cell["checks"] if not check.get("reused")}
    assert (cell["verdict_reused"], ran, cell["changes"]) == (False, {"latency", "upgrade"}, []), outcome.output


def test_a_tokenizer_that_moves_into_a_subfolder_is_a_change(run):
    theirs = run.folder / "theirs"
    (theirs / "old").mkdir()
    (theirs / "tokenizer.json").rename(theirs / "old" / "tokenizer.json")
    outcome = run("-k", "r-foreign and test_valid")
    (theirs / "old" / "tokenizer.json").rename(theirs / "tokenizer.json")
    assert (reused(outcome), "for a change in its files" in outcome.output) == (set(), True)


def test_a_changed_file_of_a_foreign_export_runs_it_again_and_a_failure_is_never_reused(run):
    file = run.folder / "theirs" / "generation_config.json"
    sound = file.read_text()
    file.write_text(json.dumps(json.loads(sound) | {"top_k": 3, "do_sample": True}))
    selection = "-k", "r-foreign and test_generation_settings"
    assert run(*selection).failed("r-foreign/theirs") == {"test_generation_settings"}
    file.write_text(sound)
    assert (outcome := run(*selection)).code == 0
    assert reused(outcome) == set()


def test_part_of_a_pass_is_not_kept(run):
    for _ in range(2):
        assert reused(run("--hypothesis-seed=5", "-k", "r-kept and test_valid")) == set()


def fake_run(folder):
    target = builtin_target("onnx")
    model = Fake(identity={"checkpoint": "a", "task": "t", "trust_remote_code": False}, inputs_digest=None)
    model.source = Fake(task=Fake(modality=Fake(libraries=()), name="t"), checkpoint=Fake(notes=()))
    cell = Cell(ModelEntry("m", Source(hub_id="a/b"), (target,)), target)
    for name in ("model.onnx", "README.md"):
        (folder / name).touch()
    built = Fake(key="k", path=folder, digests={"model.onnx": "1", "README.md": "1"})
    return Fake(context=Fake(cell=cell, run_config=Fake(seed=0)), model=model, stored=built, budgets={"max_kl": 1})


def with_target(run, **changes):
    run.context.cell = replace(run.context.cell, target=replace(run.context.cell.target, **changes))


def with_model(run, **changes):
    run.context.cell = replace(run.context.cell, model=replace(run.context.cell.model, **changes))


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("files", lambda run, _: run.stored.digests.update({"model.onnx": "2"})),
        ("files", lambda run, _: (run.stored.path / "chat_template.jinja").touch()),
        ("target", lambda run, _: with_target(run, precision=Precision.claimed("fp16"))),
        ("target", lambda run, _: with_target(run, limits=lambda options: Limits(max_batch=1))),
        ("checks", lambda run, _: with_model(run, accepted=(Waiver("onnx", "test_prompt", ""),))),
        ("source", lambda run, _: run.model.identity.update(checkpoint="b")),
        ("source", lambda run, _: run.model.identity.update(task="u")),
        ("inputs", lambda run, _: vars(run.model).update(inputs_digest="x")),
        ("inputs", lambda run, _: vars(run.context.run_config).update(seed=1)),
        ("inputs", lambda run, _: with_model(run, probe_length=9)),
        ("budgets", lambda run, _: run.budgets.update(max_kl=2)),
        ("checks", lambda run, _: with_model(run, known_failures=(Waiver("onnx", "test_prompt", ""),))),
        ("checks", lambda _, patch: patch(verdict_key, "_our_code", lambda: "newer")),
        ("libraries", lambda _, patch: patch("exportgate.core.libraries.version", lambda name: "onnxruntime" in name)),
        ("CPU", lambda _, patch: patch("exportgate.core.hardware.describe_cpu", lambda: "Other (2 cores, avx512f)")),
        (None, lambda run, _: run.budgets.update(decode_ms=2)),
        (None, lambda run, _: run.stored.digests.update({"README.md": "2"})),
    ],
)
def test_each_part_of_the_key_counts(tmp_path, monkeypatch, part, change):
    before = verdict_key.verdict_parts(run := fake_run(tmp_path))
    change(run, monkeypatch.setattr)
    after = verdict_key.verdict_parts(run)
    assert [name for name in before if before[name] != after[name]] == [part] * bool(part)


@pytest.mark.parametrize("change", ["value", "name", "shape", "dtype", "setting"])
def test_any_real_change_makes_another_model(tmp_path, change):
    def digest(weights, config):
        save_file(weights, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config))
        return by_contents(tmp_path, digest_files(tmp_path, False, False))

    ones = np.ones((2, 3), np.float32)
    other = {"value": {"a": 2 * ones}, "name": {"b": ones}, "shape": {"a": ones.reshape(3, 2)}}
    other |= {"dtype": {"a": ones.view(np.int32)}, "setting": {"a": ones}}
    assert digest({"a": ones}, {"eps": 1}) != digest(other[change], {"eps": 1 + (change == "setting")})


def test_a_baseline_that_has_only_digests_of_bytes_goes_by_those():
    new = {"weights": "b", "tensors": "t"}
    assert [changes({"weights": each}, new) for each in "ab"] == [["weights"], []]
    assert [changes({"weights": "a", "tensors": each}, new) for each in "st"] == [["weights"], []]
