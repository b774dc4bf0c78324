"""The kinds of model. Each has one short file here, which joins a modality to a head, and a line in `TASKS`.

    base.py             what a task, a modality and a head are
    modalities/         what goes in: prompts, text, images and recordings
    heads/              what comes out, and how it is scored
    graders/            how that is scored against the user's labels
    inference.py        which task a checkpoint is for; cross_encoders.py tells a reranker from a classifier
    tokenizing.py       a checkpoint's tokenizer
    unsupported.py      the model types that are known not to work

Every other file is one task. To add one, see "Adding a task" in docs/architecture.md.

A *miniature* is a small model with random weights, which `miniatures/` builds with a task's help. `own` always means
the user's, as opposed to built in. PyTorch and transformers are imported only by what runs in a worker.
"""

from exportgate.tasks import (
    feature_extraction,
    fill_mask,
    image_classification,
    image_feature_extraction,
    image_text_to_text,
    image_to_text,
    object_detection,
    question_answering,
    speech_recognition,
    tensors,
    text2text_generation,
    text_classification,
    text_generation,
    text_ranking,
    token_classification,
    zero_shot_image_classification,
)

# The order matters: a miniature is for the first task whose auto class knows its model type. AutoModel knows every
# type, so the tasks after feature-extraction get a miniature only where models.toml sets `task`.
TRANSFORMERS_TASKS = {
    task.name: task
    for task in (
        text_generation.TASK,
        image_to_text.TASK,
        text2text_generation.TASK,
        speech_recognition.TASK,
        image_text_to_text.TASK,
        text_classification.TASK,
        image_classification.TASK,
        object_detection.TASK,
        feature_extraction.TASK,
        text_ranking.TASK,
        token_classification.TASK,
        fill_mask.TASK,
        question_answering.TASK,
        image_feature_extraction.TASK,
        zero_shot_image_classification.TASK,
    )
}
TASKS = {**TRANSFORMERS_TASKS, tensors.TASK.name: tensors.TASK}
TEXT_GENERATION = text_generation.TASK.name
TENSORS = tensors.TASK.name
# The names of the tasks that have a decoder.
GENERATIVE = tuple(name for name, task in TASKS.items() if task.pipeline.decoder)
# The names of the tasks of transformers whose models answer in one call.
IN_ONE_CALL = tuple(name for name in TRANSFORMERS_TASKS if name not in GENERATIVE)
# The names of the tasks that are not for vision-language models.
WITHOUT_VISION_LANGUAGE = tuple(name for name, task in TASKS.items() if not task.pipeline.has_vision)
# The task of a miniature, for each model type that a task names as its own.
MINIATURE_TASKS = {model_type: name for name, task in TASKS.items() for model_type in task.miniatures}
