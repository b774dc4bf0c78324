"""OpenVINO GenAI's pipelines for text, for Whisper, and for images with text."""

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
from exportgate.models.clients.base import Client, Server, Serving, steps_of, timed_ids
from exportgate.timing.workload import Workload

# Where a folder of ours for sound or images has the engine's layout, whose file names and ports are not ours.
SUBFOLDER = "openvino_genai"
TOKENIZERS = ("openvino_tokenizer", "openvino_detokenizer")
PIPELINES = {
    "text-generation": "LLMPipeline",
    "automatic-speech-recognition": "WhisperPipeline",
    "image-text-to-text": "VLMPipeline",
}
# The graphs that get what the engine has made of a query, each with the name of that input.
_TAPPED = {
    "openvino_encoder_model.xml": "input_features",
    "openvino_vision_embeddings_model.xml": "pixel_values",
    "openvino_text_embeddings_model.xml": "input_ids",
}


class OpenVinoGenAi(Server):
    rounds = True

    def __init__(self, serving: Serving) -> None:
        import openvino_genai

        super().__init__(serving)
        home = serving.graph.parent
        home = home / SUBFOLDER if (home / SUBFOLDER).is_dir() else home
        if not (home / f"{TOKENIZERS[0]}.xml").is_file():
            raise GateError(f"{home} has no {TOKENIZERS[0]}.xml. In a folder of ours, README.md says why.")
        settings: dict[str, Any] = dict(EXACT_IN_OPENVINO) if serving.exact else {}
        settings |= {"INFERENCE_NUM_THREADS": serving.threads, "ENABLE_CPU_PINNING": False} if serving.threads else {}
        self._genai, self._text_only = openvino_genai, serving.task == "text-generation"
        self._has_vision = serving.task == "image-text-to-text"
        self._home, self._settings, self._tapped = home, settings, False
        self._pipeline = self._load(home)
        self._tokenizer = self._pipeline.get_tokenizer()

    def tokens(self, query: Query) -> list[int]:
        if self._has_vision:
            return list(map(int, self._inputs(query)["input_ids"][0][0]))
        return list(map(int, self._encoded([query]).input_ids.data[0]))

    def features(self, query: Query) -> list[Features]:
        inputs = self._inputs(query)
        if query.sound is not None:
            return [Features("input_features", values, zero_padded=True) for values in inputs["input_features"]]
        pairs = zip(query.images, inputs["pixel_values"], strict=True)
        return [Features("pixel_values", values, self._misrounded_size(image)) for image, values in pairs]

    def stop_ids(self) -> list[int]:
        config = self._pipeline.get_generation_config()
        return sorted({*config.stop_token_ids, config.eos_token_id} - {-1})

    def generate(self, queries: Sequence[Query], limit: int) -> list[Reply]:
        if self._text_only:
            self._pipeline.finish_chat()
        if len(queries) == 1:
            return [self.go_on(queries[0], limit)]
        if not self._text_only:
            raise NotApplicable("its pipeline takes one input at a time")
        # Given texts, it gives no tokens. So it is asked again with its own encoding of them.
        texts = [query.chat[-1]["content"] if query.chat else query.text for query in queries]
        said = self._pipeline.generate(texts, apply_chat_template=bool(queries[0].chat), **_greedy(limit)).texts
        rows = self._pipeline.generate(self._encoded(queries), **_greedy(limit)).tokens
        return [Reply(*each) for each in zip(said, rows, strict=True)]

    def go_on(self, query: Query, limit: int) -> Reply:
        ids: list[int] = []
        settings = {**_greedy(limit), "streamer": self._streamer(ids.extend)}
        if query.sound is not None:
            result = self._pipeline.generate(query.sound.tolist(), **settings)
        elif self._has_vision:
            import openvino

            images = [openvino.Tensor(np.array(image)) for image in query.images]
            result = self._pipeline.generate(query.text, images=images, **settings)
        elif query.chat:
            result = self._pipeline.generate(self._genai.ChatHistory(list(query.chat)), **settings)
        else:
            result = self._pipeline.generate([query.text], apply_chat_template=False, **settings)
        return Reply(result.texts[0], ids)

    def serve(self, workload: Workload) -> Iterator[str]:
        import openvino

        if workload.batch > 1:
            raise GateError("openvino-genai shows single tokens only for one row. Set the workload's batch to 1.")
        ids, settings = openvino.Tensor(np.array(timed_ids(workload))), _greedy(workload.new_tokens)
        return steps_of(
            lambda tick: self._pipeline.generate(
                ids, streamer=self._streamer(lambda _: tick()), ignore_eos=True, **settings
            )
        )

    def _load(self, folder: Path, **more: object) -> Any:
        return getattr(self._genai, PIPELINES[self.serving.task])(folder, "CPU", **self._settings, **more)

    def _inputs(self, query: Query) -> Mapping[str, list[Array]]:
        """Return what the engine feeds its graphs for a query. A tapped copy takes the place of the pipeline."""
        from exportgate.models.clients import openvino_taps

        if not self._tapped:
            self._pipeline = None
            with tempfile.TemporaryDirectory() as scratch:
                openvino_taps.write_tapped_copy(self._home, Path(scratch), _TAPPED)
                # In release 2026.4 WhisperPipeline holds the GIL while it compiles, so a tap would hang a stream's
                # thread. With no streams, it compiles in this one.
                self._pipeline = self._load(Path(scratch), NUM_STREAMS=0)
            self._tapped = True
        openvino_taps.RECORDED.clear()
        self.go_on(query, 1)
        return openvino_taps.RECORDED

    def _misrounded_size(self, image: Array) -> tuple[int, int] | None:
        if json.loads((self._home / "config.json").read_bytes()).get("model_type") != "llava":
            return None
        size = json.loads((self._home / "preprocessor_config.json").read_bytes()).get("size", {})
        if "shortest_edge" not in size:
            return None
        return misrounded_size(image.shape[1], image.shape[0], size["shortest_edge"])

    def _encoded(self, queries: Sequence[Query]) -> Any:
        texts = [self._tokenizer.apply_chat_template(list(q.chat), True) if q.chat else q.text for q in queries]
        return self._tokenizer.encode(texts, add_special_tokens=not queries[0].chat)

    def _streamer(self, take: Callable[[list[int]], None]) -> Any:
        running = self._genai.StreamingStatus.RUNNING

        class Streamer(self._genai.StreamerBase):  # type: ignore[name-defined,misc]
            def write(self, token: int | list[int]) -> Any:
                take(token if isinstance(token, list) else [token])
                return running

            def end(self) -> None:
                pass

        return Streamer()


