"""A user's folder of images or recordings, with the transcript or the label of each."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from exportgate.core.errors import GateError
from exportgate.core.files import read_text
from exportgate.core.private import private
from exportgate.inputs.class_labels import LABEL_FIELDS
from exportgate.inputs.rows import FILE_FIELDS, Row, read_rows, refuse_too_many, unused_field_notes

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jfif", ".pgm", ".ppm")
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
_TRANSCRIPT_FIELDS = ("text", "transcript", "transcription")
_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "transcripts.csv", "transcripts.jsonl")
# The prefixes of the hidden files and folders that file managers and archivers leave behind.
_HIDDEN_PREFIXES = (".", "__MACOSX")
_MOST_FILES_IN_A_NOTE = 5
# The kind of right answer that may come with each file. None means that the task reads neither.
Annotation = Literal["transcript", "label"] | None


class FolderListing(NamedTuple):
    """What lies under a folder, apart from what is hidden."""

    files: list[Path]
    # Broken links, folders that cannot be opened, and links to a folder that is read already.
    unreadable: list[Path]

    @property
    def everything(self) -> list[Path]:
        """The files, and then what cannot be read."""
        return [*self.files, *self.unreadable]

    @property
    def metadata_files(self) -> list[Path]:
        """The files whose rows say something of the other files."""
        return [file for file in self.files if file.name.lower() in _METADATA_NAMES]


def list_files(path: Path) -> FolderListing:
    """Return the file itself, or all that is under a folder. Links are followed."""
    if path.is_file():
        return FolderListing([path], [])
    files: list[Path] = []
    unreadable: list[Path] = []
    # The trees that are walked. A link into one of them, or to a folder above one, is not followed.
    roots = [path.resolve()]

    def note_error(error: OSError) -> None:
        unreadable.append(Path(error.filename))

    for parent, folder_names, file_names in os.walk(path, onerror=note_error, followlinks=True):
        followed = []
        for folder in _visible(parent, sorted(folder_names)):
            if folder.is_symlink():
                if _overlaps(folder.resolve(), roots):
                    unreadable.append(folder)
                    continue
                roots.append(folder.resolve())
            followed.append(folder.name)
        # os.walk enters only those that are left in its list.
        folder_names[:] = followed
        for file in _visible(parent, file_names):
            if file.is_file():
                files.append(file)
            else:
                unreadable.append(file)
        # Stop early in a huge tree. Half of the files may be transcripts, which are not inputs.
        refuse_too_many(len(files) // 2, path)
    return FolderListing(sorted(files), sorted(unreadable))


def _visible(parent: str, names: Iterable[str]) -> list[Path]:
    return [Path(parent, name) for name in names if not name.startswith(_HIDDEN_PREFIXES)]


def _overlaps(folder: Path, roots: Iterable[Path]) -> bool:
    """Return whether a folder lies in one of the `roots`, or holds one."""
    return any(folder.is_relative_to(root) or root.is_relative_to(folder) for root in roots)


class Folder(NamedTuple):
    """The inputs in a user's folder, with what is said of each."""

    files: list[Path]
    transcripts: dict[Path, str]
    # The row of a metadata file that has a file's label.
    labelled_rows: dict[Path, Row]
    notes: tuple[str, ...]


def read_folder(
    path: Path, suffixes: Collection[str], annotation: Annotation = "transcript", also_read: Collection[str] = ()
) -> Folder:
    """Return the files that have one of the `suffixes`, with their annotations, and notes of what was left out.

    `also_read` names the files at the top of the folder that the caller reads itself, and which get no note.
    """
    listing = list_files(path)
    inputs = [file for file in listing.files if file.suffix.lower() in suffixes]
    if not inputs:
        raise GateError(f"{path} holds no {', '.join(suffixes)} files. Give a folder that does, or remove `inputs`.")
    refuse_too_many(len(inputs), path)

    rows, notes = _read_metadata(listing, set(inputs), annotation)
    used = {*inputs, *listing.metadata_files}
    transcripts = {}
    if annotation == "transcript":
        transcripts = {file: str(_annotation_in(row, annotation)) for file, row in rows.items()}
        for file, transcript_file in _transcript_files(inputs, listing.files).items():
            if file not in transcripts:
                transcripts[file] = read_text(transcript_file).strip()
                used.add(transcript_file)
    used.update(file for file in listing.files if file.parent == path and file.name.lower() in also_read)
    notes += left_out_notes([file for file in listing.everything if file not in used], path)
    return Folder(inputs, transcripts, rows if annotation == "label" else {}, tuple(dict.fromkeys(notes)))


