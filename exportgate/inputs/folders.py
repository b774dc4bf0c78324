"""A user's folder of images or recordings, with what is said of each."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from exportgate.core.errors import GateError
from exportgate.core.files import read_text
from exportgate.core.private import private
from exportgate.inputs.rows import Row, read_rows, require_few, unused

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jfif", ".pgm", ".ppm")
RECORDINGS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
FILE = ("file_name", "file", "filename", "path")
_TRANSCRIPT, _LABEL = ("text", "transcript", "transcription"), ("label",)
_TABLES = ("metadata.csv", "metadata.jsonl", "transcripts.csv", "transcripts.jsonl")
_LITTER = (".", "__MACOSX")
Says = Literal["transcript", "label"] | None


def visible_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The file itself, or those under a folder, without what file managers and archivers leave there.

    Then what cannot be followed: broken links, closed folders, and links to a folder that is read already.
    """
    if path.is_file():
        return [path], []
    files, others, roots = list[Path](), list[Path](), [path.resolve()]
    for top, folders, names in os.walk(
        path, onerror=lambda error: others.append(Path(error.filename)), followlinks=True
    ):
        folders[:] = sorted(name for name in folders if not name.startswith(_LITTER))
        for link in [folder for name in folders if (folder := Path(top, name)).is_symlink()]:
            if any(link.resolve().is_relative_to(root) or root.is_relative_to(link.resolve()) for root in roots):
                folders.remove(link.name)
                others.append(link)
            else:
                roots.append(link.resolve())
        for file in (Path(top, name) for name in names if not name.startswith(_LITTER)):
            (files if file.is_file() else others).append(file)
        # A transcript may lie beside each input.
        require_few(len(files) // 2, path)
    return sorted(files), sorted(others)


def tables_in(path: Path) -> list[Path]:
    return [file for file in visible_files(path)[0] if file.name.lower() in _TABLES]


def read_folder(
    path: Path, suffixes: Collection[str], says: Says = "transcript", beside: Collection[str] = ()
) -> tuple[dict[Path, str | None], tuple[str, ...]]:
    """Files with their transcripts or labels, and notes. The task itself reads the files that are named `beside`."""
    present, others = visible_files(path)
    found: dict[Path, str | None] = dict.fromkeys(file for file in present if file.suffix.lower() in suffixes)
    if not found:
        raise GateError(f"{path} holds no {', '.join(suffixes)} files. Give a folder that does, or remove `inputs`.")
    require_few(len(found), path)
    tables, names, notes = tables_in(path), _Names((*present, *others)), list[str]()
    said: dict[Path, Row] = {}
    for table in tables:
        for row in (rows := read_rows(table)):
            if not (file := names.find(table.parent / (name := row.take(FILE)).strip().replace("\\", "/"))):
                raise row.error(f"{no_such_file(name)}. Correct the name, or remove the row.")
            if (text := _said(row, says)) is not None and file in found:
                if (first := said.setdefault(file, row)) is not row and found[file] != text:
                    raise row.error(f"{name!r} has another {says} in {first.path.name}, line {first.line}. Remove one.")
                found[file] = text
        notes += unused(rows)
    texts = dict(_transcripts(list(found), present)) if says == "transcript" else {}
    texts = {file: text for file, text in texts.items() if file not in said}
    found |= {file: read_text(text).strip() for file, text in texts.items()}
    used = {*found, *tables, *texts.values(), *(f for f in present if f.parent == path and f.name.lower() in beside)}
    notes += left_out([file for file in (*present, *others) if file not in used], path)
    return found, tuple(dict.fromkeys(notes))


def no_such_file(name: str) -> str:
    """Return the words for a row that names a missing file. With its columns swapped, the name is the user's text."""
    quoted = repr(name[:80])
    is_file_name = name.lower().endswith((*IMAGES, *RECORDINGS))
    return f"there is no file {quoted if is_file_name else private(quoted, instead='of that name')}"


def left_out(files: Sequence[Path], home: Path) -> Iterator[str]:
    """A note that counts them, and names one of each of the first few kinds."""
    kinds = {file.suffix.lower(): file.relative_to(home).as_posix() for file in reversed(files)}
    if examples := sorted(kinds.values())[:5]:
        more = ", ..." * (len(files) > len(examples))
        yield f"{len(files)} file{'s' * (len(files) > 1)} among your inputs left out: {', '.join(examples)}{more}"


def _said(row: Row, says: Says) -> str | None:
    if says == "transcript" and (row.key(_TRANSCRIPT) or not row.key(_LABEL)):
        return row.take(_TRANSCRIPT).strip()
    if says == "label" and (key := row.key(_LABEL)) and type(label := row.values[key]) in (str, int):
        row.used.add(key)
        return row.checked(str(label)).strip() or None
    return None


def _transcripts(files: Sequence[Path], present: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Each file's own: a.txt, or else a.gt.txt as Tesseract has it, or a.png.txt."""
    texts = {file.with_suffix(""): file for file in present if file.suffix.lower() == ".txt"}
    stems = {file.with_suffix("") for file in files}
    # One that has a file of exactly its name is no other's.
    spare = _Names(stem for stem in texts if Path(re.sub(r"\.gt$", "", str(stem))) not in stems)
    for file in files:
        wanted = (stem := file.with_suffix(""), Path(f"{stem}.gt"), file)
        if name := next((name for name in wanted if name in texts), None) or next(
            filter(None, map(spare.find, wanted)), None
        ):
            yield file, texts[name]


class _Names:
    """Finds a path as macOS would, in any case and either form of an accent, unless that leaves a choice."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._folded: dict[str, list[Path]] = {}
        for path in paths:
            self._folded.setdefault(_composed(path).casefold(), []).append(path)

    def find(self, path: Path) -> Path | None:
        alike = self._folded.get(_composed(path).casefold(), [])
        closest = [each for each in alike if _composed(each) == _composed(path)] or alike
        return path if path in alike else closest[0] if len(closest) == 1 else None


def _composed(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path))
