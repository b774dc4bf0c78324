"""What sentence-transformers does to a model's states, as the files in its folder say."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.pipelines.transforms import transformed

# Each takes the states of one text's real tokens. In this order, the library joins those that its flags turn on.
_POOLINGS: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.max(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states: states.sum(0) / len(states) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda states: np.average(states, 0, np.arange(len(states)) + 1.0)),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}


@dataclass(frozen=True)
class SentenceModules:
    folder: Path
    poolings: tuple[str, ...]
    # The folder and the class of each module after the pooling.
    later: tuple[tuple[str, str], ...]

    @classmethod
    def read(cls, folder: Path) -> "SentenceModules":
        """With no such files, the mean."""
        listed = [(each["path"], each["type"].rpartition(".")[2]) for each in _json(folder / "modules.json") or ()]
        config = _json(folder / next((path for path, kind in listed if kind == "Pooling"), "1_Pooling") / "config.json")
        named = config.get("pooling_mode") or [
            k for k, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")
        ]
        later = tuple(each for each in listed if each[1] not in ("Transformer", "Pooling", "Dropout"))
        return cls(folder, (named,) if isinstance(named, str) else tuple(named or ["mean"]), later)

    @property
    def known(self) -> bool:
        """Whether `embed` can do all of it."""
        dense = (self.folder / path / "model.safetensors" for path, kind in self.later if kind != "Normalize")
        return {kind for _, kind in self.later} <= {"Dense", "Normalize"} and all(map(Path.is_file, dense))

    def pool(self, states: Array) -> Array:
        return np.concatenate([_POOLINGS[name][1](states) for name in self.poolings])

    def embed(self, states: Array, mask: Array) -> Array:
        """This runs in a worker."""
        vectors = np.stack([self.pool(row[real > 0]) for row, real in zip(states, mask, strict=True)])
        for path, kind in self.later:
            vectors = transformed("l2", vectors) if kind == "Normalize" else _dense(self.folder / path, vectors)
        return vectors

    def near_misses(self) -> Iterator[tuple[str, "SentenceModules"]]:
        """What exporters make in its place, in words."""
        for index, (path, kind) in enumerate(self.later):
            yield f"without the {kind} layer {path}", replace(self, later=self.later[:index] + self.later[index + 1 :])
        if len(self.later) > 1:
            yield f"without the layers {', '.join(path for path, _ in self.later)}", replace(self, later=())
        for name in (name for name in ("cls", "max", "mean", "lasttoken") if [name] != [*self.poolings[:1]]):
            poolings = (name, *self.poolings[1:])
            yield f"with {name} pooling, where the checkpoint has {self.poolings[0]}", replace(self, poolings=poolings)


def _dense(folder: Path, vectors: Array) -> Array:
    import torch
    from safetensors.torch import load_file

    weights = {name: value.float() for name, value in load_file(folder / "model.safetensors").items()}
    # Only a class of torch.nn is taken, whatever module the file names.
    name = _json(folder / "config.json").get("activation_function", "Tanh").rpartition(".")[2]
    linear = partial(torch.nn.functional.linear, weight=weights["linear.weight"], bias=weights.get("linear.bias"))
    return np.asarray(getattr(torch.nn, name)()(linear(torch.tensor(vectors, dtype=torch.float32))).detach())


def _json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}
