"""Vision-language models, which answer a prompt that has images in it."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.generation import NextTokenWithImages
from exportgate.tasks.modalities.chats import Chats

TASK = Task(
    "image-text-to-text",
    Chats(),
    NextTokenWithImages(),
    auto_classes=("AutoModelForImageTextToText",),
    miniatures=("llava", "qwen2_5_vl"),
)