def _read_metadata(
    listing: FolderListing, inputs: Collection[Path], annotation: Annotation
) -> tuple[dict[Path, Row], list[str]]:
    """Return the metadata's row for each of the `inputs` that has an annotation there, and notes of unused fields."""
    paths = _PathFinder(listing.everything)
    first_rows: dict[Path, Row] = {}
    notes: list[str] = []
    for table in listing.metadata_files:
        rows = read_rows(table)
        for row in rows:
            name = row.take(FILE_FIELDS)
            file = paths.find(table.parent / name.strip().replace("\\", "/"))
            if file is None:
                raise row.error(f"{no_such_file(name)}. Correct the name, or remove the row.")
            said = _annotation_in(row, annotation)
            if said is None or file not in inputs:
                continue
            first = first_rows.setdefault(file, row)
            if _annotation_in(first, annotation) != said:
                raise row.error(
                    f"{name!r} has another {annotation} in {first.path.name}, line {first.line}. Remove one."
                )
        notes += unused_field_notes(rows)
    return first_rows, notes


def _annotation_in(row: Row, annotation: Annotation) -> object:
    """Return the row's transcript or its labels, whichever is asked for, or None. This marks that field as used."""
    # A row needs a transcript, unless it has a label and so was written for another task.
    if annotation == "transcript" and (row.key(_TRANSCRIPT_FIELDS) or not row.key(LABEL_FIELDS)):
        return row.take(_TRANSCRIPT_FIELDS).strip()
    if annotation == "label" and row.key(LABEL_FIELDS):
        return [str(label).strip() for label in row.take_list(LABEL_FIELDS)]
    return None


def _transcript_files(inputs: Sequence[Path], files: Sequence[Path]) -> dict[Path, Path]:
    """Return the transcript of each input that has one: for a.png, a.txt, a.gt.txt as in Tesseract, or a.png.txt."""
    text_files = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}
    input_stems = {file.with_suffix("") for file in inputs}
    # A transcript with exactly the name of one input is not matched loosely to another.
    unclaimed = _PathFinder(stem for stem in text_files if Path(re.sub(r"\.gt$", "", str(stem))) not in input_stems)
    transcripts = {}
    for file in inputs:
        stem = file.with_suffix("")
        wanted = (stem, Path(f"{stem}.gt"), file)
        matches = [name for name in wanted if name in text_files]
        matches += filter(None, map(unclaimed.find, wanted))
        if matches:
            transcripts[file] = text_files[matches[0]]
    return transcripts


def no_such_file(name: str) -> str:
    """Return the message for a row that names a missing file.

    A name with no media suffix is marked as private, since in a table with swapped columns it is the user's text.
    """
    quoted = repr(name[:80])
    is_file_name = name.lower().endswith((*IMAGE_SUFFIXES, *AUDIO_SUFFIXES))
    return f"there is no file {quoted if is_file_name else private(quoted, instead='of that name')}"


def left_out_notes(files: Sequence[Path], folder: Path) -> tuple[str, ...]:
    """Return a note that counts the files that were left out, with an example of each suffix. With no files, none."""
    if not files:
        return ()
    first_by_suffix: dict[str, str] = {}
    for file in files:
        first_by_suffix.setdefault(file.suffix.lower(), file.relative_to(folder).as_posix())
    examples = sorted(first_by_suffix.values())[:_MOST_FILES_IN_A_NOTE]
    if len(files) > len(examples):
        examples.append("...")
    noun = "file" if len(files) == 1 else "files"
    return (f"{len(files)} {noun} among your inputs left out: {', '.join(examples)}",)


class _PathFinder:
    """Finds a path as macOS would, in any case and either form of an accent, unless that leaves a choice."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._by_folded_name: dict[str, list[Path]] = {}
        for path in paths:
            self._by_folded_name.setdefault(_composed(path).casefold(), []).append(path)

    def find(self, path: Path) -> Path | None:
        """Return the one known path that `path` stands for, or None."""
        in_any_case = self._by_folded_name.get(_composed(path).casefold(), [])
        if path in in_any_case:
            return path
        in_this_case = [each for each in in_any_case if _composed(each) == _composed(path)]
        candidates = in_this_case or in_any_case
        return candidates[0] if len(candidates) == 1 else None


def _composed(path: Path) -> str:
    """Return a path with each accent joined to its letter, as Unicode's NFC has it."""
    return unicodedata.normalize("NFC", str(path))
