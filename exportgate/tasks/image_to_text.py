"""Models that read the text in an image, as TrOCR does."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.error_rates import CER
from exportgate.tasks.heads.generation import Transcript
from exportgate.tasks.modalities.images import PrintedLines

TASK = Task(
    "image-to-text",
    PrintedLines(),
    Transcript(CER),
    auto_classes=("AutoModelForImageTextToText",),
    miniatures=("trocr",),
)
