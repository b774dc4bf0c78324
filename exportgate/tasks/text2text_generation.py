"""Models that answer one text with another, as T5 does."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.generation import Reply
from exportgate.tasks.modalities.text import SourceText

TASK = Task(
    "text2text-generation",
    SourceText(),
    Reply(),
    auto_classes=("AutoModelForSeq2SeqLM",),
    miniatures=("t5",),
)
