"""Serves a causal model in onnxruntime-genai, by the genai_config.json beside its graph."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from exportgate.core.errors import GateError
from exportgate.models.base import Query, Reply
from exportgate.models.clients.base import Client, Server, Serving, common_prefix_length, timed_ids, up_to_end_token
from exportgate.timing.workload import Workload

CONFIG = "genai_config.json"
# Release 0.18 recomputes the cache only past this length, only for these model types, and only while it generates one
# row (Generator::InitializePhi3RopeThreshold). Anywhere else the caller must, as the folder's README says.
ROPE_SWITCH = 4096
_RECOMPUTING_TYPES = ("phi3", "phimoe")
# Its cache is as long as `max_length` from the start, so the first turn makes this much room for a second.
_SECOND_TURN_ROOM = 256


class OnnxRuntimeGenAi(Server):
    """A folder, loaded as onnxruntime-genai's Model and Tokenizer."""

    def __init__(self, serving: Serving) -> None:
        import onnxruntime_genai

        super().__init__(serving)
        self._library = onnxruntime_genai
        self._config = _read_model_config(serving)
        config = onnxruntime_genai.Config(str(serving.graph.parent))
        if serving.threads:
            decoder = {"session_options": {"intra_op_num_threads": serving.threads}}
            config.overlay(json.dumps({"model": {"decoder": decoder}}))
        self._model = onnxruntime_genai.Model(config)
        self._tokenizer = onnxruntime_genai.Tokenizer(self._model)
        # The Generator of the latest call of `generate`, which holds its cache.
        self._generator: Any = None

    def tokens(self, query: Query) -> list[int]:
        """Return the ids of a text or a chat, by the library's own tokenizer and chat template."""
        # Left alone it never adds a first token. That is right for a chat, whose template has one.
        self._tokenizer.update_options(add_special_tokens="false" if query.chat else "true")
        text = self._tokenizer.apply_chat_template(json.dumps(query.chat)) if query.chat else query.text
        return [int(token) for token in self._tokenizer.encode(text)]

    def stop_ids(self) -> list[int]:
        """Return the end tokens that the library has read from the folder."""
        return [int(token) for token in self._tokenizer.eos_token_ids]

    def generate(self, queries: Sequence[Query], limit: int) -> list[Reply]:
        """Return the greedy replies of up to `limit` tokens, generated as one batch."""
        rows = [self.tokens(query) for query in queries]
        width = max(len(row) for row in rows)
        self._generator = self._new_generator(len(rows), width + limit + _SECOND_TURN_ROOM)
        # The rows are padded on the right, as its own encode_batch pads them.
        padded = [row + [self._tokenizer.pad_token_id] * (width - len(row)) for row in rows]
        self._generator.append_tokens(np.array(padded))
        return self._replies(len(rows), limit)

    def go_on(self, query: Query, limit: int) -> Reply:
        """Return the reply to a second turn, on as much of the first turn's cache as can be kept."""
        cached = self._generator.get_sequence(0).tolist()
        prompt = self.tokens(query)
        # At least one token must be fed, to get logits.
        kept = common_prefix_length(cached, prompt[:-1])
        must_rewind = kept < len(cached)
        switch = self.serving.recomputes_past
        crosses_switch = switch and kept <= switch < len(prompt)
        # Recurrent state cannot be taken back.
        if crosses_switch or (must_rewind and "past_conv_names" in self._config["decoder"]["inputs"]):
            return self.generate([query], limit)[0]
        if must_rewind:
            self._generator.rewind_to(kept)
        self._generator.append_tokens(np.array(prompt[kept:]))
        return self._replies(1, limit)[0]

    def serve(self, workload: Workload) -> Iterator[str]:
        """Make one timed request, and yield the kind of each step."""
        length = workload.prompt_tokens + workload.new_tokens
        generator = self._new_generator(workload.batch, length, min_length=length)
        generator.append_tokens(np.array(timed_ids(workload)))
        for step in range(workload.new_tokens):
            generator.generate_next_token()
            yield "decode" if step else "prompt"

    def _new_generator(self, batch: int, max_length: int, **search_options: int) -> Any:
        max_length = min(max_length, self._config["context_length"])
        parameters = self._library.GeneratorParams(self._model)
        parameters.set_search_options(
            batch_size=batch, max_length=max_length, do_sample=False, num_beams=1, **search_options
        )
        return self._library.Generator(self._model, parameters)

    def _replies(self, batch: int, limit: int) -> list[Reply]:
        """Generate up to `limit` tokens after what the generator holds, and return each row's."""
        start = len(self._generator.get_sequence(0))
        for _ in range(limit):
            if batch == 1:
                self._recompute_at_switch()
            self._generator.generate_next_token()
            if self._generator.is_done():
                break

        stop_ids = self.stop_ids()
        replies = []
        for row in range(batch):
            tokens = self._generator.get_sequence(row)[start:].tolist()
            # A row that has ended is filled with padding, with or without its end token.
            while batch > 1 and tokens and tokens[-1] == self._tokenizer.pad_token_id:
                tokens.pop()
            tokens = up_to_end_token(tokens, stop_ids)
            text = self._tokenizer.decode(np.array(tokens, np.int32)) if tokens else ""
            replies.append(Reply(text, tokens))
        return replies

    def _recompute_at_switch(self) -> None:
        """Feed the whole sequence again at a RoPE switch that the engine does not know."""
        switch = self.serving.recomputes_past
        if switch is None or switch == ROPE_SWITCH:
            return
        sequence = self._generator.get_sequence(0).copy()
        if len(sequence) == switch + 1:
            self._generator.rewind_to(0)
            self._generator.append_tokens(sequence)


def _read_model_config(serving: Serving) -> dict[str, Any]:
    """Return the `model` table of genai_config.json. It raises a GateError unless that serves the graph rightly."""
    file = serving.graph.with_name(CONFIG)
    if not file.is_file():
        raise GateError(f"{file.parent} has no {CONFIG}. Ours have one for each causal model with a cache.")
    config: dict[str, Any] = json.loads(file.read_bytes())["model"]
    served_graph = config["decoder"]["filename"]
    if served_graph != serving.graph.name:
        raise GateError(f"{CONFIG} serves {served_graph}, and this cell is {serving.graph.name}. Name that one.")
    if serving.recomputes_past == ROPE_SWITCH and config["type"] not in _RECOMPUTING_TYPES:
        raise GateError(
            f"with the model.type {config['type']!r} it decodes on a stale cache past the RoPE switch at "
            f'{ROPE_SWITCH}, where transformers recomputes it. Set "phi3" in {CONFIG}.'
        )
    return config


CLIENT = Client(
    name="onnxruntime-genai",
    server=OnnxRuntimeGenAi,
    suffixes=(".onnx",),
    tasks=("text-generation",),
    timed=("text-generation",),
    requires=("onnxruntime-genai",),
    packages=("onnxruntime-genai>=0.18,<1",),
)
