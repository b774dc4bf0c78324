"""Reads the facts of an encoder by running it: its ports, which of their axes are free, and what padding does."""

import bisect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
import transformers
from transformers import PreTrainedModel

from exportgate.audit.weights.matrix import matrices
from exportgate.audit.weights.reading import read_checkpoint, torch_tensors
from exportgate.core.errors import GateError
from exportgate.models.pytorch.backbones import substitute_backbone
from exportgate.pipelines import calling
from exportgate.pipelines.calling import Tensors
from exportgate.pipelines.facts import Axes, EncoderFacts, Samples
from exportgate.pipelines.items import Item, MediaItem, ids_of, size_of, texts_of
from exportgate.pipelines.pipeline import PROBABILITIES, Pipeline
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TRANSFORMERS_TASKS
from exportgate.tasks.base import Task

# Returns the encoder's inputs for some items.
Prepare = Callable[[tuple[Item, ...]], dict[str, torch.Tensor]]
# The name of each free axis, by the name of its input and then by its index.
_FreeAxes = Mapping[str, Mapping[int, str]]

# How many images or recordings of one fixed size the first call has.
_MEDIA_IN_FIRST_CALL = 4
# The sizes of the second call's images or recordings, as multiples of their least. The first is padded.
_SMALL_MEDIA_SIZES = (4, 7, 7)
# How far padding may move an output in fp32, as a share of its usual size.
_PADDING_NOISE = 2e-4
# About one second of a recording, in samples. The lengths at which frames are added are sought below it.
_LONGEST_SEARCHED = 16_000


@dataclass(frozen=True)
class _EncoderCall:
    """One call of the encoder."""

    inputs: Tensors
    outputs: Tensors


def study_encoder(
    task: Task, model: PreTrainedModel, samples: Samples, prepare: Prepare
) -> tuple[EncoderFacts, torch.Tensor]:
    """Return an encoder's facts, and its main output for some samples."""
    pipeline = task.pipeline
    stage = pipeline.stages[0]
    sample = samples.builtin[0]
    reads_text = bool(ids_of(sample))

    def call(items: tuple[Item, ...]) -> _EncoderCall:
        inputs = prepare(items)
        return _EncoderCall(inputs, calling.encode_all(pipeline, model, inputs))

    first = call(_first_items(pipeline, samples))
    for name in (stage.output, *stage.beside):
        if not torch.is_tensor(first.outputs.get(name)):
            raise GateError(f"{type(model).__name__} is not supported: it gives no {name}, which {task.name} reads.")
    output = first.outputs[stage.output]
    beside = tuple(name for name in (*stage.beside, *stage.optional) if first.outputs.get(name) is not None)

    # Where more than the batch is free, a second call with other sizes shows which of the outputs' axes follow them.
    free = {name: task.modality.free_axes(name, samples) for name in first.inputs}
    small_items = _small_items(sample)
    second = call(small_items) if any(len(labels) > 1 for labels in free.values()) else None
    axes = {name: _input_axes(value, free[name]) for name, value in first.inputs.items()}
    for name in (stage.output, *beside):
        axes[name] = _output_axes(name, free, first, second)

    facts = EncoderFacts(
        shapes={name: () if reads_text else tuple(value.shape[1:]) for name, value in first.inputs.items()},
        output_shape=tuple(output.shape[1:]),
        scale=float(output.square().mean().sqrt()),
        axes=axes,
        beside=beside,
    )
    if pipeline.decoder:
        states = output[first.inputs["attention_mask"].bool()] if reads_text else output[0]
        facts = replace(facts, channels=(tuple(states.mean(0).tolist()), tuple(states.std(0).tolist())))
    elif second and size_of(sample) and any(name.endswith("_mask") for name in first.inputs):
        alone = call(small_items[:1]).outputs[stage.output][0]
        padded = second.outputs[stage.output][0, : len(alone)]
        facts = replace(facts, padding_leaks=bool((padded - alone).abs().max() > _PADDING_NOISE * facts.scale))
        if "attention_mask" in first.inputs:
            facts = replace(facts, frames=_frame_sizes(pipeline, model, first.inputs))
    return facts, output


def other_outputs(task: Task, checkpoint: Checkpoint, model: PreTrainedModel) -> tuple[str, ...]:
    """Return the names of the further outputs that the reference can give, if the model is an encoder alone."""
    if task.pipeline.decoder:
        return ()
    stage = task.pipeline.stages[0]
    names = list(task.head.derived_outputs(checkpoint.folder))
    has_pooler = getattr(model, "pooler", None) is not None
    if has_pooler and stage.output == "last_hidden_state" and not stage.optional:
        names.append("pooler_output")
    if stage.output == "logits":
        names.append(PROBABILITIES)
    return tuple(names)


