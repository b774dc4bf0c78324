"""The modules of sentence-transformers as a part of the model: they are traced, rounded and counted with it."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from exportgate.core.errors import GateError, summarise
from exportgate.sources.config_files import read_json


class Dense(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.width, wanted = config["in_features"], config["out_features"]
        self.linear = nn.Linear(self.width, wanted, bias=config.get("bias", True))
        name = config.get("activation_function") or "torch.nn.Tanh"
        if not name.startswith("torch.nn.") or not hasattr(nn, name.rpartition(".")[2]):
            raise ValueError(f"its activation function, {name}, is not one of torch.nn's")
        self.activation_function = getattr(nn, name.rpartition(".")[2])()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if self.width == wanted else nn.Linear(self.width, wanted, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        found: Tensor = self.activation_function(self.linear(vectors))
        return found if self.residual is None else found + self.residual(vectors)


class LayerNorm(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.width = config["dimension"]
        self.norm = nn.LayerNorm(self.width)

    def forward(self, vectors: Tensor) -> Any:
        return self.norm(vectors)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        # Scaled first, so that the squares neither overflow nor vanish in fp16.
        scaled = vectors / vectors.abs().amax(-1, keepdim=True).clamp_min(1e-4)
        return scaled / (scaled * scaled).sum(-1, keepdim=True).sqrt().clamp_min(1e-4)


def load_layer(folder: Path, kind: str) -> Any:
    if kind == "Normalize":
        return Normalize()
    try:
        layer = {"Dense": Dense, "LayerNorm": LayerNorm}[kind](read_json(folder / "config.json") or {})
        safe = folder / "model.safetensors"
        pickled = not safe.is_file() and (file := folder / "pytorch_model.bin").is_file()
        layer.load_state_dict(torch.load(file, "cpu", weights_only=True) if pickled else load_file(safe))
    except Exception as error:
        raise GateError(f"Cannot load the {kind} module {folder}: {summarise(error)}. Save it again.") from None
    return layer.eval()


# For those that only read it. A twin rounds the weights of its own.
shared_layer = cache(load_layer)


class Sentence(nn.Module):
    """From states to `sentence_embedding`, under padding on either side."""

    def __init__(self, poolings: tuple[str, ...], skipped: int, layers: dict[str, Any], width: int | None) -> None:
        super().__init__()
        self._poolings, self._skipped, self._width = poolings, skipped, width
        self.layers = nn.ModuleDict(layers)

    def extra_repr(self) -> str:
        return f"{self._poolings}, {self._skipped}, {self._width}"

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        places, length = mask.cumsum(1)[..., None], mask.sum(1)[:, None, None]
        first = length.clamp_max(self._skipped + 1)
        kept = (mask[..., None] > 0) & (places >= first)

        def mean(weights: Tensor) -> Tensor:
            # No sum is larger than its terms, and padding is replaced, not multiplied: fp16 needs both.
            shares = weights / weights.sum(1, keepdim=True).clamp_min(1e-4)
            return (torch.where(kept, states, 0.0) * shares).sum(1)

        poolings = {
            "cls": lambda: mean((kept & (places == first)).float()),
            "max": lambda: torch.where(kept, states, mean(kept.float())[:, None]).amax(1),
            "mean": lambda: mean(kept.float()),
            "mean_sqrt_len_tokens": lambda: mean(kept.float()) * kept.float().sum(1).sqrt(),
            "weightedmean": lambda: mean(kept.float() * (places.float() / length.clamp_min(1).float())),
            "lasttoken": lambda: mean((kept & (places == length)).float()),
        }
        vectors = torch.cat([poolings[name]() for name in self._poolings], -1)
        for name, layer in self.layers.items():
            if (width := getattr(layer, "width", None)) not in (None, vectors.shape[-1]):
                raise GateError(f"{name} takes {width} values, and gets {vectors.shape[-1]}. Save the model again.")
            vectors = layer(vectors)
        return vectors[:, : self._width]
