"""A graph that is one step away from a pattern is not fused as that pattern, and answers as it did."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from exportgate.make.rewrites.fusing import fuse

LAYER = """
<ir_version: 10, opset_import: ["": 23]>
layer (float[2,2,8,8] x, float[2,8,4] angles, float[2,8,4] others, float[2,1,8,8] mask, float[2,1,1,8] row)
    => (float[2,2,8,8] y)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] half = {4}, int64[1] end = {99}, int64[1] last = {-1},
 float two = {2}, float three = {3}, float epsilon = {0.1}, float minus_half = {-0.5}>
{
    squares = Pow(x, two)
    mean = ReduceMean(squares, last)
    shifted = Add(mean, epsilon)
    root = Sqrt(shifted)
    inverse = Reciprocal(root)
    normed = Mul(x, inverse)
    twice = Concat<axis = -1>(angles, angles)
    cos = Cos(twice)
    sin = Sin(twice)
    cosines = Unsqueeze(cos, one)
    sines = Unsqueeze(sin, one)
    first = Slice(normed, zero, half, last, one)
    second = Slice(normed, half, end, last, one)
    negated = Neg(second)
    rotated = Concat<axis = -1>(negated, first)
    straight = Mul(normed, cosines)
    turned = Mul(rotated, sines)
    query = Add(straight, turned)
    keys = Transpose<perm = [0, 1, 3, 2]>(x)
    product = MatMul(query, keys)
    scaled = Mul(product, epsilon)
    small = Div(scaled, three)
    bent = Tanh(small)
    capped = Mul(bent, three)
    masked = Add(capped, mask)
    weights = Softmax<axis = -1>(masked)
    y = MatMul(weights, x)
}
"""
NORM, ROPE, ATTENTION = "RMSNormalization", "RotaryEmbedding", "Attention"


@pytest.mark.parametrize(
    ("old", "new", "fused"),
    [
        ("", "", {NORM, ROPE, ATTENTION}),
        ("Add(capped, mask)", "Add(product, mask)", {NORM, ROPE, ATTENTION}),
        ("(masked)", "(scaled)", {NORM, ROPE, ATTENTION}),
        ("Reciprocal(root)", "Pow(shifted, minus_half)", {NORM, ROPE, ATTENTION}),
        ("Reciprocal(root)", "Pow(shifted, epsilon)", {ROPE, ATTENTION}),
        ("float[2,8,4] angles", "float[1,8,4] angles", {NORM, ATTENTION}),
        ("Pow(x, two)", "Pow(mask, two)", {ROPE, ATTENTION}),
        ("float two = {2}", "float two = {4}", {ROPE, ATTENTION}),
        ("ReduceMean(squares, last)", "ReduceMean(squares, one)", {ROPE, ATTENTION}),
        ("(angles, angles)", "(angles, others)", {NORM, ATTENTION}),
        ("half = {4}", "half = {3}", {NORM, ATTENTION}),
        ("Unsqueeze(sin, one)", "Unsqueeze(sin, zero)", {NORM, ATTENTION}),
        ("Mul(bent, three)", "Mul(bent, two)", {NORM}),
        ("Mul(product, epsilon)", "Mul(product, mask)", {NORM}),
        ("Add(capped, mask)", "Add(capped, row)", {NORM}),
        ("Softmax<axis = -1>", "Softmax<axis = 2>", {NORM}),
        ("[0, 1, 3, 2]", "[1, 0, 3, 2]", {NORM}),
    ],
)
def test_only_exact_matches_are_fused(old, new, fused):
    plain = onnx.shape_inference.infer_shapes(onnx.parser.parse_model(LAYER.replace(old, new)))
    model, chance = ir.from_proto(plain), np.random.default_rng(0)
    feeds = {port.name: chance.standard_normal(tuple(port.shape), np.float32) for port in model.graph.inputs}
    assert set(fuse(model, 23)) == fused
    before, after = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, feeds) for each in (plain, ir.to_proto(model))
    )
    np.testing.assert_allclose(after, before, atol=1e-5)
