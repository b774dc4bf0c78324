"""Reads the matrices of an artifact, of a checkpoint's files and of a loaded model."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.audit.weights.matrix import UnreadWeights, WeightInventory, WeightMatrix, matrices
from exportgate.audit.weights.raw_tensor import FLOAT_TYPES, RawTensor
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES, Checkpoint, files_in
from exportgate.sources.tensor_files import tensors_in

_TORCH_FLOAT_TYPES = {"torch.float64": "f64", "torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}


def is_readable(graphs: Sequence[Path]) -> bool:
    """Return whether the files are of a format whose weights can be read, which a TensorRT engine is not."""
    suffixes = {file.suffix.lower() for file in graphs}
    return suffixes in ({".onnx"}, {".xml"}, {".gguf"}) or suffixes <= set(WEIGHT_SUFFIXES)


def read_artifact(graphs: Sequence[Path]) -> WeightInventory:
    """Return the matrices in .onnx, .xml or .gguf files, or in files of weights alone. Any other format is unread."""
    suffixes = {file.suffix.lower() for file in graphs}
    if suffixes == {".onnx"}:
        from exportgate.audit.weights.onnx_matrices import read_onnx

        return read_onnx(graphs)
    if suffixes == {".xml"}:
        from exportgate.audit.weights.openvino_matrices import read_openvino

        return read_openvino(graphs)
    if suffixes == {".gguf"}:
        from exportgate.audit.weights.gguf_matrices import read_gguf_matrices

        return read_gguf_matrices(graphs[0])
    if suffixes <= set(WEIGHT_SUFFIXES):
        return _read_state_dicts(graphs)
    return WeightInventory((), tuple(UnreadWeights(file.name) for file in graphs), activations=None)


def read_checkpoint(checkpoint: Checkpoint) -> WeightInventory:
    """Return the matrices in a checkpoint's files, without loading its model."""
    if checkpoint.state_dict:
        return _read_state_dicts([checkpoint.state_dict])
    runs_own_code = checkpoint.trust_remote_code or bool(checkpoint.model_class)
    names = files_in(checkpoint.folder, runs_own_code)
    files = [checkpoint.folder / name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    return _read_state_dicts(files, checkpoint.folder)


def checkpoint_tensors(checkpoint: Checkpoint) -> dict[str, RawTensor]:
    """Return the float tensors of a checkpoint's main model by name, vectors included."""
    names = [name for name in files_in(checkpoint.folder) if name.endswith(WEIGHT_SUFFIXES) and "/" not in name]
    return {tensor.name: tensor for name in names for tensor in _tensors_in_file(checkpoint.folder / name)}


def torch_tensors(state: Mapping[str, Any], prefix: str = "") -> Iterator[RawTensor]:
    """Yield views of the float tensors in a state dict, or in a training checkpoint that has one inside."""
    import torch

    for name, value in state.items():
        if isinstance(value, Mapping) and "optim" not in str(name):
            yield from torch_tensors(value, f"{prefix}{name}.")
        elif isinstance(value, torch.Tensor) and str(value.dtype) in _TORCH_FLOAT_TYPES:
            dtype = _TORCH_FLOAT_TYPES[str(value.dtype)]
            data = value.detach()
            if dtype == "bf16":
                # numpy has no bf16.
                data = data.view(torch.uint16)
            yield RawTensor(f"{prefix}{name}", dtype, tuple(value.shape), data.numpy())


def _read_state_dicts(files: Sequence[Path], top_folder: Path | None = None) -> WeightInventory:
    """Return the matrices in safetensors files and pickles.

    A tensor in a subfolder of `top_folder`, as a sentence-transformers module's is, has that subfolder in its name.
    """
    found: list[WeightMatrix] = []
    unread = []
    for file in files:
        is_in_subfolder = top_folder is not None and file.parent != top_folder
        prefix = f"{file.parent.name}/" if is_in_subfolder else ""
        try:
            found += _matrices_in_file(file, prefix)
        except Exception:
            unread.append(UnreadWeights(file.name))
    return WeightInventory(tuple(found), tuple(unread), activations="fp32")


def _matrices_in_file(file: Path, prefix: str) -> list[WeightMatrix]:
    found: list[WeightMatrix] = []
    for tensor in _tensors_in_file(file):
        # A "bias" of several axes is an attention mask that an old checkpoint saved.
        if not tensor.name.endswith("bias"):
            found += matrices(replace(tensor, name=prefix + tensor.name))
    return found


def _tensors_in_file(file: Path) -> Iterator[RawTensor]:
    return _safetensors_tensors(file) if file.suffix == ".safetensors" else _pickled_tensors(file)


def _safetensors_tensors(file: Path) -> Iterator[RawTensor]:
    tensors = tensors_in(file)
    if not tensors:
        raise ValueError(f"{file} is damaged")
    for name, tensor in tensors.items():
        dtype = tensor.dtype.lower()
        if dtype in FLOAT_TYPES:
            yield RawTensor.from_bytes(name, dtype, tensor.shape, np.frombuffer(tensor.data, np.uint8))


def _pickled_tensors(file: Path) -> Iterator[RawTensor]:
    import torch

    # Files from before torch 1.6 are not archives, and cannot be mapped.
    return torch_tensors(torch.load(file, "cpu", mmap=zipfile.is_zipfile(file), weights_only=True))
