"""Serves a folder in one of OpenVINO GenAI's pipelines: for text, for Whisper, or for images with text."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.engines import EXACT_IN_OPENVINO
from exportgate.core.errors import GateError, NotApplicable
from exportgate.models.base import Features, Query, Reply
from exportgate.models.clients.base import Client, Server, Serving, greedy_settings, streamed_steps, timed_ids
from exportgate.timing.workload import Workload

# Where a folder of ours for sound or images has the engine's layout, whose file names and ports are not ours.
SUBFOLDER = "openvino_genai"
# The stems of the converted tokenizer's and detokenizer's files.
TOKENIZERS = ("openvino_tokenizer", "openvino_detokenizer")
# The library's class for each task.
PIPELINES = {
    "text-generation": "LLMPipeline",
    "automatic-speech-recognition": "WhisperPipeline",
    "image-text-to-text": "VLMPipeline",
}
# The graphs that get what the engine has made of a query, each with the name of that input.
_TAPPED_INPUTS = {
    "openvino_encoder_model.xml": "input_features",
    "openvino_vision_embeddings_model.xml": "pixel_values",
    "openvino_text_embeddings_model.xml": "input_ids",
}
# The engine's `eos_token_id` where the folder names none.
_NO_TOKEN = -1


class OpenVinoGenAi(Server):
    """An OpenVINO folder, loaded in the pipeline for its task."""

    rounds = True

    def __init__(self, serving: Serving) -> None:
        import openvino_genai

        super().__init__(serving)
        self._library = openvino_genai
        self._is_text_only = serving.task == "text-generation"
        self._has_vision = serving.task == "image-text-to-text"
        self._folder = _engine_folder(serving.graph)
        self._pipeline = self._load(self._folder)
        self._tokenizer = self._pipeline.get_tokenizer()
        # Whether the pipeline is a copy that records its graphs' inputs.
        self._is_tapped = False

    def tokens(self, query: Query) -> list[int]:
        """Return the ids that the engine makes of a text, a chat, or a prompt with images."""
        if self._has_vision:
            first_call = self._graph_inputs(query)["input_ids"][0]
            return [int(token) for token in first_call[0]]
        return [int(token) for token in self._tokenized([query]).input_ids.data[0]]

    def features(self, query: Query) -> list[Features]:
        """Return what the engine feeds its encoder for the recording, or for each image."""
        inputs = self._graph_inputs(query)
        if query.sound is not None:
            return [Features("input_features", values, zero_padded=True) for values in inputs["input_features"]]
        images_and_pixels = zip(query.images, inputs["pixel_values"], strict=True)
        return [Features("pixel_values", pixels, self._resized_to(image)) for image, pixels in images_and_pixels]

    def stop_ids(self) -> list[int]:
        """Return the end tokens in the pipeline's generation config."""
        config = self._pipeline.get_generation_config()
        return sorted({*config.stop_token_ids, config.eos_token_id} - {_NO_TOKEN})

    def generate(self, queries: Sequence[Query], limit: int) -> list[Reply]:
        """Return the greedy replies of up to `limit` tokens, generated as one batch on an empty cache."""
        if self._is_text_only:
            self._pipeline.finish_chat()
        if len(queries) == 1:
            return [self.go_on(queries[0], limit)]
        if not self._is_text_only:
            raise NotApplicable("its pipeline takes one input at a time")

        settings = greedy_settings(limit)
        prompts = [query.chat[-1]["content"] if query.chat else query.text for query in queries]
        texts = self._pipeline.generate(prompts, apply_chat_template=bool(queries[0].chat), **settings).texts
        # Given texts, it gives no tokens. So it is asked again with its own encoding of them.
        rows = self._pipeline.generate(self._tokenized(queries), **settings).tokens
        return [Reply(text, tokens) for text, tokens in zip(texts, rows, strict=True)]

    def go_on(self, query: Query, limit: int) -> Reply:
        """Return the greedy reply to one query, on whatever cache the pipeline has kept."""
        tokens: list[int] = []
        settings = greedy_settings(limit) | {"streamer": self._streamer(tokens.extend)}
        if query.sound is not None:
            result = self._pipeline.generate(query.sound.tolist(), **settings)
        elif self._has_vision:
            import openvino

            images = [openvino.Tensor(np.array(image)) for image in query.images]
            result = self._pipeline.generate(query.text, images=images, **settings)
        elif query.chat:
            result = self._pipeline.generate(self._library.ChatHistory(list(query.chat)), **settings)
        else:
            result = self._pipeline.generate([query.text], apply_chat_template=False, **settings)
        return Reply(result.texts[0], tokens)

    def serve(self, workload: Workload) -> Iterator[str]:
        """Make one timed request, and yield the kind of each step."""
        import openvino

        if workload.batch > 1:
            raise GateError("openvino-genai shows single tokens only for one row. Set the workload's batch to 1.")
        ids = openvino.Tensor(np.array(timed_ids(workload)))
        settings = greedy_settings(workload.new_tokens)

        def generate(after_token: Callable[[], None]) -> None:
            streamer = self._streamer(lambda tokens: after_token())
            self._pipeline.generate(ids, streamer=streamer, ignore_eos=True, **settings)

        return streamed_steps(generate)

    def _load(self, folder: Path, **further_properties: object) -> Any:
        properties: dict[str, object] = {}
        if self.serving.exact:
            properties |= EXACT_IN_OPENVINO
        if self.serving.threads:
            properties |= {"INFERENCE_NUM_THREADS": self.serving.threads, "ENABLE_CPU_PINNING": False}
        pipeline_class = getattr(self._library, PIPELINES[self.serving.task])
        return pipeline_class(folder, "CPU", **properties, **further_properties)

    def _graph_inputs(self, query: Query) -> Mapping[str, list[Array]]:
        """Return what the engine feeds its graphs for a query. A tapped copy takes the place of the pipeline."""
        from exportgate.models.clients import openvino_taps

        if not self._is_tapped:
            # The first pipeline leaves memory before its copy is loaded.
            self._pipeline = None
            with tempfile.TemporaryDirectory() as scratch:
                openvino_taps.write_tapped_copy(self._folder, Path(scratch), _TAPPED_INPUTS)
                # In release 2026.4 WhisperPipeline holds the GIL while it compiles, so a tap would hang a stream's
                # thread. With no streams, it compiles in this one.
                self._pipeline = self._load(Path(scratch), NUM_STREAMS=0)
            self._is_tapped = True
        openvino_taps.RECORDED.clear()
        self.go_on(query, 1)
        return openvino_taps.RECORDED

    def _resized_to(self, image: Array) -> tuple[int, int] | None:
        """Return the size to which the engine resizes an image, if that is known to differ from transformers'."""
        config = json.loads((self._folder / "config.json").read_bytes())
        if config.get("model_type") != "llava":
            return None
        size = json.loads((self._folder / "preprocessor_config.json").read_bytes()).get("size", {})
        if "shortest_edge" not in size:
            return None
        height, width = image.shape[:2]
        return misrounded_size(width, height, size["shortest_edge"])

    def _tokenized(self, queries: Sequence[Query]) -> Any:
        texts = []
        for query in queries:
            if query.chat:
                texts.append(self._tokenizer.apply_chat_template(list(query.chat), add_generation_prompt=True))
            else:
                texts.append(query.text)
        # A chat's template has put in the special tokens.
        return self._tokenizer.encode(texts, add_special_tokens=not queries[0].chat)

    def _streamer(self, take_tokens: Callable[[list[int]], None]) -> Any:
        """Return a streamer that hands over the tokens as they are generated. The pipeline's result has only text."""
        running = self._library.StreamingStatus.RUNNING

        class Streamer(self._library.StreamerBase):  # type: ignore[name-defined,misc]
            def write(self, token: int | list[int]) -> Any:
                take_tokens(token if isinstance(token, list) else [token])
                return running

            def end(self) -> None:
                pass

        return Streamer()


