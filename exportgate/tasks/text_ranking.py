"""Rerankers. Such a checkpoint is inferred to be for text-classification, so `task` must name this."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.ranker import Ranker
from exportgate.tasks.modalities.special_text import Searches

TASK = Task(
    "text-ranking",
    Searches(),
    Ranker(),
    auto_classes=("AutoModelForSequenceClassification",),
)
