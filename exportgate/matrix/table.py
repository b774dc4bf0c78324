"""Typed access to one table of a TOML file, with errors that say where and what to write."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from exportgate.core.errors import MatrixError, suggest

T = TypeVar("T")

BACKSLASHES = "In double quotes a backslash starts an escape: write a path as 'C:\\Users\\me', or with /."
_PATH_KEYS = ("source", "adapter", "inputs", "calibration", "path", "reference")
_TYPES_IN_WORDS = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list in [brackets]",
    dict: "a table",
}
# TOML's integers have 64 bits, though tomllib reads larger ones.
_INTEGER_LIMIT = 2**63
_FOLDER_NAME = re.compile(r"\w[\w.+-]*")
# File systems allow 255 bytes, and a name gets suffixes.
_LONGEST_FOLDER_NAME = 200


@dataclass(frozen=True)
class Table:
    """One table of a TOML file. Each method that reads a value raises MatrixError if that value is wrong."""

    values: Mapping[str, Any]
    file: str
    # The keys that lead to it from the top of the file.
    path: tuple[str, ...] = ()

    def error(self, message: str) -> MatrixError:
        """Return an error whose message begins with the file and this table's name."""
        if not self.path:
            return MatrixError(f"{self.file}: {message}")
        return MatrixError(f"{self.file}, [{'.'.join(self.path)}]: {message}")

    def allow(self, *keys: str) -> None:
        """Refuse any key but these."""
        for key, value in self.values.items():
            if key in keys:
                continue
            message = f"unknown key {key!r}. {suggest(key, keys)}"
            # [models.qwen2.5] reads as a model "qwen2" that has only a table "5".
            if len(self.path) == 2 and len(self.values) == 1 and isinstance(value, dict):
                section, name = self.path
                message += f' A name with a dot needs quotes: [{section}."{name}.{key}"].'
            raise self.error(message)

    def get(self, key: str, kind: type[T], choices: Collection[Any] = ()) -> T | None:
        """Return a value of the type `kind`, or None if it is absent. If there are `choices`, it is one of them."""
        value = self.values.get(key)
        if value is None:
            return None
        if isinstance(value, int) and abs(value) >= _INTEGER_LIMIT:
            raise self.error(f"{key} is larger than TOML's numbers may be. Lower it.")
        if key in _PATH_KEYS and isinstance(value, str):
            self._refuse_control_characters(key, value)
        if kind is float and type(value) is int:
            value = float(value)
        is_bool_for_int = kind is int and isinstance(value, bool)
        if not isinstance(value, kind) or is_bool_for_int:
            raise self.error(f"{key} must be {_TYPES_IN_WORDS[kind]}, not {value!r}.")
        if choices and value not in choices:
            raise self.error(f"{key} cannot be {value!r}. {suggest(str(value), [str(choice) for choice in choices])}")
        return value

    def _refuse_control_characters(self, key: str, path: str) -> None:
        # TOML reads the "\t" of a Windows path as a tab.
        control = re.search(r"[\x00-\x1f]", path)
        if control:
            raise self.error(f"{key} has the control character {control[0]!r} in it. {BACKSLASHES}")

    def count(self, key: str, most: int | None = None) -> int | None:
        """Return a whole number from 1 to `most`, or None if it is absent."""
        value = self.get(key, int)
        if value is None:
            return None
        if value < 1:
            raise self.error(f"{key} must be at least 1, not {value}.")
        if most is not None and value > most:
            raise self.error(f"{key} is {value:,}, and the limit is {most:,}. Lower it.")
        return value

    def text(self, key: str, choices: Collection[str] = ()) -> str:
        """Return a text that must be there, and not blank."""
        value = self.get(key, str, choices)
        if not value or not value.strip():
            raise self.error(f'{key} is missing. Add {key} = "...".')
        return value

    def texts(self, key: str) -> tuple[str, ...] | None:
        """Return a list of texts, or None if it is absent."""
        values = self.get(key, list)
        if values is None:
            return None
        if not all(isinstance(value, str) for value in values):
            raise self.error(f"{key} must be a list of names in quotes.")
        return tuple(values)

    def table(self, key: str) -> "Table":
        """Return a table inside this one. One that is absent is empty."""
        return Table(self.get(key, dict) or {}, self.file, (*self.path, key))

    def tables(self, key: str) -> Iterator[tuple[str, "Table"]]:
        """Yield the name and the table of each [key.NAME]."""
        parent = self.table(key)
        for name in parent.values:
            yield name, parent.table(name)

    def folder_tables(self, key: str) -> Iterator[tuple[str, "Table"]]:
        """Yield the name and the table of each [key.NAME], where each name must be fit for a folder of its own."""
        names_by_lower_case: dict[str, str] = {}
        for name, table in self.tables(key):
            if not _FOLDER_NAME.fullmatch(name) or len(name.encode()) > _LONGEST_FOLDER_NAME:
                raise table.error(
                    f"a name becomes a folder: use up to {_LONGEST_FOLDER_NAME} letters, digits and . _ + -, "
                    "and start with a letter or digit."
                )
            other_name = names_by_lower_case.get(name.lower())
            if other_name:
                raise table.error(f"on some disks this is the same folder as {other_name!r}. Rename one.")
            names_by_lower_case[name.lower()] = name
            yield name, table

    def rows(self, key: str) -> list["Table"]:
        """Return the table of each [[key]]."""
        path = (*self.path, key)
        rows = self.values.get(key, [])
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise self.error(f"write each entry of {key} under [[{'.'.join(path)}]].")
        return [Table(row, self.file, path) for row in rows]
