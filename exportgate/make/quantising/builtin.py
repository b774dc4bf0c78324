"""The inputs that calibrate where the user gives none, written as the files that a user would give."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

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
# No image that judges is drawn from a seed this high.
_FIRST_SEED = 50_000
_IMAGES = 64
_ASKED = ("Describe this image.", "Which colours do you see?", "What shapes are there?")
_LABELS = ("a lantern", "a river", "a striped scarf", "a map", "a teapot", "a balloon", "a brick wall", "a leaf")


def builtin_inputs(source: SourceModel, folder: Path, most: int) -> tuple[Path, list[str]]:
    """What to give as `calibration`, and each text's kind. Whatever has to be made is put in the `folder`."""
    modality = source.task.modality
    if isinstance(modality, Speech):
        return calibration_recordings.FOLDER, []
    if isinstance(modality, Media):
        _draw(folder, isinstance(modality, PrintedLines), most)
        return folder, []
    rows = _passages(source) if isinstance(modality, Prompts) else _sentences(source)
    if isinstance(modality, Chats):
        rows = _mixed([list(_questions(folder)), rows])
    kinds = [str(row.pop("kind", "")) for row in rows]
    (file := folder / "inputs.jsonl").write_text("\n".join(map(json.dumps, rows[:most])), encoding="utf-8")
    return file, kinds


def _mixed(kinds: Sequence[Sequence[T]]) -> list[T]:
    """In threes of one kind, so that any beginning has each kind, and so does every third."""
    threes = [(n / len(kind), kind[n : n + 3]) for kind in kinds for n in range(0, len(kind), 3)]
    return [each for _, three in sorted(threes, key=lambda pair: pair[0]) for each in three]


def _passages(source: SourceModel) -> list[dict[str, object]]:
    from exportgate.sources.pretrained import load_tokenizer

    tokenizer = load_tokenizer(source.checkpoint.folder, source.checkpoint.trust_remote_code)

    def written(turns: Sequence[str]) -> str:
        chat = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
        # A template is a program, and may raise anything. A question about images is put in one as it is read.
        with suppress(Exception):
            if not source.facts.vision:
                opening = tokenizer.decode(tokenizer("")["input_ids"][:1])
                return str(tokenizer.apply_chat_template(chat, tokenize=False)).removeprefix(opening)
        return "\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in chat)

    kinds = {"technical": TECHNICAL, "chat": map(written, DIALOGUES), "code": CODE, "prose": EVERYDAY}
    return _mixed(
        [[{"text": t, "kind": kind} for t in each] for kind, each in (kinds | {"scripts": LANGUAGES}).items()]
    )


def _sentences(source: SourceModel) -> list[dict[str, object]]:
    samples, passages = source.facts.samples, [_split(text) for text in _mixed([EVERYDAY, TECHNICAL])]
    asked = [(turns[0], " ".join(turns[1::2])) for turns in DIALOGUES]
    asked += [(" ".join(first.split()[:8]), " ".join(rest[:2])) for first, *rest in passages]
    if isinstance(samples.builtin[0], QuestionItem):
        return [{"text": query, "text_pair": answer} for query, answer in asked]
    # Each query has the passage that answers it, and two that do not.
    pairs: list[dict[str, object]] = [
        {"text": query, "text_pair": [asked[(n + step) % len(asked)][1] for step in (0, 7, 19)]}
        for n, (query, _) in enumerate(asked)
    ]
    if isinstance(samples.builtin[0], TextPairItem):
        return pairs
    # T5 says little without the prefix of a task.
    label, first = samples.builtin[0].label, texts.SENTENCES[0]
    prefix = label.removesuffix(first) if label.endswith(first) else ""
    sentences = [*(each for passage in passages for each in passage), *(turns[0] for turns in DIALOGUES)]
    alone = _mixed([sentences, LANGUAGES[:9], [" ".join(passage) for passage in passages[:9]], CODE[:3]])
    return _mixed([[{"text": prefix + text} for text in dict.fromkeys(alone)], pairs[:18] if samples.ranked else []])


def _split(text: str) -> list[str]:
    return [each for each in re.split(r"(?<=[.?!]) (?=[A-Z])|\n+", text) if len(each) > 20]


def _draw(folder: Path, printed: bool, most: int) -> None:
    from exportgate.tasks.modalities.image_files import draw_image, render_line

    words = " ".join([*SPOKEN, *EVERYDAY[1:4]]).encode("ascii", "ignore").decode().split()
    for number in range(min(most, _IMAGES)):
        line, seed = " ".join(words[6 * number :][: 3 + number % 4]), _FIRST_SEED + number
        (render_line(line, seed) if printed else draw_image(seed)).save(folder / f"{number:02}.bmp")
    (folder / "labels.txt").write_text("\n".join(_LABELS), encoding="utf-8")


def _questions(folder: Path) -> Iterator[dict[str, object]]:
    """Narrow images, of which a processor makes few tiles."""
    from exportgate.tasks.modalities.image_files import draw_image

    for number, question in enumerate(_ASKED * 2):
        draw_image(_FIRST_SEED + number).resize((84, 360) if number % 2 else (360, 84)).save(folder / f"{number}.bmp")
        yield {"image": f"{number}.bmp", "text": question, "kind": "pictures"}
