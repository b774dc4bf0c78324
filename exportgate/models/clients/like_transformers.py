"""The Server of anything with transformers' own interface: a tokenizer, a processor, and a model to call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from exportgate.core.arrays import Array
from exportgate.models.base import Features, Query, Reply
from exportgate.models.clients.base import Server, greedy_settings, streamed_steps, timed_ids, up_to_end_token
from exportgate.timing.workload import Workload

# What transformers calls a logits processor. It takes the ids so far and the next token's scores, and returns scores.
_LogitsProcessor = Callable[[Any, Any], Any]


class LikeTransformers(Server):
    """A subclass sets the model, and whichever of the tokenizer and the processor its task needs."""

    model: Any
    tokenizer: Any = None
    processor: Any = None

    def tokens(self, query: Query) -> list[int]:
        """Return the ids that the model is fed for a query."""
        return [int(token) for token in self.feeds([query])["input_ids"][0]]

    def features(self, query: Query) -> list[Features]:
        """Return the processor's main output for a recording or an image."""
        feeds = self.feeds([query])
        name = next(name for name in feeds if not name.endswith("_mask"))
        return [Features(name, feeds[name].numpy())]

    def stop_ids(self) -> list[int]:
        """Return the end tokens in the model's generation config."""
        end_tokens = self.model.generation_config.eos_token_id
        if end_tokens is None:
            return []
        if isinstance(end_tokens, list):
            return list(end_tokens)
        return [end_tokens]

    def generate(self, queries: Sequence[Query], limit: int) -> list[Reply]:
        """Return the greedy replies of up to `limit` tokens, generated as one batch."""
        # Only `generate()` knows how many tokens a decoder starts from, so the length is noted at each step.
        lengths: list[int] = []

        def note_length(ids: Any, scores: Any) -> Any:
            lengths.append(ids.shape[1])
            return scores

        rows = self.generated(queries, limit, note_length)
        stop_ids = self.stop_ids()
        replies = []
        for row in rows[:, lengths[0] :].tolist():
            tokens = up_to_end_token(row, stop_ids)
            replies.append(Reply(self.tokenizer.decode(tokens, skip_special_tokens=True), tokens))
        return replies

    def outputs(self, queries: Sequence[Query]) -> list[Mapping[str, Array]]:
        """Return each row's outputs from one call, without its padding."""
        feeds = self.feeds(queries)
        batch_outputs = {name: value.numpy() for name, value in self.model(**feeds).items()}
        real = feeds["attention_mask"].numpy() > 0 if "input_ids" in feeds else None
        rows: list[Mapping[str, Array]] = []
        for row in range(len(queries)):
            outputs = {}
            for name, values in batch_outputs.items():
                # Such outputs as start_logits have one number for each position.
                is_by_position = values.ndim > 2 or name.endswith("_logits")
                outputs[name] = values[row][real[row]] if real is not None and is_by_position else values[row]
            rows.append(outputs)
        return rows

    def serve(self, workload: Workload) -> Iterator[str]:
        """Make one timed request of a text model, and yield the kind of each step."""
        import torch

        ids = torch.tensor(timed_ids(workload))
        feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.serving.task != "text-generation":
            self.model(**feeds, token_type_ids=torch.zeros_like(ids))
            yield "encode"
            return
        settings = greedy_settings(workload.new_tokens) | {"min_new_tokens": workload.new_tokens}

        def generate(after_token: Callable[[], None]) -> None:
            def report_token(ids: Any, scores: Any) -> Any:
                after_token()
                return scores

            self.model.generate(**feeds, **settings, logits_processor=[report_token])

        yield from streamed_steps(generate)

    def generated(self, queries: Sequence[Query], limit: int, last_processor: _LogitsProcessor) -> Any:
        """Return the whole rows of a greedy `generate()`, which begin with what the decoder started from.

        `last_processor` gets each step's scores after the model's own generation settings have been applied.
        """
        settings = greedy_settings(limit) | {"logits_processor": [last_processor], "return_dict_in_generate": True}
        return self.model.generate(**self.feeds(queries), **settings)["sequences"]

    def feeds(self, queries: Sequence[Query]) -> Mapping[str, Any]:
        """Return the model's inputs for a batch of queries, which are all of one kind."""
        if queries[0].sound is not None:
            sounds = [query.sound for query in queries]
            return dict(self.processor(sounds, sampling_rate=self.processor.sampling_rate, return_tensors="pt"))
        if queries[0].images:
            from PIL import Image

            images = [Image.fromarray(query.images[0]) for query in queries]
            return dict(self.processor(images, return_tensors="pt"))
        return dict(self._tokenized(queries))

    def _tokenized(self, queries: Sequence[Query]) -> Any:
        tokenizer = self.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        settings: dict[str, Any] = {"padding": len(queries) > 1, "return_tensors": "pt"}
        if self.serving.task == "text-generation":
            settings |= {"padding_side": "left", "return_token_type_ids": False}

        if queries[0].chat:
            chats = [list(query.chat) for query in queries]
            texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
            # The template has put in the special tokens.
            return tokenizer(texts, add_special_tokens=False, **settings)
        second_texts = [query.second for query in queries] if queries[0].second else None
        return tokenizer([query.text for query in queries], second_texts, **settings)
