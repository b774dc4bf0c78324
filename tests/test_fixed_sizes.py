"""Exports of one size, and of a mask with no position_ids: what is fed, and what their owner is told."""

import pytest

from exportgate.core.limits import Limits
from exportgate.pipelines.items import AudioItem, ImageItem
from exportgate.pipelines.probe import Probe
from tests import gate
from tests.catalogue import surgery


@pytest.mark.parametrize(
    ("item", "limits", "size"),
    [
        (ImageItem("", size=(200, 100), least=8), Limits(max_size=(64, 64)), (64, 32)),
        (ImageItem("", size=(40, 20), least=8), Limits(max_size=(64, 64)), (40, 20)),
        (ImageItem("", size=(40, 20), least=8), Limits(max_size=(64, 64), padding="none"), (64, 64)),
        (AudioItem("", size=(50_000,), least=400), Limits(max_size=(16_000,)), (16_000,)),
    ],
)
def test_an_input_is_fitted_inside_a_fixed_size(item, limits, size):
    assert Probe("", (item,)).fit(limits).items[0].size == size


if gate.ALL:

    def test_a_graph_with_no_position_ids_is_told_so_and_its_owner_may_declare_right_padding(tmp_path, store):
        """GPT-2, since RoPE sees only distances, which padding does not change."""
        gate.write_matrix(tmp_path, '[models.gpt2]\nminiature = "gpt2"\ntargets = ["onnx", "safetensors"]\n')
        built = gate.run(tmp_path, f"--store={store}", "-k", "test_signature")
        graph, checkpoint = (tmp_path / cell["artifact"]["path"] for cell in built.cells.values())
        with surgery.operate(graph, tmp_path / "export") as p:
            positions = p.port("position_ids")
            columns = p.op("Sub", p.op("CumSum", p.op("Max", p.port("attention_mask"), 1), 1), 1)
            new_columns = p.op("Slice", columns, p.op("Neg", p.size(p.port("input_ids"), 1)), [2**62], [1])
            positions.replace_all_uses_with(new_columns)
            p.graph.inputs.remove(positions)

        arguments = f"--model={checkpoint}", "--artifact=export", f"--store={store}", "-k", "test_padded_batch"
        failed = gate.run(tmp_path, *arguments)
        assert failed.code == 1
        assert (
            "Add position_ids to its inputs, or, if you pad only on the right, declare --limit=padding=right"
            in failed.output
        )
        assert gate.run(tmp_path, *arguments, "--limit=padding=right").code == 0

    @pytest.mark.parametrize(
        ("model", "shape", "note"),
        [
            ("detr", [1, 96, 96], "height fixed at 96"),
            ("wav2vec2", [2, 16000], "fixed at 16000"),
            ("bert", [2, 64], "length up to 64"),
        ],
    )
    def test_our_export_of_one_size_passes(tmp_path, store, model, shape, note):
        text = f'[targets.npu]\nbase = "onnx"\nstatic_shape = {shape}\n'
        text += f'[models.m]\nminiature = "{model}"\ntargets = ["npu"]\n'
        outcome = gate.run(gate.write_matrix(tmp_path, text), f"--store={store}")
        assert outcome.code == 0, outcome.output
        assert note in outcome.output
