"""Takes many inputs through a streamed model together, so that each weight is read from the disk once for all of them.

Each input runs through the model's own code, in a job of its own. A job pauses where it reaches a linear layer. When
all have paused, the layer multiplies their vectors as one matrix, and each job goes on with its own rows of the
product. A linear layer treats each vector alone, so every job gets what it would have got by itself.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from exportgate.core import hardware
from exportgate.core.errors import summarise
from exportgate.core.paused_call import Finished, Pause, PausedCall
from exportgate.models.pytorch.config_lengths import first_size, text_config

# The jobs that run together may take this share of the free memory. The rest holds the weights as they pass.
_SHARE_OF_FREE_MEMORY = 0.6
_BYTES_PER_FP32 = 4
# The layer that is running holds about this many vectors of the model's width for each token, most of them in its MLP.
_VECTORS_IN_A_LAYER = 24


@dataclass(frozen=True)
class Job:
    """Some work that calls the model. It keeps its own result."""

    run: Callable[[], None]
    # How many tokens it feeds in all, and in how many calls.
    tokens: int
    steps: int


@dataclass(frozen=True)
class _Product:
    """What a paused job waits for: a linear layer's output for its input."""

    layer: torch.nn.Module
    vectors: torch.Tensor


class _ThisJob(threading.local):
    """In the thread of a job, how to pause that job."""

    pause: Pause[_Product]


def attempt_jointly(model: PreTrainedModel, jobs: Sequence[Job]) -> None:
    """Run the jobs, as many together as memory holds.

    A job that raises is dropped, and the others go on. An error in a joint product ends them all, and is raised.
    Either way some jobs may be left undone, which the caller then runs one by one.
    """
    # A model on the GPU reads no weights from the disk.
    if model.device.type != "cpu":
        return
    room = _SHARE_OF_FREE_MEMORY * hardware.free_memory(with_swap=False)
    for group in in_groups(jobs, most_tokens=int(room / _bytes_per_token(model))):
        _run_together(model, group)


def in_groups(jobs: Sequence[Job], most_tokens: int) -> list[list[Job]]:
    """Return the jobs in groups of at most so many tokens. A job that has more is a group by itself.

    A group reads the weights once for each step of its job with the most, so the jobs of many steps go together.
    """
    groups: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: (job.steps, job.tokens), reverse=True):
        for group in groups:
            if job.tokens + sum(other.tokens for other in group) <= most_tokens:
                group.append(job)
                break
        else:
            groups.append([job])
    return groups


def _bytes_per_token(model: PreTrainedModel) -> int:
    """Return about the most that a paused job holds for each of its tokens."""
    config = text_config(model)
    layers = first_size(config, "num_hidden_layers") or 1
    width = first_size(config, "hidden_size") or 1
    vocabulary = first_size(config, "vocab_size") or 1
    # Each layer leaves a key, a value and a hidden state. The logits are copied once as they are scaled or capped.
    return _BYTES_PER_FP32 * ((3 * layers + _VECTORS_IN_A_LAYER) * width + 2 * vocabulary)


def _run_together(model: PreTrainedModel, jobs: Sequence[Job]) -> None:
    """Run the jobs to their ends, always serving those that wait at the earliest layer."""
    # A subclass may do more than multiply each vector.
    layers = [module for module in model.modules() if type(module) in (torch.nn.Linear, Conv1D)]
    place = {layer: number for number, layer in enumerate(layers)}
    multiply = {layer: layer.forward for layer in layers}
    this_job = _ThisJob()

    def run(job: Job, pause: Pause[_Product]) -> None:
        this_job.pause = pause
        job.run()

    with _pausing_at(layers, this_job), ExitStack() as cleanup:
        waiting: dict[PausedCall[_Product], _Product] = {}
        for job in jobs:
            call = PausedCall(partial(run, job))
            cleanup.callback(call.stop)
            _resume(call, None, waiting)
        while waiting:
            layer = min((product.layer for product in waiting.values()), key=place.__getitem__)
            calls = [call for call, product in waiting.items() if product.layer is layer]
            outputs = _multiply_as_one(multiply[layer], [waiting.pop(call).vectors for call in calls])
            for call, output in zip(calls, outputs, strict=True):
                _resume(call, output, waiting)


@contextmanager
def _pausing_at(layers: Sequence[torch.nn.Module], this_job: _ThisJob) -> Iterator[None]:
    """Make each layer pause the job that calls it, and return what that job is resumed with. Its hooks still run."""

    def forward(layer: torch.nn.Module, vectors: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = this_job.pause(_Product(layer, vectors))
        return output

    with ExitStack() as patches:
        for layer in layers:
            patches.enter_context(mock.patch.object(layer, "forward", partial(forward, layer)))
        yield


def _resume(
    call: PausedCall[_Product], output: torch.Tensor | None, waiting: dict[PausedCall[_Product], _Product]
) -> None:
    """Let a job run to its next linear layer, and put it among the `waiting`, unless it ends or fails before one."""
    try:
        waiting[call] = call.resume(output)
    except Finished:
        return
    except Exception as error:
        print(f"An input failed in a joint pass, and will be tried again alone: {summarise(error)}")


@torch.no_grad()
def _multiply_as_one(
    multiply: Callable[[torch.Tensor], torch.Tensor], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Return a linear layer's output for each input [..., features], from one product."""
    matrices = [each.reshape(-1, each.shape[-1]) for each in inputs]
    product = multiply(torch.cat(matrices))
    parts = torch.split(product, [len(matrix) for matrix in matrices])
    return [part.reshape(*each.shape[:-1], product.shape[-1]) for part, each in zip(parts, inputs, strict=True)]
