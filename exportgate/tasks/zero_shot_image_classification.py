"""Models with a tower for images and one for text, as CLIP is."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.image_vectors import ZeroShotLabel
from exportgate.tasks.modalities.zero_shot_images import ZeroShotImages

TASK = Task(
    "zero-shot-image-classification",
    ZeroShotImages(),
    ZeroShotLabel(),
    auto_classes=("AutoModelForZeroShotImageClassification",),
)
