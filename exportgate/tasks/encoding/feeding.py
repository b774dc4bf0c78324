"""From items to the arrays that an encoder takes."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError, summarise
from exportgate.tasks.encoding.facts import Item
from exportgate.tasks.encoding.kinds import Kind

SPEECH = Path(__file__).with_name("speech")


def token_feeds(items: Sequence[Item], extra: int, left: bool, pad_id: int) -> dict[str, Array]:
    """Rows are padded to the longest, and `extra` columns more."""
    width = max(len(item.ids) for item in items) + extra
    ids, mask, types = (np.full((len(items), width), value, np.int64) for value in (pad_id, 0, 0))
    for row, item in enumerate(items):
        start = width - len(item.ids) if left else 0
        stop = start + len(item.ids)
        ids[row, start:stop], mask[row, start:stop] = item.ids, 1
        types[row, start + (item.second or len(item.ids)) : stop] = 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


@cache
def load_processor(kind: Kind, folder: Path, trust_remote_code: bool) -> Any:
    """None if the folder has none. TrOCR's AutoProcessor is only a tokenizer, so the part is asked for by itself."""
    import transformers

    if kind.reads == "text" or not any(folder.glob("*processor_config.json")):
        return None
    loader = transformers.AutoFeatureExtractor if kind.reads == "speech" else transformers.AutoImageProcessor
    return loader.from_pretrained(folder, trust_remote_code=trust_remote_code)


def media_feeds(kind: Kind, processor: Any, items: Sequence[Item], inputs: Path | None) -> dict[str, Array]:
    if kind.reads == "speech":
        sounds = [_sound(file_of(item, inputs), processor.sampling_rate) for item in items]
        made = processor(sounds, sampling_rate=processor.sampling_rate, return_tensors="np")
    else:
        made = processor([image_of(kind, item, inputs) for item in items], return_tensors="np")
    return {kind.inputs[0]: np.asarray(made[kind.inputs[0]], np.float32)}


def image_of(kind: Kind, item: Item, inputs: Path | None) -> Any:
    from exportgate.tasks.encoding import images

    if item.file:
        return images.open_image(file_of(item, inputs))
    return images.render_line(item.label, item.seed) if kind.reads == "lines" else images.draw_picture(item.seed)


def file_of(item: Item, inputs: Path | None) -> Path:
    folder = (inputs if inputs.is_dir() else inputs.parent) if inputs and item.own else SPEECH
    return folder / str(item.file)


def _sound(file: Path, rate: int) -> Array:
    """In one channel, at the model's rate."""
    import soundfile
    import soxr

    try:
        samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (RuntimeError, OSError) as error:
        raise GateError(f"Cannot read {file} ({summarise(error, 120)}). Save it again as WAV or FLAC.") from None
    if not len(samples):
        raise GateError(f"{file} holds no sound. Record it again, or remove it.")
    return np.asarray(samples.mean(1) if own_rate == rate else soxr.resample(samples.mean(1), own_rate, rate))


def processor_behaviour(kind: Kind, folder: Path, trusted: bool, items: Sequence[Item]) -> dict[str, Any] | None:
    """What the folder's processor makes of some inputs, or how an embedding's states are pooled."""
    if kind.head == "none":
        return {"the pooling": pooling(folder)} if (folder / "1_Pooling").is_dir() else None
    if (processor := load_processor(kind, folder, trusted)) is None:
        return None
    ((name, values),) = media_feeds(kind, processor, items, None).items()
    return {
        f"the shape of {name}": list(values.shape[1:]),
        f"the mean and spread of {name}": [round(float(value), 4) for value in (values.mean(), values.std())],
        f"the digest of {name}": value_digest(values.ravel()[::53].round(4).tolist())[:8],
    }


def pooling(folder: Path) -> str:
    """As sentence-transformers' files in the folder say; with none, the mean."""
    file = folder / "1_Pooling" / "config.json"
    config = json.loads(file.read_bytes()) if file.is_file() else {}
    flags = {"cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken", "max": "pooling_mode_max_tokens"}
    return next(
        (mode for mode, flag in flags.items() if config.get(flag) or config.get("pooling_mode") == mode), "mean"
    )
