"""The user's own `inputs`: a file of texts, or a folder."""

import csv
import io
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.core.files import read_text

MOST_INPUTS, MOST_TEXT_BYTES = 10_000, 64_000_000
_TEXT = ("text", "prompt")
_TABLES = ("metadata.csv", "metadata.jsonl", "transcripts.csv", "transcripts.jsonl")
_FILE, _TRANSCRIPT = ("file_name", "file", "filename", "path"), ("text", "transcript", "transcription")
Rows = Iterator[tuple[int, list[str]]]


def visible_files(path: Path) -> list[Path]:
    """The file itself, or those under a folder, without what file managers and archivers leave there."""
    if path.is_file():
        return [path]
    found = sorted(file for file in path.rglob("*") if file.is_file())
    return [f for f in found if not any(part.startswith((".", "__MACOSX")) for part in f.relative_to(path).parts)]


def digest_inputs(path: Path) -> str:
    if not path.exists():
        raise GateError(f"There is no {path}. `inputs` is relative to the matrix file.")
    files = visible_files(path)
    # A transcript may lie beside each input.
    require_few(len(files) // 2, path)
    return value_digest({file.relative_to(path).as_posix() + file.suffix: file_digest(file) for file in files})


def require_few(count: int, path: Path) -> None:
    if count > MOST_INPUTS:
        raise GateError(f"{path} holds more than {MOST_INPUTS:,} inputs, which is the limit. Give a sample of them.")


def read_prompts(path: Path) -> list[str]:
    """One prompt per line, or the `text` or `prompt` field of each JSON line or CSV row."""
    if path.is_dir():
        raise GateError(f"{path} is a folder, and this model reads text. Give a .txt, .jsonl or .csv file.")
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise GateError(f"{path} is over {MOST_TEXT_BYTES // 10**6} MB, which is the limit. Give a sample of it.")
    if path.suffix.lower() in (".json", ".xlsx", ".xls", ".ods", ".parquet", ".docx"):
        raise GateError(f"{path}: this kind of file is not read. Save it as .txt, .jsonl or .csv.")
    tabular = path.suffix.lower() in (".jsonl", ".ndjson", ".csv", ".tsv")
    texts = [row[0] for _, row in read_rows(path, _TEXT)] if tabular else read_text(path).split("\n")
    if not (prompts := [text for text in texts if text.strip()]):
        raise GateError(f"{path} holds no prompts. Write one per line, or remove `inputs`.")
    require_few(len(prompts), path)
    return prompts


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
        for line, (name, transcript) in read_rows(table, _FILE, _TRANSCRIPT):
            if (file := table.parent / name.strip().replace("\\", "/")) not in found:
                raise GateError(
                    f"{table}, line {line}: there is no file {name!r}. Correct the name, or remove the row."
                )
            found[file] = transcript.strip()
    return found


def read_rows(path: Path, *fields: Sequence[str]) -> Rows:
    """Each row's line, and its value for each field. A field has several possible names."""
    return (_table if path.suffix.lower() in (".csv", ".tsv") else _json_lines)(path, fields)


def _json_lines(path: Path, fields: Sequence[Sequence[str]]) -> Rows:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except ValueError as error:
            raise GateError(f"{path}, line {number}: this is not JSON ({error}). Write one object per line.") from None
        named = (
            {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {"text": value}
        )
        row = [next((named[name] for name in names if name in named), None) for names in fields]
        for names, item in zip(fields, row, strict=True):
            if not isinstance(item, str):
                raise GateError(f'{path}, line {number}: there is no {names[0]}. Write {{"{names[0]}": "..."}}.')
        yield number, list(map(str, row))


def _table(path: Path, fields: Sequence[Sequence[str]]) -> Rows:
    text = read_text(path)
    header = next((line for line in text.split("\n") if line.strip()), "")
    # Excel names its separator in a line of its own.
    declared = header.lower().startswith("sep=") and len(header) == 5
    delimiter = header[4] if declared else max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    csv.field_size_limit(MOST_TEXT_BYTES)
    rows = csv.reader(
        io.StringIO(text.replace(header, "", declared)), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    filled = (row for row in rows if any(map(str.strip, row)))
    try:
        names = [name.strip().lower() for name in next(filled, [])]
        columns = [next((names.index(name) for name in field if name in names), -1) for field in fields]
        if -1 in columns:
            wanted = " or ".join(fields[columns.index(-1)][:2])
            raise GateError(
                f"{path}, line {rows.line_num or 1}: no column is named {wanted}. Add a header that has one."
            )
        for row in filled:
            if any(row[len(names) :]):
                raise GateError(
                    f"{path}, line {rows.line_num}: more fields than the header. Put the text in double quotes."
                )
            yield rows.line_num, [row[column] if column < len(row) else "" for column in columns]
    except csv.Error as error:
        raise GateError(f'{path}, line {rows.line_num}: {error}. Write a " inside quoted text as "".') from None
