"""A server for anything with transformers' own interface: a tokenizer, a processor, and a model to call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from exportgate.core.arrays import Array
from exportgate.models.base import Features, Query, Reply
from exportgate.models.clients.base import Server, steps_of, timed_ids
from exportgate.timing.workload import Workload


class LikeTransformers(Server):
    model: Any
    tokenizer: Any = None
    processor: Any = None

    def tokens(self, query: Query) -> list[int]:
        return list(map(int, self.feeds([query])["input_ids"][0]))

    def features(self, query: Query) -> list[Features]:
        feeds = self.feeds([query])
        name = next(name for name in feeds if not name.endswith("_mask"))
        return [Features(name, feeds[name].numpy())]

    def stop_ids(self) -> list[int]:
        ends = self.model.generation_config.eos_token_id
        return list(ends) if isinstance(ends, list) else [] if ends is None else [ends]

    def generate(self, queries: Sequence[Query], limit: int) -> list[Reply]:
        opening: list[int] = []

        def watch(ids: Any, scores: Any) -> Any:
            opening.append(ids.shape[1])
            return scores

        rows, ends, replies = self.generated(queries, limit, watch), self.stop_ids(), []
        for said in rows[:, opening[0] :].tolist():
            said = said[: next((index + 1 for index, token in enumerate(said) if token in ends), None)]
            replies.append(Reply(self.tokenizer.decode(said, skip_special_tokens=True), said))
        return replies

    def outputs(self, queries: Sequence[Query]) -> list[Mapping[str, Array]]:
        feeds = self.feeds(queries)
        found = {name: value.numpy() for name, value in self.model(**feeds).items()}
        if "input_ids" not in feeds:
            return [{name: value[row] for name, value in found.items()} for row in range(len(queries))]
        real = feeds["attention_mask"].numpy() > 0
        by_position = [name for name, value in found.items() if value.ndim > 2 or name.endswith("_logits")]
        return [
            {name: value[row][real[row]] if name in by_position else value[row] for name, value in found.items()}
            for row in range(len(queries))
        ]

    def serve(self, workload: Workload) -> Iterator[str]:
        import torch

        ids = torch.tensor(timed_ids(workload))
        feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.serving.task != "text-generation":
            self.model(**feeds, token_type_ids=torch.zeros_like(ids))
            yield "encode"
            return
        settings = _greedy(workload.new_tokens) | {"min_new_tokens": workload.new_tokens}

        def generate(tick: Callable[[], None]) -> None:
            def watch(ids: Any, scores: Any) -> Any:
                tick()
                return scores

            self.model.generate(**feeds, **settings, logits_processor=[watch])

        yield from steps_of(generate)

    def generated(self, queries: Sequence[Query], limit: int, last_rule: Any) -> Any:
        """Whole rows, with what the decoder started from. `last_rule` sees the scores after every setting."""
        settings = _greedy(limit) | {"logits_processor": [last_rule], "return_dict_in_generate": True}
        return self.model.generate(**self.feeds(queries), **settings)["sequences"]

    def feeds(self, queries: Sequence[Query]) -> Mapping[str, Any]:
        first, found = queries[0], None
        if first.sound is not None:
            sounds = [query.sound for query in queries]
            found = self.processor(sounds, sampling_rate=self.processor.sampling_rate, return_tensors="pt")
        elif first.images:
            from PIL import Image

            found = self.processor([Image.fromarray(query.images[0]) for query in queries], return_tensors="pt")
        return dict(found or self._tokenized(queries))

    def _tokenized(self, queries: Sequence[Query]) -> Any:
        tokenizer, causal = self.tokenizer, self.serving.task == "text-generation"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        settings: dict[str, Any] = {"padding": len(queries) > 1, "return_tensors": "pt"}
        settings |= {"padding_side": "left", "return_token_type_ids": False} if causal else {}
        if queries[0].chat:
            chats = [list(query.chat) for query in queries]
            texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
            return tokenizer(texts, add_special_tokens=False, **settings)
        seconds = [query.second for query in queries] if queries[0].second else None
        return tokenizer([query.text for query in queries], seconds, **settings)


def _greedy(limit: int) -> dict[str, Any]:
    return {"max_new_tokens": limit, "do_sample": False, "num_beams": 1}
