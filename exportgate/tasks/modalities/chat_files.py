"""The user's own questions about images."""

from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.inputs.files import Shown, read_shown, read_texts
from exportgate.inputs.folders import left_out, read_folder, tables_in, visible_files
from exportgate.inputs.rows import is_rows
from exportgate.tasks.modalities.images import Images

_QUESTION = "Describe this image."


def read_chats(path: Path) -> tuple[list[Shown], tuple[str, ...]]:
    """Each input's images, relative to the folder that `path` is or is in, and its question. Then notes."""
    if tables := [path] if is_rows(path) else tables_in(path):
        found = [read_shown(table, path if path.is_dir() else path.parent) for table in tables]
        given = [row for rows, _ in found for row in rows if row.images or row.question]
        rows = [row._replace(question=row.question or _QUESTION) for row in given]
        if not rows:
            raise GateError(f'{tables[0]} holds no inputs. Write {{"image": "cat.jpg", "text": "What is this?"}}.')
        named, (present, others) = {path / name for row in rows for name in row.images}, visible_files(path)
        unnamed = [file for file in (*present, *others) if file not in named and file not in tables]
        return rows, (*(note for _, notes in found for note in notes), *left_out(unnamed, path))
    if path.is_file() and path.suffix.lower() not in Images.suffixes:
        texts = read_texts(path)
        return [Shown((), text, origin) for (text,), origin in texts.with_origins], (
            *texts.notes,
            "your inputs have no images",
        )
    files, notes = read_folder(path, Images.suffixes)
    home = path if path.is_dir() else path.parent
    questions = {file.relative_to(home).as_posix(): text or _QUESTION for file, text in files.items()}
    return [Shown((name,), question, name) for name, question in questions.items()], notes
