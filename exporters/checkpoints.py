"""`safetensors` and `pth`: the weights alone, for PyTorch."""

from typing import Any

from exportgate.core.errors import GateError
from exportgate.core.precision import Precision, Rounding
from exportgate.make.target import Job, Target
from exportgate.models.pytorch.runtime import Safetensors, StateDict
from exportgate.tasks import TRANSFORMERS_TASKS

# No shard is larger than this, so there is only one.
_UNLIMITED_BYTES = 2**62


def _load(job: Job) -> Any:
    from exportgate.models.pytorch.loading import load_model

    model = load_model(job.source.task, job.checkpoint)
    if not hasattr(model, "save_pretrained") or not (job.checkpoint.folder / "config.json").is_file():
        raise GateError(
            "weights alone can be reloaded only into a transformers model. Use a graph target such as onnx."
        )
    return model


def safetensors(job: Job) -> None:
    """Write the weights as one file, in fp32."""
    model = _load(job)
    # save_pretrained refuses sampling settings that it loaded without complaint. The source's file is copied instead.
    if model.can_generate():
        model.generation_config = type(model.generation_config)()
    model.save_pretrained(job.folder, max_shard_size=_UNLIMITED_BYTES)
    (job.folder / "generation_config.json").unlink(missing_ok=True)


def pth(job: Job) -> None:
    """Write a state dict in fp16. Tied weights share their storage, so they are written once."""
    import torch

    torch.save(_load(job).half().state_dict(), job.folder / "model.pth")


TARGETS = [
    Target("safetensors", safetensors, Safetensors(), tasks=tuple(TRANSFORMERS_TASKS)),
    Target("pth", pth, StateDict(), precision=Precision("fp16", Rounding("fp16")), tasks=tuple(TRANSFORMERS_TASKS)),
]
