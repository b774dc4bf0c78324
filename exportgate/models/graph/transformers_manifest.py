"""Reads export.json, in which transformers.exporters says how it traced each graph of a folder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from exportgate.core.errors import GateError
from exportgate.core.files import read_text
from exportgate.graphs.signature import Graph, Port
from exportgate.models.graph.ports import cache_path

MANIFEST = "export.json"

# The components of a model that answers in one call, and those of a causal language model.
_CHECKABLE = ({"model"}, {"prefill", "decode"})


class _Argument(msgspec.Struct):
    """One argument that a graph was traced with: a tensor, or an object such as a cache."""

    shape: tuple[int, ...] = ()
    container: str = ""


class _Config(msgspec.Struct):
    dynamic: bool = False
    dynamic_shapes: object = None


class _Metadata(msgspec.Struct):
    export_config: _Config
    kwargs: dict[str, _Argument]


class _Component(msgspec.Struct):
    file: str
    metadata: _Metadata


class _Manifest(msgspec.Struct):
    components: dict[str, _Component]


@dataclass(frozen=True)
class DecodeTrace:
    """How the graph `decode` was traced. The defaults stand for any other export, and change nothing."""

    # Whether it saw one token, so that it is not meant for more, whatever its ports say.
    has_one_token: bool = False
    # How many tokens its cache has room for, or 0 for a cache that grows.
    static_cache: int = 0
    # Whether its sizes are all fixed although its cache grows.
    serves_one_step: bool = False

    @property
    def flaws(self) -> tuple[str, ...]:
        """What is wrong with the export, as its manifest alone shows."""
        if not self.serves_one_step:
            return ()
        return (
            "it was traced at fixed sizes with a cache that grows, so it can decode only one token, after a prompt as "
            "long as the example's. Export it with dynamic=True in the config, or with a static cache",
        )

    def applied_to(self, graphs: Mapping[str, Graph]) -> dict[str, Graph]:
        """Return the graphs by role, with the sizes fixed that the trace has fixed and their ports leave free."""
        fixed = {}
        for role, graph in graphs.items():
            inputs = {name: self._as_traced(role, name, port) for name, port in graph.inputs.items()}
            fixed[role] = replace(graph, inputs=inputs)
        return fixed

    def _as_traced(self, role: str, name: str, port: Port) -> Port:
        if self.has_one_token and role == "decode" and name == "input_ids":
            return _with_size(port, 1, 1)
        if self.static_cache and len(port.shape) == 4:
            # A mask is [batch, 1, queries, keys], and keys and values are [batch, heads, past, width].
            if name == "attention_mask":
                return _with_size(port, 3, self.static_cache)
            if cache_path(name):
                return _with_size(port, 2, self.static_cache)
        return port


def require_checkable(folder: Path) -> None:
    """Raise a GateError if transformers.exporters wrote the folder, in parts that cannot be run together."""
    manifest = _read(folder)
    if manifest and set(manifest.components) not in _CHECKABLE:
        raise GateError(
            f"transformers.exporters wrote {folder} as {', '.join(manifest.components)}. Only its exports of one "
            "graph, and those of a causal language model, can be checked. Use the target onnx for this model."
        )


def read_decode_trace(files: Mapping[str, Path]) -> DecodeTrace:
    """Return how an export's graph for the later steps was traced, if transformers.exporters made it."""
    manifest = _read(files["decode"].parent) if "decode" in files else None
    if manifest is None or "decode" not in manifest.components:
        return DecodeTrace()

    traced = manifest.components["decode"].metadata
    arguments = traced.kwargs
    containers = {argument.container for argument in arguments.values()}
    tokens = arguments.get("input_ids", _Argument())
    mask = arguments.get("attention_mask", _Argument())
    has_free_sizes = traced.export_config.dynamic or bool(traced.export_config.dynamic_shapes)
    return DecodeTrace(
        has_one_token=tokens.shape[1:] == (1,),
        static_cache=mask.shape[-1] if "StaticCache" in containers and mask.shape else 0,
        serves_one_step="DynamicCache" in containers and not has_free_sizes,
    )


def _read(folder: Path) -> _Manifest | None:
    """Return a folder's manifest, or None if it has none. A file of that name from another tool is none."""
    file = folder / MANIFEST
    if not file.is_file():
        return None
    try:
        return msgspec.json.decode(read_text(file), type=_Manifest)
    except msgspec.ValidationError:
        return None
    except msgspec.DecodeError as error:
        raise GateError(f"{file} is not valid JSON ({error}). Export the model again.") from None


def _with_size(port: Port, axis: int, size: int) -> Port:
    return replace(port, shape=(*port.shape[:axis], size, *port.shape[axis + 1 :]))
