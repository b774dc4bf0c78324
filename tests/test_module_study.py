"""What is read from a user's module and its samples, and what is refused, without a run."""

import gc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from exportgate.core.errors import GateError, MatrixError
from exportgate.graphs.signature import Graph, Port
from exportgate.inputs.arrays import read_arrays
from exportgate.judge.files.module_signature import module_flaws
from exportgate.matrix.module_source import dynamic_from_options, module_source
from exportgate.metrics.output_summary import OutputSummary
from exportgate.models.module.code_paths import follow
from exportgate.models.module.output_scales import output_scale
from exportgate.models.module.study import study_module
from exportgate.models.module.vetting import vet
from exportgate.models.module.wiring import wire_module
from exportgate.pipelines.module_calling import ModuleCaller
from exportgate.pipelines.module_facts import BATCH, ModuleFacts, TensorFacts
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.sources.checkpoint import Checkpoint, UserModule
from exportgate.sources.module_digests import call_digest
from exportgate.tasks import TASKS
from tests import networks

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def interpreter_as_it_was(monkeypatch):
    """Loading a module changes these, which does no harm in a worker."""
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    monkeypatch.syspath_prepend(ROOT)


def saved(folder, **changes):
    arrays = {name: values for name, values in (networks.samples() | changes).items() if values is not None}
    np.savez(folder / "samples.npz", **arrays)
    return folder / "samples.npz"


def facts_of(function, samples, dynamic=networks.DYNAMIC):
    user = UserModule(f"tests.networks:{function}", ROOT, dynamic)
    vet(user, samples)
    return study_module(TASKS["tensors"], Checkpoint(samples.parent, "", module=user), samples)


def test_its_ports_and_free_axes_are_found(tmp_path):
    facts = facts_of("churn", saved(tmp_path))
    assert {name: str(tensor) for name, tensor in (facts.module.inputs | facts.module.outputs).items()} == {
        "numbers": "float32[batch_size, 20]",
        "plan": "int64[batch_size]",
        "events": "float32[batch_size, events_1, 16]",
        "mask": "bool[batch_size, events_1]",
        "logits": "float32[batch_size, 3]",
        "price": "float32[batch_size]",
        "label": "int64[batch_size]",
    }
    (axis,) = facts.module.free_axes
    assert (axis.sizes[0], axis.usual, axis.sizes[-1]) == (1, 6, 1040)
    assert not facts.module.mixes_rows
    scored, held_out = ({item.row for item in rows} for rows in (facts.samples.own, facts.samples.calibration))
    assert (len(scored), len(held_out), len(scored | held_out)) == (36, 12, networks.ROWS)


@pytest.mark.parametrize(
    ("function", "changes", "dynamic", "words"),
    [
        ("in_training", {}, (), r"training mode, .* Dropout layer dropout\. Call \.eval\(\)"),
        ("untrained", {}, (), "other weights each time"),
        ("state_dict", {}, (), "type OrderedDict, not a torch.nn.Module"),
        ("churm", {}, (), "has no churm. Did you mean 'churn'"),
        ("noisy", {}, (), "differs between two calls"),
        ("selects", {}, (), "depends on the values in a row"),
        ("churn", {"mask": None}, (), "forward of Churn takes numbers, plan, events, mask"),
        ("churn", {"labels": np.zeros(48)}, (), "leave out any other, such as the labels"),
        ("churn", {"plan": np.zeros(48)}, (), r"fails on the first rows .* at networks.py, line"),
        ("churn", {"plan": np.arange(48)}, (), "fails on row 10 alone"),
        ("churn", {"plan": np.zeros(5, int)}, (), "numbers has 48, plan has 5"),
        ("churn", {"plan": np.array(["a"] * 48)}, (), "Only floats, integers and booleans"),
        ("churn", {"plan": np.array([[1]] * 47 + [[1, 2]], object)}, (), "rows of different lengths"),
        ("churn", {"numbers": np.full((48, 20), np.nan)}, (), "NaN or infinite for row 0"),
        ("churn", {}, (("events", 1),), "Free the same axis of any mask too"),
        ("churn", {}, (("evens", 1),), "Did you mean 'events'"),
        ("churn", {}, (("events", 3),), "Axes count from 0"),
    ],
)
def test_what_cannot_be_checked_is_refused_with_its_cause(tmp_path, function, changes, dynamic, words):
    with pytest.raises(GateError, match=words):
        facts_of(function, saved(tmp_path, **changes), dynamic)


def test_both_formats_of_samples_are_read_alike_and_a_damaged_one_is_named(tmp_path):
    save_file(networks.samples(), tmp_path / "samples.safetensors")
    np.testing.assert_equal(read_arrays(tmp_path / "samples.safetensors"), read_arrays(saved(tmp_path)))
    for name in ("cut.npz", "cut.safetensors"):
        (tmp_path / name).write_bytes((tmp_path / name.replace("cut", "samples")).read_bytes()[:500])
        with pytest.raises(GateError, match="is damaged"):
            read_arrays(tmp_path / name)


def test_a_constant_that_is_no_weight_changes_the_digest():
    module = networks.churn()
    values = torch.ones(2, 16)

    def digest(factor):
        return call_digest(module, lambda: module.events(values * factor))

    assert digest(2.0) == digest(2.0) != digest(3.0)
    assert digest(torch.tensor([2.0])) != digest(torch.tensor([3.0]))


class Nested(torch.nn.Module):
    def forward(self, batch, state):
        return batch["x"] + state[0], {"state": [state[1]], "none": None}