def _greedy(limit: int) -> dict[str, Any]:
    return {"max_new_tokens": limit, "do_sample": False, "num_beams": 1}


def misrounded_size(width: int, height: int, shortest_edge: int) -> tuple[int, int] | None:
    """Return the size to which the engine resizes an image for LLaVA, or None if transformers finds the same.

    Release 2026.4 scales in fp32 and then truncates, so 600 x 400 becomes 503 x 336 and not 504 x 336.
    """
    shorter = min(width, height)
    scale = np.float32(shortest_edge) / np.float32(shorter)
    engine_width, engine_height = (max(shortest_edge, int(np.float32(side) * scale)) for side in (width, height))
    if (engine_width, engine_height) == (width * shortest_edge // shorter, height * shortest_edge // shorter):
        return None
    return engine_width, engine_height


def convert_tokenizer(source: Path, folder: Path, trust_remote_code: bool) -> None:
    """The converter's extension loads only in the release of OpenVINO that it was built for, so this runs there."""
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
    return [ids[mask > 0].tolist() for ids, mask in padded], [tokenizer.decode(row) for row in rows]


CLIENT = Client(
    "openvino-genai",
    OpenVinoGenAi,
    (".xml",),
    tasks=tuple(PIPELINES),
    timed=("text-generation",),
    requires=("openvino-genai", "openvino-tokenizers"),
    packages=("openvino-genai>=2026.4,<2028", "openvino-tokenizers[transformers]"),
)
