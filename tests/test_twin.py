"""Further draws of a twin."""

import pytest
import torch

from exportgate.core.precision import Rounding
from exportgate.models.pytorch.twin import apply_rounding

GIVEN = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))


def twin(activations, draw):
    torch.manual_seed(1)
    return apply_rounding(torch.nn.Linear(64, 64), Rounding(activations=activations, draw=draw)).requires_grad_(False)


@pytest.mark.parametrize("activations", ["fp16", "bf16", "int8-block", "int8-tensor"])
def test_each_draw_rounds_activations_in_another_way_and_by_as_much(activations):
    errors = [twin(activations, draw)(GIVEN) - twin("fp32", 0)(GIVEN) for draw in range(3)]
    assert [float(each.std() / errors[0].std()) for each in errors] == pytest.approx([1] * 3, rel=0.1)
    assert (torch.corrcoef(torch.stack(errors).flatten(1)) - torch.eye(3)).abs().max() < 0.1


def test_a_draw_does_not_depend_on_what_was_asked_before():
    model = twin("int8-block", 1)
    assert torch.equal(model(GIVEN), model(GIVEN))
