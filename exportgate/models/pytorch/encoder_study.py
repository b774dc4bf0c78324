"""Reads the facts of an encoder by running it: its ports, which of their axes are free, and what padding does."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
import transformers
from transformers import PreTrainedModel

from exportgate.audit.weights.matrix import matrices
from exportgate.audit.weights.reading import read_checkpoint, torch_tensors
from exportgate.core.errors import GateError
from exportgate.models.pytorch.backbones import stand_in
from exportgate.pipelines import calling
from exportgate.pipelines.calling import Tensors
from exportgate.pipelines.facts import Axes, EncoderFacts, Samples
from exportgate.pipelines.items import Item, MediaItem, ids_of, size_of, texts_of
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from exportgate.tasks.base import Task

Prepare = Callable[[tuple[Item, ...]], dict[str, torch.Tensor]]
# Samples of a recording. It has a frame more for each stride by which this grows.
_SECOND = 16_000


def study_encoder(
    task: Task, model: PreTrainedModel, samples: Samples, prepare: Prepare
) -> tuple[EncoderFacts, torch.Tensor]:
    """Its facts, and its main output for some samples."""
    pipeline, stage, first = task.pipeline, task.pipeline.stages[0], samples.builtin[0]

    def run(given: Tensors) -> Tensors:
        return calling.encode_all(pipeline, model, given)

    given = prepare(samples.builtin[: None if ids_of(first) else 1 if pipeline.decoder or size_of(first) else 4])
    outputs = run(given)
    if absent := [name for name in (stage.output, *stage.beside) if not torch.is_tensor(outputs.get(name))]:
        raise GateError(f"{type(model).__name__} is not supported: it gives no {absent[0]}, which {task.name} reads.")
    output, beside = outputs[stage.output], [k for k in (*stage.beside, *stage.optional) if outputs.get(k) is not None]
    free = {name: task.modality.free_axes(name, samples) for name in given}
    axes = {name: tuple(free[name].get(n, size) for n, size in enumerate(each.shape)) for name, each in given.items()}
    small = _smaller(first)
    other = prepare(small) if any(len(each) > 1 for each in free.values()) else None
    later = None if other is None else run(other)
    for name in (stage.output, *beside):
        axes[name] = _output_axes(free, (given, outputs[name]), (other, later[name]) if other and later else None)
    shapes = {name: () if ids_of(first) else tuple(value.shape[1:]) for name, value in given.items()}
    scale = float(output.square().mean().sqrt())
    facts = EncoderFacts(shapes, tuple(output.shape[1:]), scale, axes=axes, beside=tuple(beside))
    if pipeline.decoder:
        real = output[given["attention_mask"].bool()] if ids_of(first) else output[0]
        facts = replace(facts, channels=(tuple(real.mean(0).tolist()), tuple(real.std(0).tolist())))
    elif size_of(first) and later and any(name.endswith("_mask") for name in given):
        alone = run(prepare(small[:1]))[stage.output][0]
        leaks = (later[stage.output][0, : len(alone)] - alone).abs().max() > 2e-4 * scale
        frames = _frames(lambda feeds: run(feeds)[stage.output], given) if "attention_mask" in given else ()
        facts = replace(facts, frames=frames, padding_leaks=bool(leaks))
    return facts, output


def _smaller(item: Item) -> tuple[Item, ...]:
    """Rows that are like the first samples in no free size. The first is padded."""
    longest = max(map(len, texts_of(item)[:2] or [ids_of(item)]))
    item = item.with_texts(texts_of(item)[:2]).cut(max(1, longest - 1))
    if not isinstance(item, MediaItem):
        return (item,) * 3
    return tuple(item.with_size(item.least * (times + n) for n in range(len(item.size))) for times in (4, 7, 7))


def _output_axes(
    free: Mapping[str, Mapping[int, str]],
    first: tuple[Tensors, torch.Tensor],
    second: tuple[Tensors, torch.Tensor] | None,
) -> Axes:
    """An axis that changes from one call to the other has the name of the input's axis that changes alike."""
    if second is None:
        return (free[next(iter(free))][0], *first[1].shape[1:])
    names = {
        (first[0][name].shape[axis], second[0][name].shape[axis]): label
        for name, labels in free.items()
        for axis, label in labels.items()
    }
    sizes = enumerate(zip(first[1].shape, second[1].shape, strict=True))
    return tuple(a if a == b else names.get((a, b), f"positions_{n}" if n > 1 else "positions") for n, (a, b) in sizes)


def _frames(run: Callable[[Tensors], torch.Tensor], given: Tensors) -> tuple[int, int]:
    """How many samples make the first frame, and each later one: from two lengths at which a frame is added."""
    start = min(_SECOND, next(iter(given.values())).shape[1]) // 4

    def count(length: int) -> int:
        return run({name: value[:, :length] for name, value in given.items()}).shape[1]

    frames = count(start)
    one, two = (bisect.bisect_left(range(4 * start), frames + more, lo=start, key=count) for more in (1, 2))
    return one - frames * (two - one), two - one


def left_out(task: Task, checkpoint: Checkpoint, model: PreTrainedModel) -> Iterator[str]:
    """Notes of what the checkpoint holds, and the reference does not run as it was saved."""
    if stand_in(checkpoint):
        yield "its timm backbone runs as transformers' own ResNet"
    saved = (model.config.architectures or [type(model).__name__])[0]
    if task.pipeline.decoder or saved == type(model).__name__:
        return
    held = Counter(matrix.size for matrix in read_checkpoint(checkpoint).matrices)
    used = Counter(matrix.size for tensor in torch_tensors(model.state_dict()) for matrix in matrices(tensor))
    # A config may name a class whose head was never saved.
    if held - used:
        names, kind = (saved, saved.replace("ForPreTraining", "ForMaskedLM")), model.config.model_type
        others = [each.name for each in TASKS.values() if _class_name(each, kind) in names]
        part = "its head is" if "For" in saved or "Head" in saved else "some of its weights are"
        yield f"{part} not exported" + "".join(f' (task = "{name}" includes it)' for name in others[:1])


def _class_name(task: Task, model_type: str) -> object:
    return getattr(transformers, task.auto_classes[-1])._model_mapping._model_mapping.get(model_type)
