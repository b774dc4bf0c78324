"""The model types that are known not to work, and why. docs/architectures.md prints the same lines."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.sources.config_files import read_json

# By task, since one type's encoder may work where its decoder does not.
CAUSES: dict[str, dict[str, str]] = {
    "text-generation": {
        "gemma4_assistant": "It drafts for another model, from that model's embeddings and cache, and takes no tokens.",
        "musicgen": "It reads and writes several codebooks of audio at each step, not one row of tokens.",
    },
}


def cause_of(model_type: str | None, task: str | None) -> str | None:
    """With no `task`, the first that is listed for the type."""
    tables = [CAUSES.get(task, {})] if task else CAUSES.values()
    return next((table[model_type] for table in tables if model_type in table), None)


@contextmanager
def explaining(model: str | Path, task: str | None) -> Iterator[None]:
    """`model` is a type, or a checkpoint's folder. The work is tried first, since a later transformers may manage."""
    try:
        yield
    except GateError as error:
        model_type = model if isinstance(model, str) else _type_in(model)
        if not (cause := cause_of(model_type, task)):
            raise
        raise type(error)(f"{model_type} is not supported. {cause}\n{error}") from None


def _type_in(folder: Path) -> str | None:
    try:
        return str((read_json(folder / "config.json") or {}).get("model_type"))
    except GateError:
        return None
