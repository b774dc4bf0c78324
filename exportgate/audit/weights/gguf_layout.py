"""Holds each tensor of a GGUF file against the one of the same name that llama.cpp's converter makes of the source.

Matching by value shows that the source's matrices are somewhere in the file. This shows that each is under the name,
and in the order, in which the engine looks for it. It also covers the vectors, such as norms and biases.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from exportgate.audit.weights.weight_audit import WeightAudit, WeightFault, audit_weights
from exportgate.core.arrays import Array
from exportgate.llamacpp.converter import EMBEDDING, Conversion, ConversionError, plan_conversion
from exportgate.llamacpp.header import GgufFile, GgufTensor, read_gguf
from exportgate.sources.checkpoint import Checkpoint

# The file may have been made from a copy of the source in bf16 or fp16.
_RELATIVE_ERROR = 2.0**-7
_ABSOLUTE_ERROR = 2.0**-14
# Even one bit for each value leaves a row with a cosine of 0.75 to its source.
_LEAST_COSINE = 0.5
# With more than this share of its rows unlike their source, a matrix is not in its place.
_MOST_UNLIKE = 0.25
_SAMPLED_ROWS = 64
_LAYER = re.compile(r"blk\.(\d+)\.")
# These may lack the last rows, which stand for no token.
_BY_TOKEN = (EMBEDDING, "output.weight", "output.bias")


def audit_gguf(checkpoint: Checkpoint, file: Path) -> WeightAudit:
    """Compare the file's matrices with the checkpoint's by value, and all its tensors with the converter's by name."""
    audit = audit_weights(checkpoint, [file])
    try:
        conversion = plan_conversion(checkpoint)
    except ConversionError:
        unchecked = "its norms, its biases and the names of its tensors, since the converter does not take the source"
        return replace(audit, not_checked=(unchecked,))
    return replace(audit, faults=(*audit.faults, *_faults_by_name(read_gguf(file), conversion)))


def _faults_by_name(gguf: GgufFile, conversion: Conversion) -> Iterator[WeightFault]:
    for name, compute in conversion.tensors.items():
        expected = np.atleast_1d(compute().squeeze())
        if name in gguf.tensors:
            detail = _difference(gguf.tensors[name], expected)
        else:
            detail = "is not in the file" if _is_needed_vector(name, expected, gguf) else None
        if detail:
            yield WeightFault.of_whole(name, detail)
    for name, tensor in gguf.tensors.items():
        if name.startswith("rope_") and name not in conversion.tensors and (tensor.values() != 1).any():
            yield WeightFault.of_whole(name, "scales RoPE's frequencies, and the source does not")


def _is_needed_vector(name: str, expected: Array, gguf: GgufFile) -> bool:
    """Return whether a tensor that the file lacks is a vector which the engine would use.

    A matrix may be there under another name, joined with others. Matching by value says which are really missing.
    """
    if expected.ndim > 1:
        return False
    if name.endswith(".bias"):
        return bool(expected.any()) and name.removesuffix("bias") + "weight" in gguf.tensors
    layer = _LAYER.match(name)
    return layer is None or int(layer[1]) < gguf.metadata.get(f"{gguf.architecture}.block_count", 0)


def _difference(tensor: GgufTensor, expected: Array) -> str | None:
    """Return how a tensor differs from what the converter makes, in words, or None if only rounding parts them."""
    shape = tuple(size for size in tensor.shape if size > 1) or (1,)
    if tensor.name in _BY_TOKEN and shape[1:] == expected.shape[1:]:
        expected = expected[: shape[0]]
    elif shape != expected.shape:
        return f"has shape {list(shape)}, and the source's has {list(expected.shape)}"
    if expected.ndim == 1:
        return _vector_difference(tensor.values().ravel()[: len(expected)], expected)
    return _matrix_difference(tensor, expected.reshape(-1, tensor.shape[-1]))


def _vector_difference(found: Array, expected: Array) -> str | None:
    if np.allclose(found, expected, rtol=_RELATIVE_ERROR, atol=_ABSOLUTE_ERROR):
        return None
    differences = found - expected
    offset = float(np.median(differences))
    if len(found) > 1 and np.allclose(differences, offset, rtol=_RELATIVE_ERROR, atol=0):
        return f"is off by {offset:+.3g} in every value, as when a norm's offset is added twice or not at all"
    if np.allclose(np.sort(found), np.sort(expected), rtol=_RELATIVE_ERROR, atol=_ABSOLUTE_ERROR):
        return "has the source's values in another order than llama.cpp reads them in"
    worst = int(np.argmax(np.nan_to_num(np.abs(differences), nan=np.inf)))
    return f"differs from the source's: value {worst} is {found[worst]:.4g}, and should be {expected[worst]:.4g}"


def _matrix_difference(tensor: GgufTensor, expected: Array) -> str | None:
    """Return in words how a matrix is not the expected one, going by a sample of its rows."""
    rows = np.unique(np.random.default_rng(0).integers(len(expected), size=_SAMPLED_ROWS))
    # A row of zeros has no direction.
    rows = rows[expected[rows].any(axis=1)]
    found = _unit_rows(tensor.type.dequantise(tensor.blocks.reshape(-1, tensor.blocks.shape[-1])[rows]))
    is_unlike = ~((found * _unit_rows(expected[rows])).sum(axis=1) > _LEAST_COSINE)
    if not len(rows) or is_unlike.mean() <= _MOST_UNLIKE:
        return None
    best_cosines = (found[is_unlike] @ _unit_rows(expected).T).max(axis=1)
    if np.median(best_cosines) < (1 + _LEAST_COSINE) / 2:
        return "is not the source's tensor of that name"
    why = ": the rows of Q and K must be permuted for its RoPE" if re.search(r"attn_[qk]\.", tensor.name) else ""
    return f"has the source's rows in another order than llama.cpp reads them in{why}"


def _unit_rows(rows: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30))
