"""Models with a tower for images and one for text, as CLIP is."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.image_vectors import BestLabel
from exportgate.tasks.modalities.scenes import Labelled

TASK = Task(
    "zero-shot-image-classification",
    Labelled(),
    BestLabel(),
    auto_classes=("AutoModelForZeroShotImageClassification",),
)
