"""Models that give an image a label, as ViT and ResNet do."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.labeller import Labeller
from exportgate.tasks.modalities.images import ClassifiedImages

TASK = Task(
    "image-classification",
    ClassifiedImages(),
    Labeller(),
    auto_classes=("AutoModelForImageClassification",),
    class_endings=("ForImageClassification",),
    miniatures=("vit",),
)
