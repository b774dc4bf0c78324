"""Keeps the user's inputs and absolute paths out of the files that people publish.

The terminal and index.html may quote an input. summary.md, the JUnit file, a baseline and an artifact's folder may
not. A message is written once, with its quotations marked by `private`, and is then shown in either way:

    message = f"It differs on prompts.txt, line 3{private(' (Where is my parcel?)')}."
    in_full(message)  # It differs on prompts.txt, line 3 (Where is my parcel?).
    in_public(message)  # It differs on prompts.txt, line 3.
"""

import os
import re
from pathlib import Path

# Unicode reserves these noncharacters for a program's own use, so they are in nobody's text.
_OPEN = "\ufdd0"
_OR = "\ufdd1"
_CLOSE = "\ufdd2"
# A message may have been cut short inside a quotation.
_QUOTATION = re.compile(f"{_OPEN}(?P<text>[^{_OR}]*)(?:{_OR}(?P<instead>[^{_CLOSE}]*){_CLOSE}?)?")
# How many characters of an input a message quotes.
_QUOTED_LENGTH = 40

# A character that may be part of the name of a file or folder.
_IN_NAME = r"""[^\s/'"`,;()<>\[\]]"""
# A folder's name may have spaces in it, as "Jane Doe" has.
_FOLDER = rf"/{_IN_NAME}+(?: {_IN_NAME}+){{0,2}}"
# All of an absolute path but its last part.
_FOLDERS_OF_A_PATH = re.compile(rf"(?:file://|(?<![\w./~)\]<-]))(?:{_FOLDER})+(?=/{_IN_NAME})")


def private(text: str, instead: str = "") -> str:
    """Mark a part of a message as the user's own. Published files have `instead` in its place."""
    return f"{_OPEN}{in_full(text)}{_OR}{instead}{_CLOSE}"


def name_input(text: str, origin: str) -> str:
    """Return how a message refers to an input: by its first words, and if it is the user's, by where it is from."""
    start = text[:_QUOTED_LENGTH]
    if not origin:
        return repr(start)
    if origin == text:
        return repr(origin)
    return origin + private(f" ({start!r})")


def in_full(message: str) -> str:
    """Return a message with its quotations."""
    return _QUOTATION.sub(lambda match: match["text"], message)


def in_public(message: str, home: Path | None = None) -> str:
    """Return a message with no quotation and no absolute path.

    A path under `home` becomes relative to it. Any other keeps its last part alone, as in ".../model.onnx".
    """
    text = _QUOTATION.sub(lambda match: match["instead"] or "", message)
    if home and home.name:
        text = re.sub(rf"(?<![\w./~-]){re.escape(str(home))}/", "", text)
    return _FOLDERS_OF_A_PATH.sub("...", text)


def public_path(path: str | Path, home: Path | None = None) -> str:
    """Return a path as a published file may have it. A relative path or a hub id stays as it is."""
    if not Path(path).is_absolute():
        return str(path)
    if home and home.name and Path(path).is_relative_to(home):
        return os.path.relpath(path, home)
    return f".../{Path(path).name}"
