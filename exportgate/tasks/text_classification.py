"""Models that give a text, or a pair of texts, a label or a score."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.classifier import Classifier
from exportgate.tasks.modalities.text import Text

TASK = Task(
    "text-classification",
    Text(),
    Classifier(pairs=True),
    auto_classes=("AutoModelForSequenceClassification",),
    class_endings=("ForSequenceClassification",),
    miniatures=("distilbert",),
)
