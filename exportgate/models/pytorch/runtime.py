"""PyTorch as the runtime of artifacts that are weights and a config. They are reloaded from their own folder alone."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from exportgate.graphs.signature import Graph, Weight
from exportgate.pipelines.pipeline import Pipeline
from exportgate.runtimes.base import Loading, Runtime, Session
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS

# By the name of a torch type, since collection imports this file and must not import torch.
_PRECISIONS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}


class _PyTorch(Runtime):
    """Runs a file of weights in the source's own class. A subclass reads one format."""

    requires = ("torch", "transformers")

    @abstractmethod
    def tensors(self, file: Path) -> dict[str, Any]:
        """Return the tensors in a file, by name."""

    def inspect(self, file: Path, loading: Loading) -> Graph:
        """Return the loaded model's signature, with the matrices in the file."""
        from exportgate.models.pytorch.eager import eager_graph

        graph = eager_graph(_pipeline(loading), self._model(file, loading))
        # It runs the source's own code, so no tracer can have baked a size into it.
        return replace(graph, files=(file,), weights=self._matrices(file), whole_model=True, size_thresholds=())

    def load(self, file: Path, loading: Loading) -> Session:
        """Return the loaded model, as a session."""
        from exportgate.models.pytorch.rows_alone import eager_session

        return eager_session(_pipeline(loading), self._model(file, loading))

    def _matrices(self, file: Path) -> tuple[Weight, ...]:
        # Tied weights share their memory, and count once.
        distinct = {tensor.data_ptr(): tensor for tensor in self.tensors(file).values()}
        matrices = []
        for tensor in distinct.values():
            precision = _PRECISIONS.get(str(tensor.dtype))
            if precision and tensor.dim() > 1:
                matrices.append(Weight(precision, tensor.numel()))
        return tuple(matrices)

    def _model(self, file: Path, loading: Loading) -> Any:
        from exportgate.models.pytorch.loading import load_model

        assert loading.source is not None
        return load_model(TASKS[loading.task], self._checkpoint(loading.source, file))

    def _checkpoint(self, source: Checkpoint, file: Path) -> Checkpoint:
        """Return the artifact as a checkpoint, which may be loaded by the same class and code as the source."""
        return replace(source, folder=file.parent)


class Safetensors(_PyTorch):
    """Runs a folder that `save_pretrained` wrote."""

    suffix = ".safetensors"

    def tensors(self, file: Path) -> dict[str, Any]:
        """Return the tensors in a file, by name."""
        from safetensors.torch import load_file

        return load_file(file)


class StateDict(_PyTorch):
    """Runs a state dict that `torch.save` wrote, with the config beside it."""

    suffix = ".pth"

    def tensors(self, file: Path) -> dict[str, Any]:
        """Return the tensors in a file, by name."""
        import torch

        return dict(torch.load(file, weights_only=True, mmap=True))

    def _checkpoint(self, source: Checkpoint, file: Path) -> Checkpoint:
        return replace(source, folder=file.parent, state_dict=file)


def _pipeline(loading: Loading) -> Pipeline:
    assert loading.source is not None
    return TASKS[loading.task].suiting(loading.source).pipeline
