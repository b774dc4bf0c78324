"""Holds the second copies of a folder's settings against the source.

transformers prefers tokenizer.json, chat_template.jinja and processor_config.json, and ignores the files that say the
same beside them. Other engines read just those, so a stale one breaks them while transformers is right.
"""

import copy
import filecmp
import xml.etree.ElementTree as ElementTree
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from exportgate.audit.settings.behaviour import AnyOf, compare
from exportgate.audit.settings.chat import chat_behaviour
from exportgate.audit.settings.exempt import without_exempt
from exportgate.audit.settings.tokenizer_json import merges_of
from exportgate.core.errors import GateError
from exportgate.core.findings import Findings
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import read_json

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


def compare_second_copies(folder: Path, source: Checkpoint, generates: bool) -> dict[str, Findings]:
    """Return what differs from the source in each such file, by the file's name.

    A file that is the source's own, byte for byte, is left out. Templates count only for a model that `generates`.
    """
    from exportgate.sources.pretrained import load_tokenizer

    findings = {}
    readers = {**_VOCABULARY_READERS, **(_GENERATION_READERS if generates else {})}
    for name, reader in readers.items():
        is_the_only_copy = name in _VOCABULARY_READERS and not (folder / "tokenizer.json").is_file()
        if is_the_only_copy or not _is_its_own(folder / name, source.folder / name):
            continue
        tokenizer = load_tokenizer(source.folder, source.trust_remote_code)
        if tokenizer is not None:
            findings[name] = reader(folder / name, tokenizer)

    name = "preprocessor_config.json"
    if (folder / "processor_config.json").is_file() and _is_its_own(folder / name, source.folder / name):
        findings[name] = _preprocessor_config(folder / name)
    return findings


def _is_its_own(file: Path, of_source: Path) -> bool:
    """Return whether a file is there, and is no copy of the source's."""
    return file.is_file() and not (of_source.is_file() and filecmp.cmp(file, of_source, shallow=False))


# Vocabularies.


def _vocab_txt(file: Path, tokenizer: Any) -> Findings:
    tokens = _lines(file)
    return _same_ids({token: index for index, token in enumerate(tokens)}, tokenizer)


def _vocab_json(file: Path, tokenizer: Any) -> Findings:
    return _same_ids(read_json(file) or {}, tokenizer)


def _same_ids(listed: Mapping[str, int], tokenizer: Any) -> Findings:
    """Return whether a file has each of the source's tokens with its id. Added tokens are kept in another file."""
    added = tokenizer.get_added_vocab()
    wanted = {token: index for token, index in tokenizer.get_vocab().items() if token in listed or token not in added}
    found = {token: listed.get(token) for token in wanted}
    return compare({"the vocabulary": found}, {"the vocabulary": wanted})


def _merges_txt(file: Path, tokenizer: Any) -> Findings:
    wanted = merges_of(tokenizer)
    if not wanted:
        return Findings(0)
    found = [line for line in _lines(file) if line and not line.startswith("#version")]
    return compare({"the list of merges": found}, {"the list of merges": wanted})


def _lines(file: Path) -> list[str]:
    # splitlines would also break at characters that a token may hold.
    return file.read_text(encoding="utf-8", errors="replace").removesuffix("\n").split("\n")


# Special tokens and templates.


def _special_tokens_map(file: Path, tokenizer: Any) -> Findings:
    stated = read_json(file) or {}
    found = {}
    wanted = {}
    for role in _ROLES:
        token = getattr(tokenizer, role, None)
        if token is not None and role in stated:
            found[role] = stated[role].get("content") if isinstance(stated[role], dict) else stated[role]
            wanted[role] = token
    return compare(found, wanted)


def _template_in_json(file: Path, tokenizer: Any) -> Findings:
    """Return how the `chat_template` in a JSON file renders, if chat_template.jinja hides it from transformers."""
    if not file.with_name("chat_template.jinja").is_file():
        return Findings(0)
    return _renders_alike((read_json(file) or {}).get("chat_template"), tokenizer)


def _renders_alike(template: object, tokenizer: Any) -> Findings:
    """Return whether a template renders as the source's default one does."""
    if not isinstance(template, str) or not isinstance(tokenizer.chat_template, str):
        return Findings(0)
    if template == tokenizer.chat_template:
        return Findings(1)
    with_template = copy.copy(tokenizer)
    with_template.chat_template = template
    return compare({"chat": chat_behaviour(with_template, tokenizer)}, {"chat": chat_behaviour(tokenizer, tokenizer)})


def _openvino_tokenizer(file: Path, tokenizer: Any) -> Findings:
    """Return how the special ids and the template that OpenVINO GenAI reads in a tokenizer's graph differ."""
    try:
        stated = dict(_runtime_info(file))
    except ElementTree.ParseError as error:
        raise GateError(f"{file} is not valid XML ({error}). Convert the tokenizer again.") from None
    found: dict[str, object] = {}
    wanted: dict[str, object] = {}
    for role in ("bos_token_id", "eos_token_id"):
        token_id = getattr(tokenizer, role)
        if token_id is not None and role in stated:
            found[role] = stated[role]
            wanted[role] = AnyOf(token_id, (str(token_id),))
    ids = compare(found, wanted)
    chat = _renders_alike(stated.get("chat_template"), tokenizer)
    return Findings(ids.compared + chat.compared, [*ids.problems, *chat.problems])


def _runtime_info(file: Path) -> Iterator[tuple[str, str]]:
    for element in ElementTree.parse(file).findall("rt_info/*"):
        if value := element.get("value"):
            yield element.tag, value


# Processors.


def _preprocessor_config(file: Path) -> Findings:
    """Return how it differs from its section in processor_config.json, which is itself held against the source."""
    newer = read_json(file.with_name("processor_config.json")) or {}
    section = without_exempt(newer.get("image_processor") or newer.get("feature_extractor") or {})
    stated = read_json(file) or {}
    # Releases of transformers spell the classes differently.
    shared = [key for key in section if key in stated and not key.endswith("_type")]
    return compare({key: stated[key] for key in shared}, {key: section[key] for key in shared})


_Reader = Callable[[Path, Any], Findings]

_VOCABULARY_READERS: Mapping[str, _Reader] = {
    "vocab.txt": _vocab_txt,
    "vocab.json": _vocab_json,
    "merges.txt": _merges_txt,
    "special_tokens_map.json": _special_tokens_map,
}
_GENERATION_READERS: Mapping[str, _Reader] = {
    "tokenizer_config.json": _template_in_json,
    "openvino_tokenizer.xml": _openvino_tokenizer,
}
