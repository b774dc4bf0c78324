"""The file that `exportgate record` writes: a zip archive of JSON, .npz arrays and the checkpoint's small files.

recording.json   the format number, and what was recorded. `Header` has its keys
facts.json       what loading the checkpoint showed
script.json      the prompts for a server, if its task can be served
source/          the checkpoint's config, tokenizer and processor
inputs/          the user's inputs, if any were given
answers/         the source's answers: see run/recorded_answers.py
"""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from exportgate.core.errors import GateError
from exportgate.core.files import replacing

FORMAT = 1

HEADER = "recording.json"
FACTS = "facts.json"
SCRIPT = "script.json"
SOURCE = "source"
INPUTS = "inputs"
ANSWERS = "answers"

# What zipfile, numpy and msgspec raise for a file that has been cut short or changed.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError, msgspec.DecodeError)


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """What a recording is of."""

    format: int = FORMAT
    # The source's hub id or the name of its folder, and its commit on the hub.
    source: str
    revision: str | None
    task: str
    # The checkpoint's digest, and short ones of its weights, config and tokenizer.
    digest: str
    parts: dict[str, str]
    # The name of the file or folder in inputs/, and its digest.
    inputs: str | None
    inputs_digest: str | None
    probe_length: int
    # The releases that computed the answers, and on what.
    libraries: dict[str, str | None]
    device: str
    # How many other files the archive has.
    files: int = 0


class _FormatNumber(msgspec.Struct):
    format: int


def read_header(file: Path) -> Header:
    """Return what a recording is of. It raises a GateError if the file is absent, damaged or of a later release."""
    if not file.is_file():
        raise GateError(f"There is no recording at {file}. Make one with `exportgate record`, or check the path.")
    with _reading(file) as archive:
        text = archive.read(HEADER)
        number = msgspec.json.decode(text, type=_FormatNumber).format
        if number > FORMAT:
            raise GateError(f"The recording {file} has format {number}. Upgrade exportgate to read it.")
        header = msgspec.json.decode(text, type=Header)
        if len(archive.namelist()) != header.files + 1:
            raise ValueError(f"it has {len(archive.namelist()) - 1} files of {header.files}")
        return header


def unpack(file: Path, folder: Path) -> None:
    """Unpack a recording into a folder. Each of its files is held to its checksum."""
    with _reading(file) as archive:
        archive.extractall(folder)


def pack(folder: Path, header: Header, file: Path) -> None:
    """Write a folder's files and the header as a recording. Whatever was at `file` stays until that is whole."""
    members = sorted(path for path in folder.rglob("*") if path.is_file())
    header = msgspec.structs.replace(header, files=len(members))
    with replacing(file) as temporary, zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(HEADER, msgspec.json.format(msgspec.json.encode(header)))
        for member in members:
            archive.write(member, member.relative_to(folder))


def damaged(file: Path, reason: object) -> GateError:
    """Return the error for a file that is no whole recording."""
    return GateError(f"{file} is not a whole recording ({reason}). Copy it again, or make it with `exportgate record`.")


@contextmanager
def _reading(file: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except DAMAGE as error:
        raise damaged(file, error) from None
