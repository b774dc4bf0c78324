"""Serves a folder in one of optimum's ORTModelFor... classes."""

import json
from collections.abc import Mapping
from typing import Any

from exportgate.models.clients.base import Client, Serving
from exportgate.models.clients.like_transformers import LikeTransformers

# What follows ORTModelFor in each task's class. Those in the first table take token ids alone, and so can be timed.
_TEXT_CLASSES = {
    "text-generation": "CausalLM",
    "feature-extraction": "FeatureExtraction",
    "text-classification": "SequenceClassification",
    "text-ranking": "SequenceClassification",
    "token-classification": "TokenClassification",
    "question-answering": "QuestionAnswering",
    "fill-mask": "MaskedLM",
}
_CLASSES = _TEXT_CLASSES | {
    "text2text-generation": "Seq2SeqLM",
    "automatic-speech-recognition": "SpeechSeq2Seq",
    "image-to-text": "Vision2Seq",
    "image-classification": "ImageClassification",
}
# optimum-onnx 0.1 does not read the cache's shape from the graph, but works it out from the config. These are the model
# types for which it reads head_dim, those for which it reads num_key_value_heads, and those with rules of their own.
_READS_HEAD_DIM = {"gemma", "gemma3_text", "gpt_oss", "nemotron"}
_READS_KEY_VALUE_HEADS = _READS_HEAD_DIM | {
    "arcee",
    "cohere",
    "glm",
    "granite",
    "helium",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "stablelm",
}
_HAS_OWN_RULE = {"deepseek_v3", "falcon", "gemma3", "gpt_bigcode"}


class Optimum(LikeTransformers):
    """An ONNX folder, loaded in optimum with the folder's own tokenizer and processor."""

    def __init__(self, serving: Serving) -> None:
        import onnxruntime
        import optimum.onnxruntime
        import transformers

        super().__init__(serving)
        folder = serving.folder
        self._config = json.loads((folder / "config.json").read_bytes())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = serving.threads
        arguments = {"export": False, "session_options": options}
        # It finds an encoder-decoder's graphs by their names.
        if not self._config.get("is_encoder_decoder"):
            arguments["file_name"] = serving.graph.name
        model_class = getattr(optimum.onnxruntime, class_name(serving.task, self._config))
        self.model = model_class.from_pretrained(folder, **arguments)

        processor_class = processor_name(serving.task)
        if processor_class:
            self.processor = getattr(transformers, processor_class).from_pretrained(folder)
        if serving.task != "image-classification":
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def advice(self) -> str:
        """Return how to mend the shape of the cache, if optimum works out the wrong one."""
        first_keys = getattr(self.model, "input_shapes", {}).get("past_key_values.0.key")
        if first_keys is None:
            return ""
        _, heads, _, width = first_keys
        # A free axis has a name in place of its size.
        if not heads or not isinstance(heads, int):
            return ""
        line = cache_mending(self._config, heads, width)
        if not line:
            return ""
        return f"It works out another cache shape than the graph has. After loading, set `{line}`."


def class_name(task: str, config: Mapping[str, Any]) -> str:
    """Return the name of the class that serves a model with this task and config."""
    is_ctc = task == "automatic-speech-recognition" and not config.get("is_encoder_decoder")
    ending = "CTC" if is_ctc else _CLASSES[task]
    return f"ORTModelFor{ending}"


def processor_name(task: str) -> str | None:
    """Return the name of the transformers class that prepares a task's images or recordings, if it has any."""
    if "image" in task:
        return "AutoImageProcessor"
    if "speech" in task:
        return "AutoFeatureExtractor"
    return None


def cache_mending(config: Mapping[str, Any], heads: int, width: int) -> str:
    """Return the line of Python that gives optimum a cache of `heads` of this `width`, or "" if it needs none."""
    model_type = config.get("model_type")
    query_heads = config.get("num_attention_heads")
    if model_type in _HAS_OWN_RULE or not query_heads or "hidden_size" not in config:
        return ""
    finds_heads = model_type in _READS_KEY_VALUE_HEADS or heads == query_heads
    finds_width = model_type in _READS_HEAD_DIM or width == config["hidden_size"] // query_heads
    if finds_heads and finds_width:
        return ""
    return f"model.num_key_value_heads, model.embed_size_per_head = {heads}, {width}"


CLIENT = Client(
    name="optimum",
    server=Optimum,
    suffixes=(".onnx",),
    tasks=tuple(_CLASSES),
    timed=tuple(_TEXT_CLASSES),
    requires=("optimum-onnx",),
    # accelerate is what lets its exporter store tied weights once.
    packages=("optimum-onnx[onnxruntime]>=0.1,<0.2", "accelerate"),
)
