"""A server with the OpenAI API over a checkpoint in PyTorch, on loopback. A `Deployment` says what it gets wrong."""

import threading
import time
from dataclasses import dataclass
from functools import cache

import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.catalogue.handler import TooLong

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
# One request computes at a time, since a model's cache of RoPE is not made for threads.
_COMPUTING = threading.Lock()


@dataclass(frozen=True)
class Deployment:
    """With the defaults it is sound, and offers all that llama-server does."""

    # What it offers.
    logprobs: bool = True
    shows_ids: bool = True
    shows_prompts: bool = True
    counts: bool = True
    # Whether /completions puts a text into the chat template.
    wraps_texts: bool = False
    key: str | None = None
    # Its weights: noise as a share of each matrix's spread, and settings that replace the config's.
    noise: float = 0
    config: tuple = ()
    # Its prompts. `template` is a text in the source's template, and what replaces it.
    template: tuple = ()
    drops_system: bool = False
    second_bos: bool = False
    lower_case: bool = False
    # It keeps only so many tokens, and may count them all.
    cuts_at: int | None = None
    counts_before_cut: bool = False
    # Its replies.
    lost_end_token: int | None = None
    stop_string: str | None = None
    repeat_penalty: float = 1
    writes_end_token: bool = False
    stream_drops_a_piece: bool = False
    mixes_up_requests: bool = False
    seconds_per_token: float = 0
    # Its embeddings.
    pools_first_token: bool = False
    pools_padding: bool = False
    scale: float = 1


@cache
def _loaded(folder, auto_class, noise, config):
    model = getattr(transformers, auto_class).from_pretrained(
        folder, attn_implementation="eager", **dict(_settings(config))
    )
    generator = torch.Generator().manual_seed(0)
    for weight in (each.data for each in model.parameters() if each.ndim == 2):
        weight += noise * weight.std() * torch.randn(weight.shape, generator=generator)
    return model.eval().requires_grad_(False)


def _settings(config):
    for name, value in config:
        yield (
            ("rope_parameters", {"rope_type": "default", "rope_theta": value})
            if name == "rope_theta"
            else (name, value)
        )


@cache
def _generated(model, prompt, limit, stop_ids, bias, penalty):
    """Return each greedy token with the log-probabilities at its step."""
    steps, feed, past = [], prompt, None
    while len(steps) < limit and not (steps and steps[-1][0] in stop_ids):
        with _COMPUTING:
            output = model(torch.tensor([feed]), cache=past, use_cache=True, logits_to_keep=1)
        logits, past = output.logits[0, -1], output.cache
        scores = logits.clone()
        for token, amount in bias:
            scores[int(token)] += amount
        scores[[token for token, _ in steps]] /= penalty
        feed = (int(scores.argmax()),)
        steps.append((feed[0], logits.log_softmax(-1)))
    return steps


