"""Masked language models with their head. Without `task`, such a checkpoint is for feature-extraction."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.gap import Gap
from exportgate.tasks.modalities.special_text import Gaps

TASK = Task(
    "fill-mask",
    Gaps(),
    Gap(),
    auto_classes=("AutoModelForMaskedLM",),
)
