"""The kinds of model, one file each. PyTorch is imported only by what runs in a worker."""

from exportgate.tasks import (
    feature_extraction,
    image_classification,
    image_text_to_text,
    image_to_text,
    speech_recognition,
    text2text_generation,
    text_classification,
    text_generation,
)

# A miniature is for the first of these that has its model type. Every type has a bare model, so that one is last.
TASKS = {
    task.name: task
    for task in (
        text_generation.TASK,
        image_to_text.TASK,
        text2text_generation.TASK,
        speech_recognition.TASK,
        image_text_to_text.TASK,
        text_classification.TASK,
        image_classification.TASK,
        feature_extraction.TASK,
    )
}
TEXT_GENERATION = text_generation.TASK.name
GENERATIVE = tuple(name for name, task in TASKS.items() if task.pipeline.decoder)
MINIATURE_TASKS = {model_type: name for name, task in TASKS.items() for model_type in task.miniatures}
