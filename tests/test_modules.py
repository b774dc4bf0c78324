"""A module of the user's own through the real command: its sound exports pass, and unsound ones fail by their cause."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests import gate, networks
from tests.catalogue import surgery

NAMES = ["a", "b", "c", "d"]
FREE = {"a": [0], "b": [0], "c": [0, 1], "d": [0, 1]}
# What a model is checked with, where that is not every check.
CHECKS = {
    "churn/softmaxed": "test_prompt",
    "churn/labels-off": "test_prompt",
    "churn/price-off": "test_prompt",
    "churn/fixed": "test_signature",
    "churn/leaky": "test_rows_match_themselves_alone",
    "churn/stale": "test_weights_match",
    "churn/zeros": "test_degenerate_input",
    "branches_on_values/onnx": "test_valid",
    "branches_on_values/theirs": "test_edges",
    "branches_on_length/onnx": "test_valid",
    "fixes_length/onnx": "test_valid",
    "fixes_length/theirs": "test_edges",
    "folded/theirs": "test_weights_match",
}
SOUND = ["churn/onnx", "churn/onnx-int8", "churn/theirs"]
if gate.ALL:
    SOUND += [f"churn/{target}" for target in ("openvino", "openvino-int8", "onnx-fp16", "onnx-auto")]
    SOUND += ["recurrent/onnx", "recurrent/openvino", "folded/onnx", "folded/onnx-int8", "takes_a_short_cut/onnx"]


class Traced(torch.nn.Module):
    """The module as a script would export it, with a change to what goes in or comes out."""

    def __init__(self, module, change):
        super().__init__()
        self.module = module
        self.change = change

    def forward(self, *inputs):
        return self.change(lambda *given: tuple(self.module(*given).values()), *inputs)


def export(module, file, change=lambda run, *inputs: run(*inputs), free=FREE):
    rows = [torch.from_numpy(values[:4]) for values in networks.samples().values()]
    example = (rows[0].float(), *rows[1:])
    torch.onnx.export(Traced(module, change).eval(), example, file, dynamo=False, input_names=NAMES, dynamic_axes=free)


def labels_off(run, *inputs):
    logits, price, label = run(*inputs)
    return logits, price, torch.where(label == 2, 1, label)


def price_off(run, *inputs):
    """An error of 0.04% of the price, which is large beside how much prices vary."""
    logits, price, label = run(*inputs)
    return logits, price + 20, label


def leaky(run, numbers, *others):
    return run(0.99 * numbers + 0.01 * numbers.mean(0), *others)


def zeros_give_nan(run, numbers, *others):
    peak = numbers.abs().amax(1, keepdim=True)
    return run(numbers / peak * peak, *others)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    shutil.copy(networks.__file__, folder / "net.py")
    np.savez(folder / "samples.npz", **networks.samples())
    return folder


@pytest.fixture(scope="module")
def outcome(folder, store):
    for model in ("churn", "branches_on_values", "fixes_length", "folded"):
        export(getattr(networks, model)(), folder / f"{model}-theirs.onnx")
    for name, change in {
        "labels-off": labels_off,
        "price-off": price_off,
        "leaky": leaky,
        "zeros": zeros_give_nan,
    }.items():
        export(networks.churn(), folder / f"churn-{name}.onnx", change)
    export(networks.churn(), folder / "churn-fixed.onnx", free=None)
    export(
        networks.churn(),
        folder / "churn-softmaxed.onnx",
        lambda run, *inputs: (run(*inputs)[0].softmax(-1), *run(*inputs)[1:]),
    )
    stale = networks.churn()
    stale.plan.weight.data[7] += 0.5
    export(stale, folder / "churn-stale.onnx")

    targets = {}
    for cell in (*SOUND, *CHECKS):
        model, target = cell.split("/")
        targets.setdefault(model, []).append(target)
    text = ""
    for model, names in targets.items():
        text += f'[models.{model}]\nmodule = "net:{model}"\ninputs = "samples.npz"\ntargets = {names}\n'
        text += "dynamic = { events = [1], mask = [1] }\n"
        foreign = [name for name in names if (folder / f"{model}-{name}.onnx").exists()]
        text += "".join(f'artifacts.{name}.path = "{model}-{name}.onnx"\n' for name in foreign)
    gate.write_matrix(folder, text)
    chosen = [f"[{cell}]" for cell in SOUND] + [f"{check}[{cell}]" for cell, check in CHECKS.items()]
    return gate.run(folder, f"--store={store}", "-k", " or ".join(chosen))


@pytest.mark.parametrize("cell", SOUND)
def test_a_sound_export_passes_every_kind_of_check(outcome, cell):
    assert outcome.cells[cell]["status"] == "passed", outcome.output
    assert outcome.cells[cell]["task"] == "tensors"
    for check in ("test_weights_match", "test_own_inputs", "test_edges", "test_drawn_shapes", "test_long_prompt"):
        assert outcome.check(cell, check)["status"] == "passed"
    assert outcome.check(cell, "test_own_inputs")["compared"] >= networks.ROWS
    score = outcome.check(cell, "test_own_inputs_within_budget")["metrics"]
    assert 0 < score["output_error"] < 0.25
    assert score["agreement"] > 0.8


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("churn/softmaxed", "logits is the reference's after a softmax"),
        ("churn/labels-off", "The values of label differ"),
        ("churn/price-off", "The values of price differ"),
        ("churn/fixed", "baked in a size of 6 on axis 1 of events"),
        ("churn/leaky", "only in a batch of 2 or more"),
        ("churn/stale", "plan.weight: 1 of 10 rows (7) differ"),
        ("churn/zeros", "NaN or infinity"),
        ("branches_on_values/theirs", "(`if events[0, 0, 0] > 0:`)"),
        ("fixes_length/theirs", "baked in a size of 6 for axis 1 of events"),
    ],
)
def test_a_faulty_export_fails_and_is_told_why(outcome, cell, words):
    assert outcome.failed(cell) == {CHECKS[cell]}, outcome.output
    assert words in outcome.check(cell, CHECKS[cell])["message"]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("branches_on_values", "branches on a tensor's values at net.py, line"),
        ("branches_on_length", "(`if events.shape[1] > 2000:`), and a trace would bake in one branch"),
        ("fixes_length", "would bake in a size of 6 for axis 1 of events"),
    ],
)
def test_a_module_that_a_trace_would_get_wrong_is_not_exported(outcome, model, words):
    assert outcome.cells[f"{model}/onnx"]["status"] == "error"
    assert words in outcome.check(f"{model}/onnx", "test_valid")["message"]


def test_weights_that_the_exporter_has_folded_raise_no_alarm(outcome):
    assert outcome.check("folded/theirs", "test_weights_match")["status"] == "passed", outcome.output


def test_the_card_has_lines_that_run(outcome, folder):
    artifact = folder / outcome.cells["churn/onnx"]["artifact"]["path"]
    card = (artifact / "README.md").read_text()
    assert "| Source | net:churn |" in card
    code = card.partition("```python\n")[2].partition("```")[0]
    printed = subprocess.run([sys.executable, "-c", code], cwd=artifact, capture_output=True, text=True, check=True)
    assert "'price': array" in printed.stdout


def test_with_no_matrix_it_is_timed_and_a_baseline_sees_a_retrain(outcome, folder, store, tmp_path):
    for name in ("net.py", "samples.npz", "churn-theirs.onnx"):
        shutil.copy(folder / name, tmp_path)
    with (tmp_path / "net.py").open("a") as file:
        file.write("\n\ndef load():\n    return retrained() if __import__('os').path.exists('new') else churn()\n")
    common = "--module=net:load", "--inputs=samples.npz", "--artifact=churn-theirs.onnx", f"--store={store}"
    first = gate.run(tmp_path, *common, "-k", "test_prompt or test_latency", "--save-baseline=old.json", timed=True)
    assert first.code == 0, first.output
    assert first.check("net/external", "test_latency")["metrics"]["latency_ms"] > 0

    (tmp_path / "new").touch()
    second = gate.run(tmp_path, *common, "-k", "test_drift", "--baseline=old.json")
    assert second.cells["net/external"]["changes"] == ["weights"]
    assert second.failed("net/external") == {"test_drift"}, second.output


if gate.ALL:

    def test_a_fault_in_our_own_graph_is_traced_to_its_layer(outcome, folder, store, tmp_path):
        with surgery.operate(folder / outcome.cells["churn/onnx"]["artifact"]["path"], tmp_path / "planted") as patient:
            patient.wrap(patient.nodes("Tanh")[0].outputs[0], lambda values: patient.op("Mul", values, 1.05))
        arguments = "--module=net:churn", "--inputs=samples.npz", f"--artifact={tmp_path / 'planted'}"
        found = gate.run(folder, *arguments, f"--store={store}", "-k", "test_prompt")
        assert "first at the output of hidden" in found.output

    def test_tensorrt_builds_an_engine(outcome, folder, store):
        found = gate.run(folder, "--target=tensorrt", f"--store={store}", "-k", "test_valid[churn/tensorrt]")
        assert found.statuses() == {"churn/tensorrt": "built"}, found.output
