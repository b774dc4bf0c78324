"""optimum's ORTModelFor... classes."""

import json
from collections.abc import Mapping
from typing import Any

from exportgate.models.clients.base import Client, Serving
from exportgate.models.clients.like_transformers import LikeTransformers

_TEXT = {
    "text-generation": "CausalLM",
    "feature-extraction": "FeatureExtraction",
    "text-classification": "SequenceClassification",
    "text-ranking": "SequenceClassification",
    "token-classification": "TokenClassification",
    "question-answering": "QuestionAnswering",
    "fill-mask": "MaskedLM",
}
_CLASSES = _TEXT | {
    "text2text-generation": "Seq2SeqLM",
    "automatic-speech-recognition": "SpeechSeq2Seq",
    "image-to-text": "Vision2Seq",
    "image-classification": "ImageClassification",
}
# optimum-onnx 0.1 does not read the cache's shape from the graph. It reads each of these keys for some model types.
_HEAD_DIM = {"gemma", "gemma3_text", "gpt_oss", "nemotron"}
_KEY_HEADS = _HEAD_DIM | {"arcee", "cohere", "glm", "granite", "helium", "llama", "mistral", "smollm3", "stablelm"}
_KEY_HEADS |= {"qwen2", "qwen3", "qwen3_moe"}
_OWN_RULE = {"deepseek_v3", "falcon", "gemma3", "gpt_bigcode"}


def class_name(task: str, config: Mapping[str, Any]) -> str:
    by_frame = task == "automatic-speech-recognition" and not config.get("is_encoder_decoder")
    return f"ORTModelFor{'CTC' if by_frame else _CLASSES[task]}"


def processor_name(task: str) -> str | None:
    return "AutoImageProcessor" if "image" in task else "AutoFeatureExtractor" if "speech" in task else None


def cache_mending(config: Mapping[str, Any], heads: int, width: int) -> str:
    """The line that a causal model needs if optimum would work out another cache than its `heads` of that `width`."""
    kind, all_heads = config.get("model_type"), config.get("num_attention_heads")
    if kind in _OWN_RULE or not all_heads or "hidden_size" not in config:
        return ""
    right = (kind in _KEY_HEADS or heads == all_heads) and (
        kind in _HEAD_DIM or width == config["hidden_size"] // all_heads
    )
    return "" if right else f"model.num_key_value_heads, model.embed_size_per_head = {heads}, {width}"


class Optimum(LikeTransformers):
    def __init__(self, serving: Serving) -> None:
        import onnxruntime
        import optimum.onnxruntime
        import transformers

        super().__init__(serving)
        folder, task = serving.folder, serving.task
        self._config = json.loads((folder / "config.json").read_bytes())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = serving.threads
        # It finds an encoder-decoder's graphs by their names.
        named = {} if self._config.get("is_encoder_decoder") else {"file_name": serving.graph.name}
        self.model = getattr(optimum.onnxruntime, class_name(task, self._config)).from_pretrained(
            folder, export=False, session_options=options, **named
        )
        if name := processor_name(task):
            self.processor = getattr(transformers, name).from_pretrained(folder)
        if task != "image-classification":
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def advice(self) -> str:
        _, heads, _, width = getattr(self.model, "input_shapes", {}).get("past_key_values.0.key", [0] * 4)
        line = heads and isinstance(heads, int) and cache_mending(self._config, heads, width)
        return f"It works out another cache shape than the graph has. After loading, set `{line}`." if line else ""


CLIENT = Client(
    "optimum",
    Optimum,
    (".onnx",),
    tasks=tuple(_CLASSES),
    timed=tuple(_TEXT),
    requires=("optimum-onnx",),
    # accelerate is what lets its exporter store tied weights once.
    packages=("optimum-onnx[onnxruntime]>=0.1,<0.2", "accelerate"),
)
