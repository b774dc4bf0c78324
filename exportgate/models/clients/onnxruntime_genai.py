"""onnxruntime-genai."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from exportgate.core.errors import GateError
from exportgate.models.base import Query, Reply
from exportgate.models.clients.base import Client, Server, Serving, in_common, timed_ids
from exportgate.timing.workload import Workload

CONFIG = "genai_config.json"
# Its cache is as long as `max_length` from the start, so room for a second turn is made in the first.
_ROOM = 256
# Release 0.18 recomputes the cache only past this length, only for these model types, and only while it generates one
# row (Generator::InitializePhi3RopeThreshold). Anywhere else the caller must, as the folder's README says.
ROPE_SWITCH, RECOMPUTING_TYPES = 4096, ("phi3", "phimoe")


class OnnxRuntimeGenAi(Server):
    def __init__(self, serving: Serving) -> None:
        import onnxruntime_genai as og

        super().__init__(serving)
        if not (file := serving.graph.with_name(CONFIG)).is_file():
            raise GateError(f"{file.parent} has no {CONFIG}. Ours have one for each causal model with a cache.")
        self._config = json.loads(file.read_bytes())["model"]
        if (named := self._config["decoder"]["filename"]) != serving.graph.name:
            raise GateError(f"{CONFIG} serves {named}, and this cell is {serving.graph.name}. Name that one.")
        if serving.recomputes_past == ROPE_SWITCH and self._config["type"] not in RECOMPUTING_TYPES:
            raise GateError(
                f"with the model.type {self._config['type']!r} it decodes on a stale cache past the RoPE switch at "
                f'{ROPE_SWITCH}, where transformers recomputes it. Set "phi3" in {CONFIG}.'
            )
        config = og.Config(str(file.parent))
        if serving.threads:
            options = {"session_options": {"intra_op_num_threads": serving.threads}}
            config.overlay(json.dumps({"model": {"decoder": options}}))
        self._og, self._model = og, og.Model(config)
        self._tokenizer = og.Tokenizer(self._model)
        self._last: Any = None

    def tokens(self, query: Query) -> list[int]:
        # Left alone it never adds a first token. That is right for a chat, whose template has one.
        self._tokenizer.update_options(add_special_tokens="false" if query.chat else "true")
        text = self._tokenizer.apply_chat_template(json.dumps(query.chat)) if query.chat else query.text
        return list(map(int, self._tokenizer.encode(text)))

    def stop_ids(self) -> list[int]:
        return list(map(int, self._tokenizer.eos_token_ids))

    def generate(self, queries: Sequence[Query], limit: int) -> list[Reply]:
        rows = list(map(self.tokens, queries))
        width = max(map(len, rows))
        self._last = self._generator(len(rows), width + limit + _ROOM)
        # As its own encode_batch does.
        self._last.append_tokens(np.array([row + [self._tokenizer.pad_token_id] * (width - len(row)) for row in rows]))
        return self._replies(len(rows), limit)

    def go_on(self, query: Query, limit: int) -> Reply:
        held, wanted = self._last.get_sequence(0).tolist(), self.tokens(query)
        kept = in_common(held, wanted[:-1])
        switch = self.serving.recomputes_past
        if switch and kept <= switch < len(wanted):
            return super().go_on(query, limit)
        if kept < len(held):
            # Recurrent state cannot be taken back.
            if "past_conv_names" in self._config["decoder"]["inputs"]:
                return super().go_on(query, limit)
            self._last.rewind_to(kept)
        self._last.append_tokens(np.array(wanted[kept:]))
        return self._replies(1, limit)[0]

    def serve(self, workload: Workload) -> Iterator[str]:
        length = workload.prompt_tokens + workload.new_tokens
        generator = self._generator(workload.batch, length, min_length=length)
        generator.append_tokens(np.array(timed_ids(workload)))
        for step in range(workload.new_tokens):
            generator.generate_next_token()
            yield "decode" if step else "prompt"

    def _generator(self, batch: int, length: int, **search: int) -> Any:
        settings, length = self._og.GeneratorParams(self._model), min(length, self._config["context_length"])
        settings.set_search_options(batch_size=batch, max_length=length, do_sample=False, num_beams=1, **search)
        return self._og.Generator(self._model, settings)

    def _recompute_at_switch(self) -> None:
        """Feed the whole sequence again at a RoPE switch that the engine does not know."""
        switch = self.serving.recomputes_past
        if switch is None or switch == ROPE_SWITCH:
            return
        sequence = self._last.get_sequence(0).copy()
        if len(sequence) == switch + 1:
            self._last.rewind_to(0)
            self._last.append_tokens(sequence)

    def _replies(self, batch: int, limit: int) -> list[Reply]:
        start, ends = len(self._last.get_sequence(0)), self.stop_ids()
        for _ in range(limit):
            if batch == 1:
                self._recompute_at_switch()
            self._last.generate_next_token()
            if self._last.is_done():
                break
        replies = []
        for said in (self._last.get_sequence(row)[start:].tolist() for row in range(batch)):
            # A row that has ended is filled with padding, with or without its end token.
            while batch > 1 and said and said[-1] == self._tokenizer.pad_token_id:
                said.pop()
            said = said[: next((index + 1 for index, token in enumerate(said) if token in ends), None)]
            replies.append(Reply(self._tokenizer.decode(np.array(said, np.int32)) if said else "", said))
        return replies


CLIENT = Client(
    "onnxruntime-genai",
    OnnxRuntimeGenAi,
    (".onnx",),
    tasks=("text-generation",),
    timed=("text-generation",),
    requires=("onnxruntime-genai",),
    packages=("onnxruntime-genai>=0.18,<1",),
)
