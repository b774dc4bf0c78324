"""Detectors whose config names one of timm's ResNets. transformers' own is the same network under other names."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_utils import load_state_dict

from exportgate.core.errors import GateError, summarise
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES, Checkpoint, needed_files
from exportgate.sources.config_files import read_json
from exportgate.sources.pretrained import load_config

_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_RESNETS: dict[str, dict[str, object]] = {
    "resnet18": {"depths": [2, 2, 2, 2], **_BASIC},
    "resnet34": {"depths": [3, 4, 6, 3], **_BASIC},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
    "resnet152": {"depths": [3, 8, 36, 3]},
}
_WEIGHT = re.compile(r"(.*backbone\..*?)(?:layer(\d)\.(\d+)\.)?(conv|bn|downsample\.)(\d)(\.\w+)")


def stand_in(checkpoint: Checkpoint) -> "transformers.ResNetConfig | None":
    """None if the checkpoint has no backbone of timm's, or one that timm must run."""
    if checkpoint.model_class or checkpoint.state_dict or not _mentions_backbone(checkpoint.folder):
        return None
    backbone = getattr(load_config(checkpoint), "backbone_config", None)
    if backbone is None or backbone.model_type != "timm_backbone":
        return None
    sizes, stages = _RESNETS.get(backbone.backbone.partition(".")[0]), list(backbone.out_indices or [-1])
    if sizes and getattr(backbone, "output_stride", None) in (None, 32) and 0 not in stages:
        return transformers.ResNetConfig(**sizes, num_channels=backbone.num_channels, out_indices=stages)
    try:
        import_module("timm")
    except Exception as error:
        raise GateError(
            f"Its backbone, {backbone.backbone}, needs timm, which cannot be imported: {summarise(error, 120)}. "
            f"Install timm and torchvision. Only {', '.join(_RESNETS)} without dilation run without them."
        ) from None
    return None


def _mentions_backbone(folder: Path) -> bool:
    return any("backbone" in key for key in read_json(folder / "config.json") or {})


@contextmanager
def without_timm(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    """The checkpoint, or a copy of it with the stand-in for its backbone."""
    if (backbone := stand_in(checkpoint)) is None:
        yield checkpoint
        return
    source, weights = checkpoint.folder, dict[str, torch.Tensor]()
    for name in needed_files((file.name for file in source.iterdir()), code=False):
        try:
            weights |= load_state_dict(str(source / name)) if name.endswith(WEIGHT_SUFFIXES) else {}
        except Exception as error:
            raise GateError(f"Cannot load {source / name}: {summarise(error)}. Save or download it again.") from None
    config = {key: value for key, value in (read_json(source / "config.json") or {}).items() if "backbone" not in key}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"backbone_config": backbone.to_dict()}))
        save_file({renamed(k): v.contiguous().clone() for k, v in weights.items()}, Path(folder, "model.safetensors"))
        yield replace(checkpoint, folder=Path(folder))


def renamed(name: str) -> str:
    if not (match := _WEIGHT.fullmatch(name)):
        return name
    start, stage, block, kind, number, end = match.groups()
    if stage is None:
        place = "embedder.embedder"
    else:
        inner = "shortcut" if kind == "downsample." else f"layer.{int(number) - 1}"
        place = f"encoder.stages.{int(stage) - 1}.layers.{block}.{inner}"
    return f"{start}{place}.{'convolution' if kind == 'conv' or number == '0' else 'normalization'}{end}"
