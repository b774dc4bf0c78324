"""Models that read the text in an image, as TrOCR does."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.generation import CER, Reply
from exportgate.tasks.modalities.images import PrintedLines

TASK = Task(
    "image-to-text",
    PrintedLines(),
    Reply(CER),
    auto_classes=("AutoModelForImageTextToText",),
    miniatures=("trocr",),
)
