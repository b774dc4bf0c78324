"""Models that give an image a label, as ViT and ResNet do."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.image_classifier import ImageClassifier
from exportgate.tasks.modalities.images import ClassifiedImages

TASK = Task(
    "image-classification",
    ClassifiedImages(),
    ImageClassifier(),
    auto_classes=("AutoModelForImageClassification",),
    class_endings=("ForImageClassification",),
    miniatures=("vit",),
)
