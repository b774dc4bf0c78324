"""Recognises checkpoints that timm saved. transformers loads them through timm, and config.json has their processor."""

from pathlib import Path

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.sources.config_files import read_json


def is_timms(folder: Path) -> bool:
    """Return whether timm saved the checkpoint in this folder."""
    try:
        config = read_json(folder / "config.json") or {}
    except GateError:
        # Loading it will say what is wrong with a config that cannot be read.
        return False
    return "pretrained_cfg" in config


def timm_obstacle() -> str | None:
    """Return advice on installing the libraries that a timm checkpoint needs, or None if they are installed."""
    return libraries.advice("A timm checkpoint", ["timm", "torchvision"], "timm")
