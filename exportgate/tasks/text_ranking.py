"""Rerankers: cross-encoders that give a query and a passage one score."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.ranker import Ranker
from exportgate.tasks.modalities.special_text import Searches

TASK = Task(
    "text-ranking",
    Searches(),
    Ranker(),
    auto_classes=("AutoModelForSequenceClassification",),
)
