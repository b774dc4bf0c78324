"""Models that label each token, as those for named entities do."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.tagger import Tagger
from exportgate.tasks.modalities.special_text import Names

TASK = Task(
    "token-classification",
    Names(),
    Tagger(),
    auto_classes=("AutoModelForTokenClassification",),
    class_endings=("ForTokenClassification",),
)
