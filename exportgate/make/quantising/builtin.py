"""The inputs that calibrate where the user gives none, written as the files that a user would give."""

import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from exportgate.models.source import SourceModel
from exportgate.pipelines.items import QuestionItem, TextPairItem
from exportgate.samples import calibration_recordings, texts
from exportgate.samples.calibration_texts import CODE, DIALOGUES, EVERYDAY, LANGUAGES, SPOKEN, TECHNICAL
from exportgate.tasks.modalities.audio import Speech
from exportgate.tasks.modalities.chats import Chats
from exportgate.tasks.modalities.images import PrintedLines
from exportgate.tasks.modalities.media import Media
from exportgate.tasks.modalities.prompts import Prompts

T = TypeVar("T")
# The images that the suites check with have lower seeds, so none of them calibrates.
_FIRST_SEED = 50_000
_MOST_IMAGES = 64
_IMAGE_QUESTIONS = ("Describe this image.", "Which colours do you see?", "What shapes are there?")
# Narrow images, of which a processor makes few tiles.
_QUESTION_IMAGE_SIZES = ((360, 84), (84, 360))
_IMAGE_LABELS = ("a lantern", "a river", "a striped scarf", "a map", "a teapot", "a balloon", "a brick wall", "a leaf")
# A printed line has from 3 to 6 words.
_FEWEST_WORDS = 3
_MOST_WORDS = 6
# A query is ranked against its own answer, and against those of the queries that come this much later.
_ANSWER_OFFSETS = (0, 7, 19)
_QUERY_WORDS = 8
# How many queries are ranked by a model that takes single texts too.
_QUERIES_AMONG_TEXTS = 18
# Anything with no more characters than this is no sentence.
_FRAGMENT_LENGTH = 20
# `calibration_inputs.py` holds back every third input. With runs of three of a kind, each kind has its share of those.
_RUN_LENGTH = 3
# How many of each of these kinds there are among an encoder's English sentences.
_WHOLE_PASSAGES = 9
_MULTILINGUAL_TEXTS = 9
_CODE_TEXTS = 3


@dataclass(frozen=True)
class BuiltinInputs:
    """Calibration inputs on disk."""

    # The file or folder to give as `calibration`.
    path: Path
    # For a file of texts, each line's kind.
    kinds: Sequence[str] = ()


@dataclass(frozen=True)
class _Line:
    """One line of a file of inputs."""

    text: str
    # The second text of a pair, or several to be ranked.
    text_pair: str | list[str] | None = None
    # The name of an image's file.
    image: str | None = None
    kind: str = ""

    def to_json(self) -> str:
        fields = {"image": self.image, "text": self.text, "text_pair": self.text_pair}
        return json.dumps({name: value for name, value in fields.items() if value is not None})


def write_builtin_inputs(source: SourceModel, folder: Path, most: int) -> BuiltinInputs:
    """Write up to `most` inputs of the model's modality into `folder`. Recordings are read where they lie."""
    modality = source.task.modality
    if isinstance(modality, Speech):
        return BuiltinInputs(calibration_recordings.FOLDER)
    if isinstance(modality, Media):
        _write_images(folder, min(most, _MOST_IMAGES), printed=isinstance(modality, PrintedLines))
        return BuiltinInputs(folder)

    lines = _prompt_lines(source) if isinstance(modality, Prompts) else _encoder_lines(source)
    if isinstance(modality, Chats):
        lines = _interleaved([_write_image_questions(folder), lines])
    lines = lines[:most]
    file = folder / "inputs.jsonl"
    file.write_text("\n".join(line.to_json() for line in lines), encoding="utf-8")
    return BuiltinInputs(file, [line.kind for line in lines])


def _interleaved(kinds: Sequence[Sequence[T]]) -> list[T]:
    """Return all the kinds' entries in short runs of one kind, spread so that any beginning has each kind."""
    runs = []
    for entries in kinds:
        for start in range(0, len(entries), _RUN_LENGTH):
            progress = start / len(entries)
            runs.append((progress, entries[start : start + _RUN_LENGTH]))
    runs.sort(key=lambda run: run[0])
    return [entry for _, run in runs for entry in run]


def _prompt_lines(source: SourceModel) -> list[_Line]:
    """Return passages of each kind of text, for a causal model."""
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(source.checkpoint.folder, source.checkpoint.trust_remote_code)
    # A vision-language model's text is put into its chat template when it is read, so it must not be in one already.
    use_template = not source.facts.vision
    passages = {
        "technical": TECHNICAL,
        "chat": [_dialogue_text(turns, tokenizer, use_template) for turns in DIALOGUES],
        "code": CODE,
        "prose": EVERYDAY,
        "scripts": LANGUAGES,
    }
    by_kind = []
    for kind, of_kind in passages.items():
        by_kind.append([_Line(text, kind=kind) for text in of_kind])
    return _interleaved(by_kind)


