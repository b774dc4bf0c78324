"""Models whose attention reads only the keys that an indexer chooses."""

import numpy as np
import onnxruntime
import openvino
import pytest
import torch

from exportgate.make.patches.indexers import top_k_mask
from exportgate.make.patches.ngrams import NgramHash
from tests import gate

# One type for each way of choosing: tokens, the tokens of groups, and groups.
TYPES = ["deepseek_v32", "qwen4_exp_text", "deepseek_v4"]


def test_ties_go_to_the_earliest_key_and_a_short_row_keeps_all_that_it_sees():
    scores = torch.tensor([9.0, 0, -1, 0, 2, 0]).expand(3, -1)
    visible = torch.tensor([[0, 1, 1, 1, 1, 1], [0, 1, 1, 0, 0, 0], [0] * 6]).bool()
    assert top_k_mask(scores, visible, 3).int().tolist() == [[0, 1, 0, 1, 1, 0], [0, 1, 1, 0, 0, 0], [0] * 6]
    assert torch.equal(top_k_mask(scores, visible, 8), visible)


@pytest.mark.exports
def test_the_hash_of_ngrams_is_exact_in_both_runtimes_at_a_real_size(tmp_path):
    vocabulary, sizes = 250_000, [20_000_003, 211, 20_000_033, 2**25 - 39]
    chance = torch.Generator().manual_seed(0)
    multipliers = torch.randint(2**63 // vocabulary, (3,), generator=chance) | 1
    ids = torch.randint(vocabulary, (3, 1, 20_000), generator=chance)
    first, second, third = ids * multipliers[:, None, None]
    expected = torch.stack([first ^ second] * 2 + [first ^ second ^ third] * 2, 2) % torch.tensor(sizes)
    module, file = NgramHash(vocabulary, multipliers, sizes).eval(), tmp_path / "hash.onnx"
    torch.onnx.export(module, (list(ids.clone()),), file, opset_version=18, input_names=list("abc"), verbose=False)
    feeds = dict(zip("abc", ids.numpy(), strict=True))
    np.testing.assert_array_equal(onnxruntime.InferenceSession(file).run(None, feeds)[0], expected)
    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_array_equal(compiled(feeds)[0], expected)


if gate.ALL:

    @pytest.mark.parametrize("name", TYPES)
    def test_it_is_proven_on_both_runtimes(name, tmp_path, store):
        gate.write_matrix(tmp_path, f'[models.m]\nminiature = "{name}"\ntargets = ["onnx", "openvino"]\n')
        outcome = gate.run(tmp_path, f"--store={store}")
        assert outcome.statuses() == {"m/onnx": "passed", "m/openvino": "passed"}, outcome.output