def _engine_folder(graph: Path) -> Path:
    """Return the folder that the pipeline loads. It raises a GateError if that has no converted tokenizer."""
    folder = graph.parent
    if (folder / SUBFOLDER).is_dir():
        folder = folder / SUBFOLDER
    if not (folder / f"{TOKENIZERS[0]}.xml").is_file():
        raise GateError(f"{folder} has no {TOKENIZERS[0]}.xml. In a folder of ours, README.md says why.")
    return folder


def misrounded_size(width: int, height: int, shortest_edge: int) -> tuple[int, int] | None:
    """Return the size to which the engine resizes an image for LLaVA, or None if transformers finds the same.

    Release 2026.4 scales in fp32 and then truncates, so 600 x 400 becomes 503 x 336 and not 504 x 336.
    """
    shorter = min(width, height)
    scale = np.float32(shortest_edge) / np.float32(shorter)

    def by_engine(side: int) -> int:
        return max(shortest_edge, int(np.float32(side) * scale))

    def by_transformers(side: int) -> int:
        return side * shortest_edge // shorter

    engine_size = (by_engine(width), by_engine(height))
    if engine_size == (by_transformers(width), by_transformers(height)):
        return None
    return engine_size


# The converted tokenizer. Its extension loads only in the release of OpenVINO that it was built for, so these two
# functions run in the client's interpreter too.


def convert_tokenizer(source: Path, folder: Path, trust_remote_code: bool) -> None:
    """Write the tokenizer in `source` to a folder, as OpenVINO's tokenizer and detokenizer graphs."""
    import openvino
    import openvino_tokenizers
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    # The pipeline reads the last column of every row.
    tokenizer.padding_side = "left"
    graphs = openvino_tokenizers.convert_tokenizer(tokenizer, with_detokenizer=True)
    for name, graph in zip(TOKENIZERS, graphs, strict=True):
        openvino.save_model(graph, folder / f"{name}.xml")


def run_tokenizers(folder: Path, texts: Sequence[str], rows: Sequence[list[int]]) -> tuple[list[list[int]], list[str]]:
    """Return the converted tokenizer's ids for the texts, as one batch, and the detokenizer's text for each row."""
    import openvino_genai

    tokenizer = openvino_genai.Tokenizer(folder)
    batch = tokenizer.encode(list(texts))
    padded = zip(batch.input_ids.data, batch.attention_mask.data, strict=True)
    encoded = [ids[mask > 0].tolist() for ids, mask in padded]
    decoded = [tokenizer.decode(row) for row in rows]
    return encoded, decoded


CLIENT = Client(
    name="openvino-genai",
    server=OpenVinoGenAi,
    suffixes=(".xml",),
    tasks=tuple(PIPELINES),
    timed=("text-generation",),
    requires=("openvino-genai", "openvino-tokenizers"),
    packages=("openvino-genai>=2026.4,<2028", "openvino-tokenizers[transformers]"),
)
