"""What sentence-transformers does to a text before the model and to its states afterwards, as a folder's files say."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.pipelines.transforms import transformed
from exportgate.sources.config_files import read_json

OUTPUT = "sentence_embedding"
# Each takes the states of one text's tokens, and their places from 1. The library joins flagged ones in this order.
_POOLINGS: dict[str, tuple[str, Callable[[Array, Array], Array]]] = {
    "cls": ("cls_token", lambda states, _: states[0]),
    "max": ("max_tokens", lambda states, _: states.max(0)),
    "mean": ("mean_tokens", lambda states, _: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states, _: states.sum(0) / len(states) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda states, places: np.average(states, 0, places)),
    "lasttoken": ("lasttoken", lambda states, _: states[-1]),
}
_LAYERS = ("Dense", "LayerNorm", "Normalize")
_CURE = (
    f"exportgate knows a Transformer, a Pooling, and then any of {', '.join(_LAYERS)} and Dropout. "
    "To check the transformer alone, give a copy of the folder without modules.json."
)


@dataclass(frozen=True)
class SentenceModules:
    folder: Path
    # Whether the folder is one of the library's. Any other is pooled by its mean.
    stated: bool
    poolings: tuple[str, ...]
    # The folder and the class of each module after the pooling.
    later: tuple[tuple[str, str], ...]
    # The default one, and whether its tokens are pooled.
    prompt: str
    include_prompt: bool
    truncate_dim: int | None
    lower_case: bool

    @classmethod
    def read(cls, folder: Path) -> "SentenceModules":
        pooling, later = _listed(folder)
        config, model = read_json(folder / pooling / "config.json"), settings_of(folder)
        flagged = [name for name, (flag, _) in _POOLINGS.items() if (config or {}).get(f"pooling_mode_{flag}")]
        named = (config or {}).get("pooling_mode") or flagged or "mean"
        poolings = (named,) if isinstance(named, str) else tuple(named)
        if unknown := [name for name in poolings if name not in _POOLINGS]:
            raise GateError(f"{folder / pooling} has the pooling {unknown[0]!r}. Known are: {', '.join(_POOLINGS)}.")
        prompts, default = model.get("prompts") or {}, model.get("default_prompt_name")
        if default and default not in prompts:
            raise GateError(f"{folder} has the default_prompt_name {default!r}, and no such prompt. Add or remove it.")
        around = prompts.get(default) or "", (config or {}).get("include_prompt", True), model.get("truncate_dim")
        return cls(folder, config is not None, poolings, later, *around, bool(model.get("do_lower_case")))

    @cached_property
    def skipped(self) -> int:
        """How many of a text's first tokens are not pooled: the prompt's, without a token that closes a text."""
        if self.include_prompt or not self.prompt:
            return 0
        from exportgate.sources.pretrained import load_tokenizer

        tokenizer = load_tokenizer(self.folder, False)
        ids = tokenizer(self.prompt.lower() if self.lower_case else self.prompt)["input_ids"]
        return len(ids) - (ids[-1] in tokenizer.all_special_ids)

    def vector(self, states: Array) -> Array:
        """Of one text's real tokens. A probe that is shorter than the prompt is pooled over its last token."""
        start = min(self.skipped, len(states) - 1)
        kept = states[start:], np.arange(start, len(states)) + 1.0
        vector = np.concatenate([_POOLINGS[name][1](*kept) for name in self.poolings])
        for path, kind in self.later:
            vector = transformed("l2", vector) if kind == "Normalize" else _through(self.folder / path, kind, vector)
        return vector[: self.truncate_dim]

    def embed(self, states: Array, mask: Array) -> Array:
        return np.stack([self.vector(row[real > 0]) for row, real in zip(states, mask, strict=True)])

    def near_misses(self) -> Iterator[tuple[str, "SentenceModules"]]:
        """What exporters make in its place, in words."""
        for index, (path, kind) in enumerate(self.later):
            yield f"without the {kind} layer {path}", replace(self, later=self.later[:index] + self.later[index + 1 :])
        if len(self.later) > 1:
            yield f"without the layers {', '.join(path for path, _ in self.later)}", replace(self, later=())
        for name in (name for name in ("cls", "max", "mean", "lasttoken") if [name] != [*self.poolings[:1]]):
            poolings = (name, *self.poolings[1:])
            yield f"with {name} pooling, where the checkpoint has {self.poolings[0]}", replace(self, poolings=poolings)
        if self.prompt and not self.include_prompt:
            yield "with the prompt pooled too, where include_prompt is false", replace(self, include_prompt=True)
        if self.truncate_dim:
            yield f"before it is cut to truncate_dim = {self.truncate_dim}", replace(self, truncate_dim=None)


def settings_of(folder: Path) -> dict[str, Any]:
    """The transformer's and the whole model's."""
    module, model = (read_json(folder / f"{n}.json") for n in ("sentence_bert_config", "config_sentence_transformers"))
    return (module or {}) | (model or {})


def has_pooling(folder: Path) -> bool:
    """Return whether sentence-transformers pools the model's states, be it with a module that we do not know."""
    if (folder / "1_Pooling" / "config.json").is_file():
        return True
    return any("Pooling" in name for _, name in _read_modules(folder / "modules.json"))


def _read_modules(file: Path) -> list[tuple[str, str]]:
    """Return the folder and the class of each module in a modules.json, which may be absent."""
    try:
        entries = json.loads(file.read_bytes()) if file.is_file() else []
        return [(str(each["path"]), str(each["type"])) for each in entries]
    except (ValueError, TypeError, KeyError) as error:
        raise GateError(f"{file} is not a list of modules ({error!r}). Save the model again.") from None


def _listed(folder: Path) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The pooling's folder, and the modules after it. Any that is not understood is refused."""
    file = folder / "modules.json"
    listed = _read_modules(file)
    for place, (path, name) in enumerate(listed):
        wanted = (("Transformer",), ("Pooling",), (*_LAYERS, "Dropout"))[min(place, 2)]
        if not name.startswith("sentence_transformers.") or (kind := name.rpartition(".")[2]) not in wanted:
            raise GateError(f"Module {place} of {file} is {name}, which is not supported there. {_CURE}")
        config = read_json(folder / path / "config.json") if place else {}
        if config is None and kind not in ("Normalize", "Dropout"):
            raise GateError(f"{file} lists {path}, which has no config.json. Copy the whole folder.")
        if other := {(config or {}).get(f"module_{side}_name") or OUTPUT for side in ("input", "output")} - {OUTPUT}:
            raise GateError(f"{folder / path} is a {kind} module on {min(other)}, which is not supported. {_CURE}")
    if listed and (made := settings_of(folder).get("module_output_name")) not in (None, "token_embeddings"):
        raise GateError(f"The Transformer module of {folder} gives {made}, which is not supported. {_CURE}")
    later = tuple((path, kind) for path, name in listed[2:] if (kind := name.rpartition(".")[2]) != "Dropout")
    return listed[1][0] if listed[1:] else "1_Pooling", later


def _through(folder: Path, kind: str, vector: Array) -> Array:
    import torch

    from exportgate.tasks.heads.sentence_layers import shared_layer

    # A near miss may hand a layer another width, and is then no explanation of anything.
    if len(vector) != (layer := shared_layer(folder, kind)).width:
        return vector
    with torch.no_grad():
        return np.asarray(layer(torch.tensor(vector, dtype=torch.float32)))
