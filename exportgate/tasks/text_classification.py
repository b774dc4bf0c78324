"""Models that give a text, or a pair of texts, a label or a score."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.classifier import Classifier
from exportgate.tasks.modalities.text import ClassifiedText

TASK = Task(
    "text-classification",
    ClassifiedText(),
    Classifier(),
    auto_classes=("AutoModelForSequenceClassification",),
    class_endings=("ForSequenceClassification",),
    miniatures=("distilbert",),
)
