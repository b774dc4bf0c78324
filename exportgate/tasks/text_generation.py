"""Causal language models."""

from exportgate.tasks.base import Task
from exportgate.tasks.heads.generation import NextToken
from exportgate.tasks.modalities.prompts import Prompts

TASK = Task(
    "text-generation",
    Prompts(),
    NextToken(),
    auto_classes=("AutoModelForCausalLM",),
    class_endings=("ForCausalLM", "LMHeadModel"),
)