def notes_on_weights(task: Task, checkpoint: Checkpoint, model: PreTrainedModel) -> list[str]:
    """Return a note for each part of the checkpoint that the reference leaves out, or runs as another class."""
    notes = []
    if substitute_backbone(checkpoint):
        notes.append("its timm backbone runs as transformers' own ResNet")
    loaded_class = type(model).__name__
    saved_class = model.config.architectures[0] if model.config.architectures else loaded_class
    # A config may name a class whose head was never saved, so the weights themselves are looked at.
    if not task.pipeline.decoder and saved_class != loaded_class and _has_unused_matrices(checkpoint, model):
        notes.append(_note_on_head(saved_class, model.config.model_type))
    return notes


# The two calls.


def _first_items(pipeline: Pipeline, samples: Samples) -> tuple[Item, ...]:
    """Return the rows of the first call: all the built-in texts, or one or a few images or recordings."""
    sample = samples.builtin[0]
    if ids_of(sample):
        return samples.builtin
    if pipeline.decoder or size_of(sample):
        return samples.builtin[:1]
    return samples.builtin[:_MEDIA_IN_FIRST_CALL]


def _small_items(sample: Item) -> tuple[Item, ...]:
    """Return rows that differ from the first call's in every free size, and whose free sizes differ from each other."""
    texts = texts_of(sample)[:2]
    longest = max(len(text) for text in texts or [ids_of(sample)])
    item = sample.with_texts(texts).cut(max(1, longest - 1))
    if not isinstance(item, MediaItem):
        return (item, item, item)
    items = []
    for multiple in _SMALL_MEDIA_SIZES:
        size = [item.least * (multiple + axis) for axis in range(len(item.size))]
        items.append(item.with_size(size))
    return tuple(items)


# Axes.


def _input_axes(value: torch.Tensor, labels: Mapping[int, str]) -> Axes:
    return tuple(labels.get(axis, size) for axis, size in enumerate(value.shape))


def _output_axes(name: str, free: _FreeAxes, first: _EncoderCall, second: _EncoderCall | None) -> Axes:
    """Return an output's axes.

    An axis whose size differs between the two calls is free. It is named after the input axis that has the same two
    sizes, if there is one.
    """
    first_shape = first.outputs[name].shape
    if second is None:
        main_input = next(iter(free))
        return (free[main_input][0], *first_shape[1:])

    label_by_sizes = {}
    for input_name, labels in free.items():
        for axis, label in labels.items():
            label_by_sizes[first.inputs[input_name].shape[axis], second.inputs[input_name].shape[axis]] = label
    axes: list[int | str] = []
    for axis, (size, other_size) in enumerate(zip(first_shape, second.outputs[name].shape, strict=True)):
        if size == other_size:
            axes.append(size)
        else:
            own_label = f"positions_{axis}" if axis > 1 else "positions"
            axes.append(label_by_sizes.get((size, other_size), own_label))
    return tuple(axes)


def _frame_sizes(pipeline: Pipeline, model: PreTrainedModel, inputs: Tensors) -> tuple[int, int]:
    """Return how many samples of a recording make its first frame, and how many each later frame adds."""
    recording_length = next(iter(inputs.values())).shape[1]
    start = min(_LONGEST_SEARCHED, recording_length) // 4

    def frame_count(length: int) -> int:
        return calling.encode(pipeline, model, {name: value[:, :length] for name, value in inputs.items()}).shape[1]

    def shortest_with(frames: int) -> int:
        return bisect.bisect_left(range(4 * start), frames, lo=start, key=frame_count)

    frames = frame_count(start)
    one_more = shortest_with(frames + 1)
    stride = shortest_with(frames + 2) - one_more
    return one_more - frames * stride, stride


# Weights that are left out.


def _has_unused_matrices(checkpoint: Checkpoint, model: PreTrainedModel) -> bool:
    """Return whether the checkpoint holds matrices that the loaded model lacks, going by their sizes."""
    saved = Counter(matrix.size for matrix in read_checkpoint(checkpoint).matrices)
    loaded = Counter(matrix.size for tensor in torch_tensors(model.state_dict()) for matrix in matrices(tensor))
    return bool(saved - loaded)


def _note_on_head(saved_class: str, model_type: str) -> str:
    """Return a note that a saved class's further weights are not exported, with the task that would export them."""
    has_head = "For" in saved_class or "Head" in saved_class
    note = "its head is not exported" if has_head else "some of its weights are not exported"
    class_names = (saved_class, saved_class.replace("ForPreTraining", "ForMaskedLM"))
    for task in TRANSFORMERS_TASKS.values():
        # The inner mapping has the classes' names, so it imports none of them.
        class_name_by_type = getattr(transformers, task.auto_classes[-1])._model_mapping._model_mapping
        if class_name_by_type.get(model_type) in class_names:
            return f'{note} (task = "{task.name}" includes it)'
    return note
