"""What sentence-transformers does to a text before the model and to its states afterwards, as a folder's files say."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.pipelines.transforms import transformed
from exportgate.sources.config_files import read_json

OUTPUT = "sentence_embedding"


class _Pooling(NamedTuple):
    # What follows "pooling_mode_" in the key that switches it on in older configs.
    flag: str
    # Takes the states of one text's tokens, and their places from 1.
    pool: Callable[[Array, Array], Array]


# Where a config switches on several poolings, sentence-transformers joins their vectors in this order.
_POOLINGS = {
    "cls": _Pooling("cls_token", lambda states, _: states[0]),
    "max": _Pooling("max_tokens", lambda states, _: states.max(0)),
    "mean": _Pooling("mean_tokens", lambda states, _: states.mean(0)),
    "mean_sqrt_len_tokens": _Pooling("mean_sqrt_len_tokens", lambda states, _: states.sum(0) / len(states) ** 0.5),
    "weightedmean": _Pooling("weightedmean_tokens", lambda states, places: np.average(states, 0, places)),
    "lasttoken": _Pooling("lasttoken", lambda states, _: states[-1]),
}
# The poolings that an exporter may use by mistake, which `near_misses` tries.
_USUAL_POOLINGS = ("cls", "max", "mean", "lasttoken")
_USUAL_POOLING_FOLDER = "1_Pooling"
_LAYERS = ("Dense", "LayerNorm", "Normalize")
_ADVICE = (
    f"exportgate knows a Transformer, a Pooling, and then any of {', '.join(_LAYERS)} and Dropout. "
    "To check the transformer alone, give a copy of the folder without modules.json."
)


@dataclass(frozen=True)
class SentenceModules:
    """A folder's pooling, the modules after it, and the settings that change a text before it is tokenized."""

    folder: Path
    # Whether the folder states a pooling, as those of sentence-transformers do. If not, the states' mean is taken.
    stated: bool
    poolings: tuple[str, ...]
    # The folder and the class of each module after the pooling.
    later: tuple[tuple[str, str], ...]
    # The default prompt, and whether its tokens are pooled.
    prompt: str
    include_prompt: bool
    truncate_dim: int | None
    lower_case: bool

    @classmethod
    def read(cls, folder: Path) -> "SentenceModules":
        """Return what a folder's files say. A module or a setting that is not understood is an error."""
        # Each is a folder and a class: the Transformer, then the Pooling, then any later layers.
        modules = _checked_modules(folder)
        pooling_folder = folder / (modules[1][0] if len(modules) > 1 else _USUAL_POOLING_FOLDER)
        stated_pooling = read_json(pooling_folder / "config.json")
        pooling = stated_pooling or {}
        settings = settings_of(folder)
        return cls(
            folder=folder,
            stated=stated_pooling is not None,
            poolings=_pooling_names(pooling, pooling_folder),
            later=tuple((path, kind) for path, kind in modules[2:] if kind != "Dropout"),
            prompt=_default_prompt(settings, folder),
            include_prompt=pooling.get("include_prompt", True),
            truncate_dim=settings.get("truncate_dim"),
            lower_case=bool(settings.get("do_lower_case")),
        )

    @cached_property
    def skipped(self) -> int:
        """How many of a text's first tokens are not pooled: the prompt's, without a token that closes a text."""
        if self.include_prompt or not self.prompt:
            return 0
        from exportgate.sources.pretrained import load_tokenizer

        tokenizer = load_tokenizer(self.folder, False)  # Without trust_remote_code.
        ids = tokenizer(self.prompt.lower() if self.lower_case else self.prompt)["input_ids"]
        return len(ids) - 1 if ids[-1] in tokenizer.all_special_ids else len(ids)

    def vector(self, states: Array) -> Array:
        """Return the embedding of one text, given the states of its real tokens."""
        # A probe that is shorter than the prompt is pooled over its last token.
        start = min(self.skipped, len(states) - 1)
        places = np.arange(start, len(states)) + 1.0
        vector = np.concatenate([_POOLINGS[name].pool(states[start:], places) for name in self.poolings])
        for path, kind in self.later:
            vector = _apply_layer(self.folder / path, kind, vector)
        return vector[: self.truncate_dim]

    def embed(self, states: Array, mask: Array) -> Array:
        """Return the embeddings of a padded batch."""
        return np.stack([self.vector(row[row_mask > 0]) for row, row_mask in zip(states, mask, strict=True)])

    def near_misses(self) -> Iterator[tuple[str, "SentenceModules"]]:
        """Yield the mistakes that exporters make: each in words, and as the modules that would give its result."""
        for index, (path, kind) in enumerate(self.later):
            others = self.later[:index] + self.later[index + 1 :]
            yield f"without the {kind} layer {path}", replace(self, later=others)
        if len(self.later) > 1:
            yield f"without the layers {', '.join(path for path, _ in self.later)}", replace(self, later=())
        right = self.poolings[0]
        for name in _USUAL_POOLINGS:
            if name != right:
                poolings = (name, *self.poolings[1:])
                yield f"with {name} pooling, where the checkpoint has {right}", replace(self, poolings=poolings)
        if self.prompt and not self.include_prompt:
            yield "with the prompt pooled too, where include_prompt is false", replace(self, include_prompt=True)
        if self.truncate_dim:
            yield f"before it is cut to truncate_dim = {self.truncate_dim}", replace(self, truncate_dim=None)


