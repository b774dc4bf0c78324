"""Masked language models with their head. Without `task`, such a checkpoint is for feature-extraction."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.mask_filler import MaskFiller
from exportgate.tasks.modalities.special_text import MaskedText

TASK = Task(
    "fill-mask",
    MaskedText(),
    MaskFiller(),
    auto_classes=("AutoModelForMaskedLM",),
)
