"""PyTorch, for artifacts that are weights and a config. They are reloaded from their own folder alone."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from exportgate.graphs.signature import Graph, Weight
from exportgate.pipelines.pipeline import Pipeline
from exportgate.runtimes.base import Loading, Runtime, Session
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS

_PRECISIONS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}


def _pipeline(loading: Loading) -> Pipeline:
    assert loading.source is not None
    return TASKS[loading.task].suiting(loading.source).pipeline


class _PyTorch(Runtime):
    requires = ("torch", "transformers")

    @abstractmethod
    def tensors(self, file: Path) -> dict[str, Any]: ...

    def inspect(self, file: Path, loading: Loading) -> Graph:
        from exportgate.models.pytorch.eager import eager_graph

        graph = eager_graph(_pipeline(loading), self._model(file, loading))
        distinct = {tensor.data_ptr(): tensor for tensor in self.tensors(file).values()}.values()
        matrices = [tensor for tensor in distinct if tensor.dim() > 1 and str(tensor.dtype) in _PRECISIONS]
        weights = tuple(Weight(_PRECISIONS[str(tensor.dtype)], tensor.numel()) for tensor in matrices)
        # It runs the source's own code, so no tracer can have baked a size into it.
        return replace(graph, files=(file,), weights=weights, whole_model=True, size_thresholds=())

    def load(self, file: Path, loading: Loading) -> Session:
        from exportgate.models.pytorch.rows_alone import eager_session

        return eager_session(_pipeline(loading), self._model(file, loading))

    def _model(self, file: Path, loading: Loading) -> Any:
        from exportgate.models.pytorch.loading import load_model

        assert loading.source is not None
        return load_model(TASKS[loading.task], self._checkpoint(loading.source, file))

    def _checkpoint(self, source: Checkpoint, file: Path) -> Checkpoint:
        return replace(source, folder=file.parent)


class Safetensors(_PyTorch):
    suffix = ".safetensors"

    def tensors(self, file: Path) -> dict[str, Any]:
        from safetensors.torch import load_file

        return load_file(file)


class StateDict(_PyTorch):
    suffix = ".pth"

    def tensors(self, file: Path) -> dict[str, Any]:
        import torch

        return dict(torch.load(file, weights_only=True, mmap=True))

    def _checkpoint(self, source: Checkpoint, file: Path) -> Checkpoint:
        return replace(source, folder=file.parent, state_dict=file)
