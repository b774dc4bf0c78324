"""Loads detectors whose config names one of timm's ResNets. transformers' own is the same network under other names."""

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

_BASIC_BLOCKS = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
# The settings of transformers' ResNetConfig, by timm's name for the network.
_RESNETS: dict[str, dict[str, object]] = {
    "resnet18": {"depths": [2, 2, 2, 2], **_BASIC_BLOCKS},
    "resnet34": {"depths": [3, 4, 6, 3], **_BASIC_BLOCKS},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
    "resnet152": {"depths": [3, 8, 36, 3]},
}
# A ResNet's usual output stride. timm gets any other by dilation, which transformers' ResNet lacks.
_UNDILATED_STRIDE = 32
# Such as "backbone.layer1.0.conv2.weight". The stem's weights have no stage and no block.
_TIMM_WEIGHT = re.compile(
    r"(?P<prefix>.*backbone\..*?)(?:layer(?P<stage>\d)\.(?P<block>\d+)\.)?"
    r"(?P<kind>conv|bn|downsample\.)(?P<number>\d)(?P<tensor>\.\w+)"
)


def substitute_backbone(checkpoint: Checkpoint) -> "transformers.ResNetConfig | None":
    """Return the config of the ResNet that takes the place of the checkpoint's timm backbone.

    It returns None if there is no such backbone, or one that timm itself must run.
    """
    if checkpoint.model_class or checkpoint.state_dict or not _mentions_backbone(checkpoint.folder):
        return None
    backbone = getattr(load_config(checkpoint), "backbone_config", None)
    if backbone is None or backbone.model_type != "timm_backbone":
        return None
    # After the dot comes the name of some pretrained weights.
    settings = _RESNETS.get(backbone.backbone.partition(".")[0])
    stages = list(backbone.out_indices or [-1])
    is_dilated = getattr(backbone, "output_stride", None) not in (None, _UNDILATED_STRIDE)
    reads_the_stem = 0 in stages
    if settings and not is_dilated and not reads_the_stem:
        return transformers.ResNetConfig(**settings, num_channels=backbone.num_channels, out_indices=stages)
    _require_timm(backbone.backbone)
    return None


@contextmanager
def without_timm(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    """Yield the checkpoint, or a temporary copy of it with transformers' ResNet as its backbone."""
    backbone = substitute_backbone(checkpoint)
    if backbone is None:
        yield checkpoint
        return
    weights = _read_weights(checkpoint.folder)
    saved_config = read_json(checkpoint.folder / "config.json") or {}
    config = {key: value for key, value in saved_config.items() if "backbone" not in key}
    config["backbone_config"] = backbone.to_dict()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(config))
        # safetensors refuses tensors that share memory, so each is copied.
        save_file(
            {_transformers_name(name): tensor.contiguous().clone() for name, tensor in weights.items()},
            folder / "model.safetensors",
        )
        yield replace(checkpoint, folder=folder)


def _mentions_backbone(folder: Path) -> bool:
    config = read_json(folder / "config.json") or {}
    return any("backbone" in key for key in config)


def _require_timm(backbone: str) -> None:
    try:
        import_module("timm")
    except Exception as error:
        raise GateError(
            f"Its backbone, {backbone}, needs timm, which cannot be imported: {summarise(error, 120)}. "
            f"Install timm and torchvision. Only {', '.join(_RESNETS)} without dilation run without them."
        ) from None


def _read_weights(folder: Path) -> dict[str, torch.Tensor]:
    weights: dict[str, torch.Tensor] = {}
    for name in needed_files((file.name for file in folder.iterdir()), code=False):
        if not name.endswith(WEIGHT_SUFFIXES):
            continue
        try:
            weights |= load_state_dict(str(folder / name))
        except Exception as error:
            raise GateError(f"Cannot load {folder / name}: {summarise(error)}. Save or download it again.") from None
    return weights


def _transformers_name(name: str) -> str:
    """Return transformers' name for a weight of timm's ResNet. Any other weight keeps its name."""
    match = _TIMM_WEIGHT.fullmatch(name)
    if match is None:
        return name
    # timm counts stages, and the layers of a block, from 1.
    if match["stage"] is None:
        place = "embedder.embedder"
    else:
        in_block = "shortcut" if match["kind"] == "downsample." else f"layer.{int(match['number']) - 1}"
        place = f"encoder.stages.{int(match['stage']) - 1}.layers.{match['block']}.{in_block}"
    # A shortcut's convolution is downsample.0, and its normalisation is downsample.1.
    is_convolution = match["kind"] == "conv" or match["number"] == "0"
    module = "convolution" if is_convolution else "normalization"
    return f"{match['prefix']}{place}.{module}{match['tensor']}"
