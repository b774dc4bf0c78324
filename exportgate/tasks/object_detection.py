"""Models that find boxes in an image, as DETR does."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.detector import Detector
from exportgate.tasks.modalities.detection_images import DetectionImages

TASK = Task(
    "object-detection",
    DetectionImages(),
    Detector(),
    auto_classes=("AutoModelForObjectDetection",),
    class_endings=("ForObjectDetection",),
    miniatures=("detr",),
)
