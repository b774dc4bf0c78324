"""Models that find the answer to a question in a passage."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.span import Span
from exportgate.tasks.modalities.special_text import Questions

TASK = Task(
    "question-answering",
    Questions(),
    Span(),
    auto_classes=("AutoModelForQuestionAnswering",),
    class_endings=("ForQuestionAnswering", "ForQuestionAnsweringSimple"),
)
