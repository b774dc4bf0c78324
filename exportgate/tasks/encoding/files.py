"""A folder of the user's images or recordings, with their transcripts if it has any."""

from collections.abc import Collection
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.files import read_text
from exportgate.tasks.user_files import read_rows, require_few, visible_files

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
RECORDINGS = (".wav", ".flac")
_TABLES = ("metadata.csv", "metadata.jsonl", "transcripts.csv", "transcripts.jsonl")
_FILE, _TEXT = ("file_name", "file", "filename", "path"), ("text", "transcript", "transcription")


def read_folder(path: Path, suffixes: Collection[str]) -> dict[Path, str | None]:
    """A transcript is in a .txt file of the same name, or in a table. Other files are ignored."""
    present = visible_files(path)
    files = [file for file in present if file.suffix.lower() in suffixes]
    if not files:
        raise GateError(f"{path} holds no {', '.join(suffixes)} files. Give a folder that does, or remove `inputs`.")
    require_few(len(files), path)
    beside = {file.with_suffix(""): file for file in present if file.suffix.lower() == ".txt"}
    found = {file: read_text(text).strip() if (text := beside.get(file.with_suffix(""))) else None for file in files}
    for table in (file for file in present if file.name.lower() in _TABLES):
        for line, (name, transcript) in read_rows(table, _FILE, _TEXT):
            if (file := table.parent / name.strip().replace("\\", "/")) not in found:
                raise GateError(
                    f"{table}, line {line}: there is no file {name!r}. Correct the name, or remove the row."
                )
            found[file] = transcript.strip()
    return found
