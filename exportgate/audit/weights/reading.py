"""The matrices of an artifact, of a checkpoint's files and of a loaded model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.audit.weights.matrix import Contents, Matrix, Tensor, matrices
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES, Checkpoint, files_in
from exportgate.sources.tensor_files import tensors_in

_TORCH_KINDS = {"torch.float64": "f64", "torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}


def is_readable(graphs: Sequence[Path]) -> bool:
    """Return whether the files are of a format whose weights can be read, which a TensorRT engine is not."""
    suffixes = {file.suffix.lower() for file in graphs}
    return suffixes in ({".onnx"}, {".xml"}) or suffixes <= set(WEIGHT_SUFFIXES)


def read_artifact(graphs: Sequence[Path]) -> Contents:
    """`graphs` are .onnx or .xml files, or weights alone. Any other format is unread."""
    suffixes = {file.suffix.lower() for file in graphs}
    if suffixes == {".onnx"}:
        from exportgate.audit.weights.onnx_weights import read_onnx

        return read_onnx(graphs)
    if suffixes == {".xml"}:
        from exportgate.audit.weights.openvino_weights import read_openvino

        return read_openvino(graphs)
    if suffixes <= set(WEIGHT_SUFFIXES):
        return _state_dicts(graphs)
    return Contents((), tuple((file.name, 1) for file in graphs), None)


def read_checkpoint(checkpoint: Checkpoint) -> Contents:
    folder = checkpoint.folder
    names = files_in(folder, checkpoint.trust_remote_code or bool(checkpoint.model_class))
    files = [folder / name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    return _state_dicts([checkpoint.state_dict]) if checkpoint.state_dict else _state_dicts(files, folder)


def _state_dicts(files: Sequence[Path], top: Path | None = None) -> Contents:
    """A tensor in a folder under `top`, as a sentence-transformers module's is, has that folder in its name."""
    found, unread = list[Matrix](), []
    for file in files:
        try:
            tensors = _safetensors(file) if file.suffix == ".safetensors" else _pickled(file)
            if top and file.parent != top:
                tensors = (replace(tensor, name=f"{file.parent.name}/{tensor.name}") for tensor in tensors)
            # A "bias" of several axes is an attention mask that an old checkpoint saved.
            found += [matrix for tensor in tensors if not tensor.name.endswith("bias") for matrix in matrices(tensor)]
        except Exception:
            unread.append((file.name, 1))
    return Contents(tuple(found), tuple(unread), "fp32")


def torch_tensors(state: Mapping[str, Any], prefix: str = "") -> Iterator[Tensor]:
    """Views of the floats in a state dict, or in a training checkpoint that has one inside."""
    import torch

    for name, value in state.items():
        if isinstance(value, Mapping) and "optim" not in str(name):
            yield from torch_tensors(value, f"{prefix}{name}.")
        elif isinstance(value, torch.Tensor) and (kind := _TORCH_KINDS.get(str(value.dtype))):
            data = value.detach().view(torch.uint16) if kind == "bf16" else value.detach()
            yield Tensor(f"{prefix}{name}", kind, tuple(value.shape), data.numpy())


def _safetensors(file: Path) -> Iterator[Tensor]:
    if not (tensors := tensors_in(file)):
        raise ValueError(f"{file} is damaged")
    for name, each in tensors.items():
        if (kind := each.dtype.lower()) in _TORCH_KINDS.values():
            yield Tensor.at(name, kind, list(each.shape), np.frombuffer(each.data, np.uint8), 0)


def _pickled(file: Path) -> Iterator[Tensor]:
    import zipfile

    import torch

    # Files from before torch 1.6 are not archives, and cannot be mapped.
    return torch_tensors(torch.load(file, "cpu", mmap=zipfile.is_zipfile(file), weights_only=True))