def _dialogue_text(turns: Sequence[str], tokenizer: Any, use_template: bool) -> str:
    """Return a dialogue as the model's chat template writes it, or else with each turn after its role."""
    roles = itertools.cycle(("user", "assistant"))
    chat = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    if use_template:
        # A template is a program, and may raise anything.
        with suppress(Exception):
            # The tokenizer will add its first token again.
            first_token = tokenizer.decode(tokenizer("")["input_ids"][:1])
            return str(tokenizer.apply_chat_template(chat, tokenize=False)).removeprefix(first_token)
    return "\n".join(f"{message['role'].title()}: {message['content']}" for message in chat)


def _encoder_lines(source: SourceModel) -> list[_Line]:
    """Return texts for an encoder, in the form that its own samples have: questions, ranked pairs or single texts."""
    samples = source.facts.samples
    sample = samples.builtin[0]
    passages = [_sentences_of(text) for text in _interleaved([EVERYDAY, TECHNICAL])]
    answered = _queries_with_answers(passages)
    if isinstance(sample, QuestionItem):
        return [_Line(query, answer) for query, answer in answered]
    if isinstance(sample, TextPairItem):
        return _ranking_lines(answered)

    # T5 says little without the prefix of a task, which its own samples have before our first sentence.
    first_sentence = texts.SENTENCES[0]
    prefix = sample.label.removesuffix(first_sentence) if sample.label.endswith(first_sentence) else ""
    singles = [_Line(prefix + text) for text in _single_texts(passages)]
    if not samples.ranked:
        return singles
    return _interleaved([singles, _ranking_lines(answered)[:_QUERIES_AMONG_TEXTS]])


def _sentences_of(text: str) -> list[str]:
    pieces = re.split(r"(?<=[.?!]) (?=[A-Z])|\n+", text)
    return [piece for piece in pieces if len(piece) > _FRAGMENT_LENGTH]


def _queries_with_answers(passages: Sequence[Sequence[str]]) -> list[tuple[str, str]]:
    """Return each dialogue's first turn with its replies, and each passage's first words with its next sentences."""
    answered = []
    for turns in DIALOGUES:
        answered.append((turns[0], " ".join(turns[1::2])))
    for first_sentence, *later_sentences in passages:
        query = " ".join(first_sentence.split()[:_QUERY_WORDS])
        answered.append((query, " ".join(later_sentences[:2])))
    return answered


def _ranking_lines(answered: Sequence[tuple[str, str]]) -> list[_Line]:
    """Return each query with the passage that answers it, and with two that do not."""
    answers = [answer for _, answer in answered]
    lines = []
    for number, (query, _answer) in enumerate(answered):
        candidates = [answers[(number + offset) % len(answers)] for offset in _ANSWER_OFFSETS]
        lines.append(_Line(query, candidates))
    return lines


def _single_texts(passages: Sequence[Sequence[str]]) -> list[str]:
    """Return distinct texts: mostly English sentences, with a few in other languages, whole passages, and code."""
    sentences = [sentence for passage in passages for sentence in passage]
    sentences += [turns[0] for turns in DIALOGUES]
    whole_passages = [" ".join(passage) for passage in passages[:_WHOLE_PASSAGES]]
    mixed = _interleaved([sentences, LANGUAGES[:_MULTILINGUAL_TEXTS], whole_passages, CODE[:_CODE_TEXTS]])
    return list(dict.fromkeys(mixed))


def _write_images(folder: Path, count: int, printed: bool) -> None:
    """Write images of shapes, or of `printed` lines, and the labels that a zero-shot model matches them against."""
    from exportgate.tasks.modalities.image_files import draw_image, render_line

    words = " ".join([*SPOKEN, *EVERYDAY[1:4]]).encode("ascii", "ignore").decode().split()
    line_lengths = itertools.cycle(range(_FEWEST_WORDS, _MOST_WORDS + 1))
    for number, length in zip(range(count), line_lengths, strict=False):
        seed = _FIRST_SEED + number
        if printed:
            start = _MOST_WORDS * number
            image = render_line(" ".join(words[start : start + length]), seed)
        else:
            image = draw_image(seed)
        image.save(folder / f"{number:02}.bmp")
    (folder / "labels.txt").write_text("\n".join(_IMAGE_LABELS), encoding="utf-8")


def _write_image_questions(folder: Path) -> list[_Line]:
    """Write a few images, and return a question about each."""
    from exportgate.tasks.modalities.image_files import draw_image

    lines = []
    for number, question in enumerate(_IMAGE_QUESTIONS * 2):
        file_name = f"{number}.bmp"
        size = _QUESTION_IMAGE_SIZES[number % 2]
        draw_image(_FIRST_SEED + number).resize(size).save(folder / file_name)
        lines.append(_Line(question, image=file_name, kind="pictures"))
    return lines