class Api:
    """The calls of one deployment."""

    def __init__(self, folder, deployment):
        self.folder = folder
        self.deployment = deployment
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.requests = []
        # The prompts of the requests that are being answered.
        self._waiting = []

    def answer(self, page, body):
        """Return the reply to a call, a list of events for a stream, or None if there is no such page."""
        self.requests.append((page, body))
        if page == "v1/models":
            return {"data": [{"id": "served"}]}
        if page == "v1/embeddings":
            return self._embeddings(body["input"])
        if page in ("v1/completions", "v1/chat/completions"):
            return self._completion(body)
        if page == "tokenize" and self.deployment.shows_prompts:
            return {"tokens": self._encoded(body["content"], special_tokens=True)}
        if page == "apply-template" and self.deployment.shows_prompts:
            return {"prompt": self._rendered(body["messages"])}
        return None

    def _model(self, auto_class):
        with _COMPUTING:
            return _loaded(self.folder, auto_class, self.deployment.noise, self.deployment.config)

    def _rendered(self, messages):
        if self.deployment.drops_system:
            messages = [message for message in messages if message["role"] != "system"]
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return text.replace(*self.deployment.template) if self.deployment.template else text

    def _encoded(self, text, special_tokens):
        text = text.lower() if self.deployment.lower_case else text
        with _COMPUTING:
            return self.tokenizer(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]

    def _fitted(self, ids, model, keeps_end):
        """Return the ids that the model is fed, and the count of them that is reported."""
        cuts_at = self.deployment.cuts_at
        if cuts_at is None and len(ids) > model.config.max_position_embeddings:
            raise TooLong
        if cuts_at is None:
            kept = ids
        elif keeps_end:
            kept = ids[-cuts_at:]
        else:
            kept = ids[:cuts_at]
        return tuple(kept), len(ids if self.deployment.counts_before_cut else kept)

    def _completion(self, body):
        deployment, model, is_chat = self.deployment, self._model("AutoModelForCausalLM"), "messages" in body
        if is_chat:
            ids = self._encoded(self._rendered(body["messages"]), special_tokens=deployment.second_bos)
        elif deployment.wraps_texts:
            ids = self._encoded(self._rendered([{"role": "user", "content": body["prompt"]}]), special_tokens=False)
        else:
            ids = self._encoded(body["prompt"], special_tokens=True)
        prompt, count = self._fitted(ids, model, keeps_end=True)
        if deployment.mixes_up_requests:
            prompt = self._the_first_waiting(prompt)

        end_tokens = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
        stop_ids = tuple(set(end_tokens) - {deployment.lost_end_token})
        bias = tuple(body.get("logit_bias", {}).items())
        steps = _generated(model, prompt, body["max_tokens"], stop_ids, bias, deployment.repeat_penalty)
        stops = [number for number, (token, _) in enumerate(steps) if self._text([token]) == deployment.stop_string]
        steps = steps[: stops[0]] if stops else steps
        tokens = [token for token, _ in steps]
        choice = {"finish_reason": "stop" if stops or tokens[-1] in stop_ids else "length"}
        usage = {"prompt_tokens": count, "completion_tokens": len(tokens)} if deployment.counts else None

        def saying(text, field):
            return {field: {"content": text}} if is_chat else {"text": text}

        if body.get("stream"):
            pieces = list(self._text(tokens))
            pieces = pieces[:2] + pieces[3:] if deployment.stream_drops_a_piece else pieces
            return [*({"choices": [saying(piece, "delta")]} for piece in pieces), {"choices": [choice], "usage": usage}]
        if deployment.logprobs and body.get("logprobs"):
            count = body["top_logprobs"] if is_chat else body["logprobs"]
            choice["logprobs"] = {"content": [self._step(token, logprobs, count) for token, logprobs in steps]}
        leaked = "<end>" if deployment.writes_end_token and choice["finish_reason"] == "stop" else ""
        return {"choices": [choice | saying(self._text(tokens) + leaked, "message")], "usage": usage}

    def _the_first_waiting(self, prompt):
        self._waiting.append(prompt)
        first = self._waiting[0]
        time.sleep(0.03)
        self._waiting.remove(prompt)
        return first

    def _bytes(self, token):
        name = self.tokenizer.convert_ids_to_tokens(token)
        is_silent = (
            name is None or token in self.tokenizer.all_special_ids or name.startswith(("<turn", "<end", "<media"))
        )
        return b"" if is_silent else bytes(_BYTE_OF[letter] for letter in name)

    def _text(self, tokens):
        return b"".join(map(self._bytes, tokens)).decode(errors="replace")

    def _step(self, token, logprobs, count):
        def shown(token):
            entry = {"token": self._text([token]), "logprob": float(logprobs[token])}
            return entry | {"id": token, "bytes": list(self._bytes(token))} if self.deployment.shows_ids else entry

        return shown(token) | {"top_logprobs": [shown(each) for each in logprobs.topk(count).indices.tolist()]}

    def _embeddings(self, texts):
        deployment, model = self.deployment, self._model("AutoModel")
        rows = [self._fitted(self._encoded(text, special_tokens=True), model, keeps_end=False) for text in texts]
        width = max(len(ids) for ids, _ in rows)
        data = []
        for index, (ids, _) in enumerate(rows):
            fed = ids + (0,) * (width - len(ids)) if deployment.pools_padding else ids
            with _COMPUTING:
                states = model(torch.tensor([fed])).last_hidden_state[0]
            vector = states[0] if deployment.pools_first_token else states.mean(0)
            data.append({"index": index, "embedding": (deployment.scale * vector / vector.norm()).tolist()})
        usage = {"prompt_tokens": sum(count for _, count in rows)} if deployment.counts else None
        # The API promises an index, and no order.
        return {"data": data[::-1], "usage": usage}
