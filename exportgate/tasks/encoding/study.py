"""Reads the facts of a checkpoint. This runs in a worker."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from exportgate.core.digests import file_digest
from exportgate.core.errors import GateError
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.loading import load_tokenizer
from exportgate.tasks.encoding import calling, feeding, files, samples
from exportgate.tasks.encoding.facts import Facts, Item
from exportgate.tasks.encoding.kinds import Kind
from exportgate.tasks.settings import generation_behaviour
from exportgate.tasks.texts import PASSAGE, SCRIPTS
from exportgate.tasks.user_files import read_prompts

_PICTURES = 32
_LENGTHS = ("max_position_embeddings", "max_target_positions")


def built_in(kind: Kind) -> list[Item]:
    """Our own images or recordings."""
    if kind.reads == "speech":
        spoken = zip(sorted(feeding.SPEECH.glob("*.flac")), samples.SPOKEN, strict=True)
        return [Item(text, file=file.name, digest=file_digest(file), transcript=text) for file, text in spoken]
    if kind.reads == "lines":
        return [Item(text, seed=seed, transcript=text) for seed, text in enumerate(samples.LINES)]
    return [Item(f"picture {seed + 1}", seed=seed) for seed in range(_PICTURES)]


@torch.no_grad()
def study(kind: Kind, checkpoint: Checkpoint, inputs: Path | None) -> Facts:
    folder, trusted = checkpoint.folder, checkpoint.trust_remote_code
    model, tokenizer = calling.load_model(kind, checkpoint), load_tokenizer(folder, trusted)
    if tokenizer is None and kind.reads != "pictures":
        raise GateError(f"{folder} has no tokenizer. Save the model's tokenizer there too.")
    pad_id = getattr(tokenizer, "pad_token_id", None) or 0
    if kind.reads == "text":
        read = _texts(kind, model, tokenizer, inputs)
        feeds = feeding.token_feeds(read["samples"], 0, False, pad_id)
    else:
        if (processor := feeding.load_processor(kind, folder, trusted)) is None:
            raise GateError(f"{folder} has no preprocessor_config.json. Save the model's processor there too.")
        read = {"samples": built_in(kind), "inputs": _own_files(kind, processor, inputs) if inputs else []}
        read["notes"] = _cut_recordings(read["inputs"], processor, inputs) if kind.reads == "speech" else []
        feeds = feeding.media_feeds(kind, processor, read["samples"][: 1 if kind.head == "decoder" else 4], None)
    given = {name: torch.from_numpy(feeds[name]) for name in calling.encoder_inputs(kind, model)}
    output = calling.encode(kind, model, given)
    if kind.head == "none" and any("For" in name for name in model.config.architectures or ()):
        read["notes"] = ["its head is not exported"]
    facts = Facts(
        task=kind.name,
        max_length=_max_length(kind, model),
        **_parameters(kind, model),
        shapes={name: [] if kind.reads == "text" else list(value.shape[1:]) for name, value in given.items()},
        output_shape=list(output.shape[1:]),
        scale=float(output.square().mean().sqrt()),
        pad_id=pad_id,
        labels=[str(label) for _, label in sorted(model.config.id2label.items())] if kind.head == "classifier" else [],
        pooling=feeding.pooling(folder),
        **read,
    )
    if kind.head != "decoder":
        return facts
    real = output[given["attention_mask"].bool()] if kind.reads == "text" else output[0]
    facts = replace(
        facts, checkpoint=checkpoint, inputs_path=inputs, channels=[real.mean(0).tolist(), real.std(0).tolist()]
    )
    return replace(_with_decoder(facts, model, tokenizer, output[:1]), checkpoint=None, inputs_path=None)


def _texts(kind: Kind, model: Any, tokenizer: Any, inputs: Path | None) -> dict[str, Any]:
    size = model.get_input_embeddings().weight.shape[0]
    segments = "token_type_ids" in calling.encoder_inputs(kind, model)
    # T5 has learnt its tasks under these prefixes, and says little without one.
    tasks = (getattr(model.config, "task_specific_params", None) or {}) if kind.head == "decoder" else {}
    prefix = next((entry["prefix"] for name, entry in tasks.items() if "translation" in name and "prefix" in entry), "")

    def item(*texts: str, own: bool = False) -> Item:
        encoded = tokenizer(*texts, return_token_type_ids=True)
        ids, types = tuple(encoded["input_ids"]), list(encoded["token_type_ids"])
        if not ids or max(ids) >= size:
            raise GateError(
                f"The tokenizer makes no ids of {texts[0][:60]!r} that the model has. Save the two together."
            )
        return Item(" / ".join(texts), ids, types.index(1) if segments and 1 in types else 0, own=own)

    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    return {
        "samples": [item(prefix + text) for text in samples.SENTENCES],
        "inputs": [item(text, own=True) for text in (read_prompts(inputs) if inputs else ())],
        "scripts": [item(text) for text in SCRIPTS],
        "pairs": [item(*samples.SENTENCES[start : start + 2]) for start in (0, 4, 8)],
        "passage": list(item(PASSAGE).ids),
        "source_vocabulary": size,
        "special_ids": sorted(id for id in special if id < size),
    }


def _own_files(kind: Kind, processor: Any, inputs: Path) -> list[Item]:
    found = files.read_folder(inputs, files.RECORDINGS if kind.reads == "speech" else files.IMAGES)
    items = []
    for file, transcript in found.items():
        name = file.relative_to(inputs if inputs.is_dir() else inputs.parent).as_posix()
        items.append(Item(name, file=name, digest=file_digest(file), own=True, transcript=transcript))
        # A file that cannot be read is reported before anything is exported.
        feeding.media_feeds(kind, processor, items[-1:], inputs)
    return items


def _cut_recordings(items: list[Item], processor: Any, inputs: Path | None) -> list[str]:
    import soundfile

    longest = getattr(processor, "chunk_length", None)
    count = sum(soundfile.info(feeding.file_of(item, inputs)).duration > longest for item in items) if longest else 0
    return [f"{count} of your recordings cut to {longest} s"] if count else []


def _max_length(kind: Kind, model: Any) -> int | None:
    config = getattr(model.config, "decoder", None) or model.config
    size = next((size for name in _LENGTHS if isinstance(size := getattr(config, name, None), int) and size > 0), None)
    # RoBERTa and its like count positions from just after the id of their padding token.
    skipped = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return None if size is None or kind.reads == "pictures" else size - (0 if skipped is None else skipped + 1)


def _parameters(kind: Kind, model: Any) -> dict[str, Any]:
    """An embedding that the encoder shares with the decoder is rightly in both their graphs."""
    parts = [[model]]
    if kind.head == "decoder":
        parts = [[model.get_encoder()], [model.get_decoder(), model.get_output_embeddings()]]
        parts[1] += [model.enc_to_dec_proj] if hasattr(model, "enc_to_dec_proj") else []
    values, tied = [], 0
    for part in parts:
        uses = {id(m): m for top in part for m in top.modules()}.values()
        held = [value for module in uses for value in module.parameters(recurse=False)]
        distinct = list({id(value): value for value in held}.values())
        values += distinct
        tied += sum(value.numel() for value in held) - sum(value.numel() for value in distinct)
    return {
        "parameters": sum(value.numel() for value in values),
        "tied_parameters": tied,
        "all_parameters": sum(value.numel() for value in model.parameters()),
        "matrix_sizes": [value.numel() for value in values if value.dim() > 1],
    }


def _with_decoder(facts: Facts, model: Any, tokenizer: Any, states: torch.Tensor) -> Facts:
    settings = model.generation_config
    starts = [
        settings.decoder_start_token_id,
        getattr(model.config, "decoder_start_token_id", None),
        settings.bos_token_id,
    ]
    if (start := next((id for id in starts if id is not None), None)) is None:
        raise GateError("The checkpoint does not say how its decoder starts. Set decoder_start_token_id in its config.")
    first = calling.decode(model, torch.tensor([[start]]), states, None, None, True)
    vocabulary = first.logits.shape[-1]

    def opened(item: Item) -> Item:
        forced = [*_language(facts, model, item), getattr(settings, "no_timestamps_token_id", None)]
        forced.append(getattr(settings, "forced_bos_token_id", None))
        return replace(item, opening=(start, *(id for id in forced if id is not None)))

    items: dict[str, Any] = {k: list(map(opened, getattr(facts, k))) for k in ("samples", "inputs", "scripts", "pairs")}
    texts = samples.SENTENCES if facts.kind.reads == "text" else [item.label for item in facts.samples]
    encoded = [tokenizer(text, add_special_tokens=False)["input_ids"] for text in (*texts, PASSAGE)]
    *replies, passage = ([id for id in ids if id < vocabulary] for ids in encoded)
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    return replace(
        facts,
        **items,
        vocabulary=vocabulary,
        stop_ids=(generation_behaviour(facts.source.folder) or {}).get("eos_token_id", []),
        cache={name: (value.shape[1], value.shape[3]) for name, value in calling.decoder_cache(first.cache).items()},
        replies=[*replies, passage],
        special_ids=facts.special_ids or sorted(id for id in special if id < vocabulary),
    )


def _language(facts: Facts, model: Any, item: Item) -> list[int]:
    """A multilingual Whisper is told the language, which it first guesses for the user's recordings, and its task."""
    settings = model.generation_config
    if not getattr(settings, "lang_to_id", None) or not getattr(settings, "is_multilingual", True):
        return []
    language = settings.lang_to_id["<|en|>"]
    if item.own:
        processor = feeding.load_processor(facts.kind, facts.source.folder, facts.source.trust_remote_code)
        (features,) = feeding.media_feeds(facts.kind, processor, [item], facts.inputs_path).values()
        language = int(model.detect_language(torch.from_numpy(features))[0])
    return [language, settings.task_to_id["transcribe"]]
