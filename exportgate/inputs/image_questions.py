"""A user's questions about images: rows that name images, or a folder of images with a question beside each."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from exportgate.core.errors import GateError
from exportgate.core.private import private
from exportgate.inputs.folders import IMAGE_SUFFIXES, left_out_notes, list_files, no_such_file, read_folder
from exportgate.inputs.rows import (
    FILE_FIELDS,
    QUERY_FIELDS,
    TEXT_FIELDS,
    Row,
    has_fields,
    read_rows,
    refuse_too_many,
    unused_field_notes,
)

_IMAGE_FIELDS = ("image", "images", "image_path", "file_names", *FILE_FIELDS)
_QUESTION_FIELDS = (*TEXT_FIELDS, *QUERY_FIELDS)
_DEFAULT_QUESTION = "Describe this image."
# Anything longer is taken for an image's data, in base64.
_LONGEST_PATH = 1000
_PATH_ADVICE = "Give the path of a file, from the folder that the table is in."


class ImageQuestion(NamedTuple):
    """A question about any number of images."""

    # Their paths from the folder that `inputs` is, or is in.
    images: tuple[str, ...]
    question: str
    origin: str


def is_plain_text(path: Path) -> bool:
    """Return whether a path is a file that neither is an image nor has rows that could name one."""
    return path.is_file() and not has_fields(path) and path.suffix.lower() not in IMAGE_SUFFIXES


def read_image_questions(path: Path) -> tuple[list[ImageQuestion], tuple[str, ...]]:
    """Return the questions in a file of rows or in a folder, and then notes of what was left out."""
    folder = path if path.is_dir() else path.parent
    if tables := _tables_of(path):
        return _read_tables(tables, path, folder)
    images = read_folder(path, IMAGE_SUFFIXES)
    questions = []
    for file in images.files:
        question = images.transcripts.get(file)
        name = file.relative_to(folder).as_posix()
        questions.append(ImageQuestion((name,), question or _DEFAULT_QUESTION, origin=name))
    return questions, images.notes


def named_images(path: Path) -> dict[str, Path]:
    """Return the images that rows name, by those names. What is wrong with a row is reported when it is read."""
    images = {}
    with suppress(GateError):
        for table in _tables_of(path):
            for row in read_rows(table):
                with suppress(GateError):
                    for name in _image_names(row):
                        images[name] = table.parent / name
    return images


def _tables_of(path: Path) -> list[Path]:
    """Return the files whose rows may name images: the path itself if it has rows, or else its metadata files."""
    return [path] if has_fields(path) else list_files(path).metadata_files


def _read_tables(tables: Sequence[Path], path: Path, folder: Path) -> tuple[list[ImageQuestion], tuple[str, ...]]:
    """Return the tables' questions, and notes. `path` is the user's `inputs`, and `folder` is that or its parent."""
    questions = []
    notes: list[str] = []
    for table in tables:
        rows = read_rows(table)
        refuse_too_many(len(rows), table)
        for row in rows:
            if question := _question_in(row, folder):
                questions.append(question)
        notes += unused_field_notes(rows)
    if not questions:
        raise GateError(f'{tables[0]} holds no inputs. Write {{"image": "cat.jpg", "text": "What is this?"}}.')

    used = {*tables, *(path / name for question in questions for name in question.images)}
    notes += left_out_notes([file for file in list_files(path).everything if file not in used], path)
    return questions, tuple(notes)


def _question_in(row: Row, folder: Path) -> ImageQuestion | None:
    """Return what a row asks, or None if it has neither images nor text."""
    subfolder = row.path.parent.relative_to(folder)
    images = tuple((subfolder / name).as_posix() for name in _image_names(row))
    # Only a row with images may do without the field for a question.
    if images and row.get(_QUESTION_FIELDS) is None:
        return ImageQuestion(images, _DEFAULT_QUESTION, row.origin)
    text = row.take(_QUESTION_FIELDS).strip()
    if not images and not text:
        return None
    return ImageQuestion(images, text or _DEFAULT_QUESTION, row.origin)


def _image_names(row: Row) -> Iterator[str]:
    """Yield the paths of a row's images from the folder of its file, as the disk spells them."""
    if key := row.key(_IMAGE_FIELDS):
        row.used.add(key)
    value = row.get(_IMAGE_FIELDS) or []
    for name in value if isinstance(value, list) else [value]:
        if not isinstance(name, str):
            raise row.error('an image is not a path. Write {"image": "cat.jpg"}.')
        if name.startswith("data:") or len(name) > _LONGEST_PATH:
            start = private(f"{name[:30]!r}...", instead="this")
            raise row.error(f"{start} is an image's data, or too long to be a path. Save the image. {_PATH_ADVICE}")
        if name.strip():
            yield _spelling_on_disk(row, name.strip().replace("\\", "/"))


def _spelling_on_disk(row: Row, name: str) -> str:
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        # Path.is_file raises for a name that is too long.
        if os.path.isfile(row.path.parent / spelling):  # noqa: PTH113
            return spelling
    raise row.error(f"{no_such_file(name)}. {_PATH_ADVICE}")
