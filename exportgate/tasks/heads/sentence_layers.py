"""The modules of sentence-transformers as a part of the model: they are traced, rounded and counted with it.

Their attributes have the library's names, since those are the keys of the saved weights.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from exportgate.core.errors import GateError, summarise
from exportgate.sources.config_files import read_json

# The least that anything is divided by. It is a normal number in fp16.
_LEAST_DIVISOR = 1e-4


class Dense(nn.Module):
    """A linear layer and an activation, perhaps with a residual connection."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.width = config["in_features"]
        out_features = config["out_features"]
        self.linear = nn.Linear(self.width, out_features, bias=config.get("bias", True))
        self.activation_function = _activation(config.get("activation_function") or "torch.nn.Tanh")
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            keeps_width = self.width == out_features
            self.residual = nn.Identity() if keeps_width else nn.Linear(self.width, out_features, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output: Tensor = self.activation_function(self.linear(vectors))
        if self.residual is not None:
            output = output + self.residual(vectors)
        return output


def _activation(dotted_name: str) -> Any:
    class_name = dotted_name.rpartition(".")[2]
    if not dotted_name.startswith("torch.nn.") or not hasattr(nn, class_name):
        raise ValueError(f"its activation function, {dotted_name}, is not one of torch.nn's")
    return getattr(nn, class_name)()


class LayerNorm(nn.Module):
    """Layer normalisation of the pooled vector."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.width = config["dimension"]
        self.norm = nn.LayerNorm(self.width)

    def forward(self, vectors: Tensor) -> Any:
        return self.norm(vectors)


class Normalize(nn.Module):
    """Scales each vector to unit length."""

    def forward(self, vectors: Tensor) -> Tensor:
        # Scaled first, so that the squares neither overflow nor vanish in fp16.
        scaled = vectors / vectors.abs().amax(-1, keepdim=True).clamp_min(_LEAST_DIVISOR)
        return scaled / (scaled * scaled).sum(-1, keepdim=True).sqrt().clamp_min(_LEAST_DIVISOR)


_LAYERS_WITH_WEIGHTS = {"Dense": Dense, "LayerNorm": LayerNorm}


def load_layer(folder: Path, kind: str) -> Any:
    """Return a new copy of the module in a folder, given the name of its class."""
    if kind == "Normalize":
        return Normalize()
    try:
        layer = _LAYERS_WITH_WEIGHTS[kind](read_json(folder / "config.json") or {})
        layer.load_state_dict(_read_weights(folder))
    except Exception as error:
        raise GateError(f"Cannot load the {kind} module {folder}: {summarise(error)}. Save it again.") from None
    return layer.eval()


def _read_weights(folder: Path) -> Any:
    safetensors_file = folder / "model.safetensors"
    pickle_file = folder / "pytorch_model.bin"
    if pickle_file.is_file() and not safetensors_file.is_file():
        return torch.load(pickle_file, "cpu", weights_only=True)
    return load_file(safetensors_file)


@cache
def shared_layer(folder: Path, kind: str) -> Any:
    """Return a module that no caller may change. A twin rounds its weights, so it needs a copy of its own."""
    return load_layer(folder, kind)


class Sentence(nn.Module):
    """From states to `sentence_embedding`, under padding on either side."""

    def __init__(self, poolings: tuple[str, ...], skipped: int, layers: dict[str, Any], width: int | None) -> None:
        """The first `skipped` tokens are not pooled, and the result is cut to `width` values."""
        super().__init__()
        self._poolings = poolings
        self._skipped = skipped
        self._width = width
        self.layers = nn.ModuleDict(layers)

    def extra_repr(self) -> str:
        return f"{self._poolings}, {self._skipped}, {self._width}"

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        vectors = self._pool(states, mask)
        for name, layer in self.layers.items():
            width = getattr(layer, "width", None)
            if width not in (None, vectors.shape[-1]):
                raise GateError(f"{name} takes {width} values, and gets {vectors.shape[-1]}. Save the model again.")
            vectors = layer(vectors)
        return vectors[:, : self._width]

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        # Each token's place among the real ones of its row, counting from 1.
        places = mask.cumsum(1)[..., None]
        length = mask.sum(1)[:, None, None]
        # A row that is shorter than the prompt is pooled over its last token.
        first = length.clamp_max(self._skipped + 1)
        kept = (mask[..., None] > 0) & (places >= first)

        def mean(weights: Tensor) -> Tensor:
            # No sum is larger than its terms, and padding is replaced, not multiplied: fp16 needs both.
            shares = weights / weights.sum(1, keepdim=True).clamp_min(_LEAST_DIVISOR)
            return (torch.where(kept, states, 0.0) * shares).sum(1)

        # Each is a function, so that only those in use are traced.
        poolings = {
            "cls": lambda: mean((kept & (places == first)).float()),
            # The mean takes the place of padding, since it is never above the maximum.
            "max": lambda: torch.where(kept, states, mean(kept.float())[:, None]).amax(1),
            "mean": lambda: mean(kept.float()),
            "mean_sqrt_len_tokens": lambda: mean(kept.float()) * kept.float().sum(1).sqrt(),
            "weightedmean": lambda: mean(kept.float() * (places.float() / length.clamp_min(1).float())),
            "lasttoken": lambda: mean((kept & (places == length)).float()),
        }
        return torch.cat([poolings[name]() for name in self._poolings], -1)