def test_tuples_and_dicts_go_in_and_come_out_by_name():
    inputs = {name: torch.tensor([value]) for value, name in enumerate(["state.1", "state.0", "batch.x"], 1)}
    caller = ModuleCaller(Nested(), inputs)
    assert caller.names == ["batch.x", "state.1", "state.0"]
    assert {name: int(value) for name, value in caller(Nested(), inputs).items()} == {
        "output_0": 5,
        "output_1_state_0": 1,
    }


@pytest.mark.parametrize("name", ["arr_0", "features", "input"])
def test_a_lone_array_is_for_the_lone_argument(name):
    layer = torch.nn.Sequential(torch.nn.ReLU())
    assert list(ModuleCaller(layer, [name])(layer, {name: torch.ones(1)})) == ["output"]


def test_ports_are_paired_by_name_and_then_by_order_and_kind(tmp_path):
    facts = facts_of("churn", saved(tmp_path), ()).module
    # The exporter has dropped `plan`, and named the rest as it liked.
    inputs = {
        "in0": Port("float32", (None, 20)),
        "mask": Port("bool", (None, 6)),
        "in2": Port("float32", (None, 6, 16)),
    }
    outputs = {"out0": Port("float32", (None, 3)), "out1": Port("float32", (None,)), "out2": Port("int32", (None,))}
    ports = wire_module(Graph(inputs, outputs, ()), facts, {}).ports
    paired = {ours: named.name for ours, named in (ports.inputs | ports.outputs).items()}
    assert paired == {
        "numbers": "in0",
        "events": "in2",
        "mask": "mask",
        "logits": "out0",
        "price": "out1",
        "label": "out2",
    }


def test_each_of_a_few_columns_has_its_own_scale_and_a_mask_does_not_swamp_it():
    rows = np.random.default_rng(0).normal([1e5, 0.5, 0], [2e4, 0.1, 1], (200, 3))
    assert output_scale(rows, [3]).spread == pytest.approx([2e4, 0.1, 1], rel=0.15)
    for fill in (-1e4, -1e9, -np.inf):
        masked = np.where(np.arange(200)[:, None] % 2, rows[:, 2:], fill)
        scale = output_scale(masked, ["length"])
        assert scale.spread == pytest.approx([1], rel=0.2)
        assert np.abs(scale.standardised(masked)).max() <= 4


@pytest.mark.parametrize(("row_axes", "axis"), [([20, "boxes"], 1), (["boxes", 20], 2), ([20, 30], 1)])
def test_a_detectors_scores_do_not_hide_behind_its_coordinates(row_axes, axis):
    random = np.random.default_rng(0)
    sound = np.concatenate([random.uniform(0, 640, (5, 4, 30)), random.uniform(0, 1, (5, 16, 30))], axis=1)
    wrong = np.concatenate([sound[:, :4], np.zeros((5, 16, 30))], axis=1)
    sound, wrong = (np.moveaxis(each, 1, axis).reshape(5, -1) for each in (sound, wrong))
    scale = output_scale(sound, row_axes)
    assert np.abs(scale.standardised(sound) - scale.standardised(wrong)).max() > 0.9
    np.testing.assert_allclose(scale.restored(scale.standardised(sound)), sound, atol=1e-3)


def test_a_graph_may_lack_only_an_input_that_nothing_depends_on(tmp_path):
    all_ones = np.ones((networks.ROWS, 6), bool)
    facts = facts_of("churn", saved(tmp_path, mask=all_ones), dynamic=()).module
    ports = {name: Port(each.dtype, (None, *each.axes[1:])) for name, each in (facts.inputs | facts.outputs).items()}
    inputs = {name: ports[name] for name in facts.inputs if name != "mask"}
    wiring = wire_module(Graph(inputs, {name: ports[name] for name in facts.outputs}, ()), facts, {})
    (flaw,) = module_flaws(wiring, facts, ExportTraits())
    assert "no input for the module's mask" in flaw
    assert not list(module_flaws(wiring, replace(facts, unused_inputs=("mask",)), ExportTraits()))


def test_the_garbage_collector_is_no_part_of_a_calls_path():
    def on_collection(phase, details):
        pass

    gc.callbacks.append(on_collection)
    try:
        path = follow(lambda: [[] for _ in range(5000)])
    finally:
        gc.callbacks.remove(on_collection)
    assert on_collection.__code__.co_firstlineno + 1 not in {line for _, line, _ in path.steps}


def test_outputs_that_are_counted_from_1_are_paired_in_order():
    tensor, port = TensorFacts("float32", (BATCH, 3)), Port("float32", (None, 3))
    facts = ModuleFacts({"x": tensor}, {"output_0": tensor, "output_1": tensor}, {})
    wiring = wire_module(Graph({"x": port}, {"output_1": port, "output_2": port}, ()), facts, {})
    assert [named.name for named in wiring.ports.outputs.values()] == ["output_1", "output_2"]


@pytest.mark.parametrize("width", [3, 5000])
def test_a_baselines_summary_moves_as_far_as_the_output(width):
    values, noise = np.random.default_rng(0).normal(size=(2, width))
    before, after = (OutputSummary.of_floats(each, (2.0,)) for each in (values, values + 0.2 * np.sign(noise)))
    assert before.distance(after) == pytest.approx(0.1, rel=0.4)
    assert before.distance(before) == 0


def test_a_module_is_named_by_its_file_or_its_package(tmp_path):
    dynamic = dynamic_from_options(["image=0,2,3"]) | {"batch": {"x": [1]}}
    user = module_source("src/net.py:load", tmp_path, dynamic).module
    assert user == UserModule("net:load", tmp_path / "src", (("image", 2), ("image", 3), ("batch.x", 1)))
    for text, axes in (("net", {}), ("net:load()", {}), ("net:load", {"x": 1}), ("net:load", {"x": [-1]})):
        with pytest.raises(MatrixError):
            module_source(text, tmp_path, axes)
