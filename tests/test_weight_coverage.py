"""Every matrix that the task needs is accounted for, and one that it does not need raises no alarm."""

from dataclasses import replace

import pytest
import torch
from exportgate.exporters.onnx import ONNX

from exportgate.audit.weights.coverage import weight_coverage
from exportgate.audit.weights.reading import is_readable
from exportgate.audit.weights.weight_audit import Unmatched, WeightAudit, WeightCoverage
from exportgate.judge.files.weights import of_unmatched_weights
from exportgate.matrix.schema import Foreign
from exportgate.run.starting import is_built_in
from tests.test_weights import export


class Model(torch.nn.Module):
    """A model with an expert that is not chosen, a pooler whose result is dropped and a tower that is never run."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(64, 32)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(2))
        self.experts = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(2))
        self.pooler = torch.nn.Linear(32, 32)
        self.tower = torch.nn.Linear(32, 32)
        self.positions = torch.nn.Parameter(torch.randn(16, 32))
        self.zeros = torch.nn.Parameter(torch.zeros(1, 32))

    @torch.no_grad()
    def outputs(self):
        states = self.table(torch.arange(4)) + self.positions.view(4, 4, 32).mean(1) + self.zeros
        states = self.experts[0](self.layers[1](self.layers[0](states)))
        self.pooler(states)
        return [states.numpy()]


@pytest.mark.parametrize(
    ("changes", "unmatched"),
    [
        ({}, []),
        ({"pooler.weight": 0, "tower.weight": 0, "zeros": 0}, []),
        ({"layers.1.weight": 0}, [Unmatched("layers.1.weight", 1024, foldable=False, is_absent=True)]),
        ({"experts.1.weight": 0}, [Unmatched("experts.1.weight", 1024, foldable=False, is_absent=True)]),
        ({"table.weight": 48}, [Unmatched("table.weight", 512, foldable=False)]),
        ({"positions": 0}, [Unmatched("positions", 512, foldable=True, is_absent=True)]),
    ],
)
def test_only_what_the_task_needs_is_missed(tmp_path, changes, unmatched):
    """`changes` says how many rows of a matrix the artifact keeps."""
    model = Model()
    (before,) = model.outputs()
    kept = [each.detach().numpy()[: changes.get(name)] for name, each in model.named_parameters() if each.dim() > 1]
    coverage = weight_coverage(model, model.outputs, export(tmp_path, [each for each in kept if len(each)]))
    assert list(coverage.unmatched) == unmatched
    assert (model.outputs()[0] == before).all()


@pytest.mark.parametrize(
    ("sizes", "foldable", "built_in", "doubt", "not_checked"),
    [
        ([], False, True, None, None),
        ([1], False, True, "It lacks 1 of 20 weight matrices (0.1% of the values, such as w0)", None),
        ([1], True, True, None, "which are folded into constants"),
        ([50] * 10, False, False, None, "10 of 20 weight matrices (50% of the values, such as w0), which were not"),
        ([1] * 19, False, False, "Most of its weights were not matched: 19 of 20", None),
        ([501], False, False, "Most of its weights", None),
        ([501], True, True, "Most of its weights", None),
    ],
)
def test_what_unmatched_matrices_mean(sizes, foldable, built_in, doubt, not_checked):
    unmatched = tuple(Unmatched(f"w{n}", size, foldable) for n, size in enumerate(sizes))
    findings = of_unmatched_weights(WeightCoverage(20, 1000, unmatched), WeightAudit(0.5, 1, 7, (), (), ()), built_in)
    assert (findings.compared, findings.problems) == (7, [])
    assert doubt in findings.doubts[0] if doubt else not findings.doubts
    assert not_checked in findings.not_checked[0] if not_checked else not findings.not_checked


def test_a_target_is_built_in_only_if_its_whole_chain_is(tmp_path):
    theirs = replace(ONNX, export=export)
    targets = ONNX.with_options("mine", opset=20), theirs, replace(ONNX, parent=theirs), Foreign("x", tmp_path)
    assert list(map(is_built_in, targets)) == [True, False, False, False]


def test_only_an_unknown_format_is_out_of_reach(tmp_path):
    names = "model.onnx", "model.xml", "model.safetensors", "model.engine"
    assert [is_readable([tmp_path / name]) for name in names] == [True, True, True, False]
