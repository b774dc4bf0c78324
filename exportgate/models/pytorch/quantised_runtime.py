"""PyTorch as a stand-in for the engines that serve quantised safetensors. It runs their weights unpacked, in fp32."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exportgate.core.errors import GateError
from exportgate.graphs.signature import Graph, Weight
from exportgate.runtimes.base import Loading, Runtime, Session
from exportgate.sources.quantised.declared import UnpackingError, declared, shards_in
from exportgate.sources.quantised.skip_lists import skip_list_flaws
from exportgate.tasks import TASKS

if TYPE_CHECKING:
    from exportgate.sources.quantised.reading import StoredTensor


class QuantisedSafetensors(Runtime):
    """Runs a folder that llm-compressor, GPTQModel or AutoAWQ wrote. The file that it is given is any of its shards."""

    suffix = ".safetensors"
    requires = ("torch", "transformers")
    stands_in_for = "the serving engine's kernels, and any rounding of activations or of the cache in them"

    def inspect(self, file: Path, loading: Loading) -> Graph:
        """Return the source's signature, with the folder's packed matrices and what would trip an engine up."""
        import torch

        from exportgate.models.pytorch.eager import eager_graph
        from exportgate.models.pytorch.loading import load_model
        from exportgate.sources.quantised.reading import read_folder

        assert loading.source is not None
        task = TASKS[loading.task].suiting(loading.source)
        # The folder itself may be too broken to load, and that is a finding, not an error.
        source = load_model(task, loading.source)
        linear_layers = {name for name, module in source.named_modules() if isinstance(module, torch.nn.Linear)}

        folder = file.parent
        layout, tensors = read_folder(folder)
        precision = "int8" if layout.bits == 8 else "int4"
        try:
            packed, unpacked = _sizes_by_layer(tensors)
            settings = declared(folder) or {}
            problems = tuple(skip_list_flaws(settings, list(packed), sorted(linear_layers & unpacked)))
        except UnpackingError as cause:
            packed, problems = {}, (f"{cause}. Save it again with the library that quantised it",)
        return replace(
            eager_graph(task.pipeline, source),
            files=tuple(shards_in(folder)),
            weights=tuple(Weight(precision, size) for size in packed.values()),
            whole_model=True,
            size_thresholds=(),
            problems=problems,
        )

    def load(self, file: Path, loading: Loading) -> Session:
        """Return the model that the folder's own config describes, with its weights unpacked."""
        from exportgate.models.pytorch.rows_alone import eager_session

        assert loading.source is not None
        pipeline = TASKS[loading.task].suiting(loading.source).pipeline
        return eager_session(pipeline, self._model(file.parent, loading))

    def _model(self, folder: Path, loading: Loading) -> Any:
        from exportgate.models.pytorch.loading import load_model
        from exportgate.sources.quantised.reading import read_folder

        assert loading.source is not None
        _, tensors = read_folder(folder)
        try:
            weights = {tensor.name: tensor.values.contiguous() for tensor in tensors}
        except UnpackingError as cause:
            raise GateError(str(cause)) from None
        return load_model(TASKS[loading.task], replace(loading.source, folder=folder, adapter=None), weights=weights)


def _sizes_by_layer(tensors: Iterable["StoredTensor"]) -> tuple[dict[str, int], set[str]]:
    """Return how many values each packed layer has, and the names of the layers whose weight is stored as floats."""
    packed = {}
    unpacked = set()
    for tensor in tensors:
        layer = tensor.name.removesuffix(".weight")
        if tensor.was_packed:
            packed[layer] = tensor.values.numel()
        else:
            unpacked.add(layer)
    return packed, unpacked
