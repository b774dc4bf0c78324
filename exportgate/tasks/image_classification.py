"""Models that give an image a label, as ViT and ResNet do."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.classifier import Classifier
from exportgate.tasks.modalities.images import Pictures

TASK = Task(
    "image-classification",
    Pictures(),
    Classifier(),
    auto_classes=("AutoModelForImageClassification",),
    class_endings=("ForImageClassification",),
    miniatures=("vit",),
)