def settings_of(folder: Path) -> dict[str, Any]:
    """Return the library's settings for the transformer and for the whole model, in one table."""
    of_transformer = read_json(folder / "sentence_bert_config.json") or {}
    of_model = read_json(folder / "config_sentence_transformers.json") or {}
    return of_transformer | of_model


def has_pooling(folder: Path) -> bool:
    """Return whether sentence-transformers pools the model's states, be it with a module that we do not know."""
    if (folder / _USUAL_POOLING_FOLDER / "config.json").is_file():
        return True
    return any("Pooling" in name for _, name in _read_modules(folder / "modules.json"))


def _pooling_names(config: Mapping[str, Any], pooling_folder: Path) -> tuple[str, ...]:
    flagged = [name for name, pooling in _POOLINGS.items() if config.get(f"pooling_mode_{pooling.flag}")]
    stated = config.get("pooling_mode") or flagged or "mean"
    names = (stated,) if isinstance(stated, str) else tuple(stated)
    for name in names:
        if name not in _POOLINGS:
            raise GateError(f"{pooling_folder} has the pooling {name!r}. Known are: {', '.join(_POOLINGS)}.")
    return names


def _default_prompt(settings: Mapping[str, Any], folder: Path) -> str:
    prompts = settings.get("prompts") or {}
    name = settings.get("default_prompt_name")
    if name and name not in prompts:
        raise GateError(f"{folder} has the default_prompt_name {name!r}, and no such prompt. Add or remove it.")
    return prompts.get(name) or ""


def _read_modules(file: Path) -> list[tuple[str, str]]:
    """Return the folder and the dotted class name of each module in a modules.json, which may be absent."""
    try:
        entries = json.loads(file.read_bytes()) if file.is_file() else []
        return [(str(entry["path"]), str(entry["type"])) for entry in entries]
    except (ValueError, TypeError, KeyError) as error:
        raise GateError(f"{file} is not a list of modules ({error!r}). Save the model again.") from None


def _checked_modules(folder: Path) -> list[tuple[str, str]]:
    """Return the folder and the class of each of a folder's modules. Any that is not understood is an error."""
    file = folder / "modules.json"
    modules = []
    for place, (path, dotted_name) in enumerate(_read_modules(file)):
        kind = dotted_name.rpartition(".")[2]
        if not dotted_name.startswith("sentence_transformers.") or kind not in _kinds_allowed_at(place):
            raise GateError(f"Module {place} of {file} is {dotted_name}, which is not supported there. {_ADVICE}")
        if kind != "Transformer":
            _check_config(folder, path, kind)
        modules.append((path, kind))
    if modules:
        output = settings_of(folder).get("module_output_name")
        if output not in (None, "token_embeddings"):
            raise GateError(f"The Transformer module of {folder} gives {output}, which is not supported. {_ADVICE}")
    return modules


def _kinds_allowed_at(place: int) -> tuple[str, ...]:
    if place == 0:
        return ("Transformer",)
    if place == 1:
        return ("Pooling",)
    return (*_LAYERS, "Dropout")


def _check_config(folder: Path, path: str, kind: str) -> None:
    """Raise an error if a module lacks its config, or works on something other than the sentence's embedding."""
    config = read_json(folder / path / "config.json")
    if config is None:
        if kind in ("Normalize", "Dropout"):
            return
        raise GateError(f"{folder / 'modules.json'} lists {path}, which has no config.json. Copy the whole folder.")
    features = {config.get("module_input_name") or OUTPUT, config.get("module_output_name") or OUTPUT}
    if others := features - {OUTPUT}:
        raise GateError(f"{folder / path} is a {kind} module on {min(others)}, which is not supported. {_ADVICE}")


def _apply_layer(folder: Path, kind: str, vector: Array) -> Array:
    if kind == "Normalize":
        return transformed("l2", vector)
    import torch

    from exportgate.tasks.heads.sentence_layers import shared_layer

    layer = shared_layer(folder, kind)
    # A near miss that drops one layer may hand the next another width. Its result is then bound not to match.
    if len(vector) != layer.width:
        return vector
    with torch.no_grad():
        return np.asarray(layer(torch.tensor(vector, dtype=torch.float32)))
