"""The export patch for complex RoPE gives transformers' own values, and leaves no complex number to trace."""

import sys

import pytest
import torch
import transformers

from exportgate.make.patches import rope
from exportgate.miniatures.config import miniature_config

# YaRN also scales the rotation.
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(("model_type", "shape"), [("llama4_text", (2, 5, 4, 16)), ("deepseek_v2", (2, 4, 5, 8))])
def test_real_pairs_rotate_as_complex_numbers_do(model_type, shape, monkeypatch):
    model = transformers.AutoModel.from_config(miniature_config(model_type, sizes={"rope_parameters": dict(YARN)}))
    source = sys.modules[type(model).__module__]
    queries, keys = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    positions = torch.tensor([[0, 1, 2, 3, 4], [7, 8, 100, 1000, 2047]])

    def rotated():
        turns = model.rotary_emb(queries, positions)
        return turns, source.apply_rotary_emb(queries, keys, turns)

    turns, expected = rotated()
    assert turns.is_complex()
    assert model.rotary_emb.attention_scaling > 1
    # The patch lasts for the process, so it is undone after this test.
    monkeypatch.setattr(source, "torch", torch)
    rope.patch(model)
    turns, actual = rotated()
    assert not torch.is_tensor(turns)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)
