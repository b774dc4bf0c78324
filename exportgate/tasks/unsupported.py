"""The model types that are known not to work, and why. docs/results/architectures.md prints the same lines."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.sources.config_files import read_json

_DRAFTS = "It drafts for another model, from that model's embeddings and cache, and takes no tokens."
_CODEBOOKS = "It reads and writes several codebooks of audio at each step, not one row of tokens."
_GLOBAL_ATTENTION = "Its code branches on whether any token has global attention, which no trace can follow."
_ROUTER_LOGITS = "Its decoder asks for the encoder's router logits, which do not pass between our graphs."
_TIMM = "transformers loads it only through timm, and it has not been run with that."
_OTHER_FEATURES = "Only Whisper's kind of features has a miniature, and no checkpoint of this type has been run."
_OTHER_SPEECH_TYPES = (
    "canary",
    "cohere_asr",
    "cohere_asr_v2",
    "moonshine",
    "moonshine_streaming",
    "pop2piano",
    "seamless_m4t",
    "seamless_m4t_v2",
    "speech-encoder-decoder",
    "speech_to_text",
    "speecht5",
)
# By task, since one type's encoder may work where its decoder does not.
CAUSES: dict[str, dict[str, str]] = {
    "text-generation": {
        "blt": "transformers fails to make its cache, and the number of its patches depends on the text.",
        "cpmant": "Each token also reads those after it, and each step needs the whole text again beside its cache.",
        "gemma3n": "transformers loads it only with its vision tower, which needs timm. gemma3n_text does not.",
        "gemma4_assistant": _DRAFTS,
        "gemma4_unified_assistant": _DRAFTS,
        "kolibri1_1": "It rounds keys and values to 4 bits as it runs, so fp32's own noise changes its answers.",
        "musicgen": _CODEBOOKS,
        "musicgen_melody": _CODEBOOKS,
        "prophetnet": "Its cache takes only one token at a time, and its logits change with the length of the input.",
        "reformer": "It sorts tokens by random hashes, so two runs differ, and its code fixes sizes when it is traced.",
        "xlnet": "It reads both ways, and predicts a token only at a placeholder that needs masks of its own.",
    },
    "feature-extraction": {
        "funnel": "It halves its sequence between blocks, in code that fixes the length when it is traced.",
        "longformer": _GLOBAL_ATTENTION,
        "reformer": "Its code fixes sizes when it is traced.",
    },
    "image-classification": {
        "shieldgemma2": "It judges an image by a prompt, and takes no image alone.",
        "siglip2": "It takes an image as rows of patches with a mask, and not as pixels.",
        "timm_wrapper": _TIMM,
    },
    "text2text-generation": {
        "led": _GLOBAL_ATTENTION,
        "nllb-moe": _ROUTER_LOGITS,
        "prophetnet": "Its cache takes only one token at a time.",
        "switch_transformers": _ROUTER_LOGITS,
    },
    "automatic-speech-recognition": {
        "dia": "It reads text and writes several codebooks of audio.",
        **dict.fromkeys(_OTHER_SPEECH_TYPES, _OTHER_FEATURES),
    },
    "image-text-to-text": {
        **dict.fromkeys(("fast_vlm", "gemma3n"), _TIMM),
        "llava_onevision1_5": "Its tower adds a class token to each frame, in a Python loop over their sizes.",
        "paddleocr_vl": "Its projector loops in Python over the images' sizes, and its miniature lacks its processor.",
    },
}


def cause_of(model_type: str | None, task: str | None) -> str | None:
    """Return why a type does not work for a task, if that is known. With no task, return its first listed cause."""
    tables = [CAUSES.get(task, {})] if task else CAUSES.values()
    return next((table[model_type] for table in tables if model_type in table), None)


@contextmanager
def explaining(model: str | Path, task: str | None) -> Iterator[None]:
    """Put the known cause, if any, before an error in the block. `model` is a model type, or a checkpoint's folder.

    The work is always tried, since a later transformers may manage it.
    """
    try:
        yield
    except GateError as error:
        model_type = model if isinstance(model, str) else _type_in(model)
        cause = cause_of(model_type, task)
        if not cause:
            raise
        raise type(error)(f"{model_type} is not supported. {cause}\n{error}") from None


def _type_in(folder: Path) -> str | None:
    try:
        config = read_json(folder / "config.json") or {}
    except GateError:
        return None
    return str(config.get("model_type"))
