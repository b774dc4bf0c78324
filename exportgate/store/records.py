"""Reads the JSON files that exportgate stores, each against its type."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import msgspec

from exportgate.core.errors import GateError, summarise
from exportgate.core.files import parsed, read_text

T = TypeVar("T")
Migration = Callable[[dict[str, Any]], dict[str, Any]]

# What Python raises when code walks a value of the wrong shape.
_SHAPE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class _FormatNumber(msgspec.Struct):
    format: int = 0


@dataclass(frozen=True)
class RecordType(Generic[T]):
    """One kind of stored file, such as a manifest or a baseline."""

    # A TypedDict of the keys that we rely on. Others are kept, since a later release may add some.
    shape: type[T]
    # What messages call such a file.
    name: str
    # The highest format number that this release reads.
    newest: int
    # What to do about a file that is damaged.
    cure: str
    error: type[GateError] = GateError
    # By format number: what turns a record of that format into one of the next.
    migrations: Mapping[int, Migration] = field(default_factory=dict)

    def read(self, file: Path) -> T:
        """Return the record in the newest format, whichever it was stored in."""
        stored, number = self._parse(file)
        if number > self.newest:
            raise self.error(f"The {self.name} {file} has format {number}. Upgrade exportgate to read it.")
        while number in self.migrations:
            with self.using(file):
                stored = {**self.migrations[number](stored), "format": number + 1}
            number += 1
        try:
            # The result is not used, since it would lack the keys that `shape` does not name.
            msgspec.convert(stored, self.shape)
        except (ValueError, msgspec.ValidationError) as error:
            raise self.damaged(file, error) from None
        return cast(T, stored)

    def _parse(self, file: Path) -> tuple[dict[str, Any], int]:
        """Return a file's contents, and its format number."""
        try:
            # Python's decoder takes the NaN that other writers leave in keys that are not ours.
            stored = parsed(json.loads, read_text(file))
            return stored, msgspec.convert(stored, _FormatNumber).format
        except GateError as error:
            raise self.error(f"{error} {self.cure}") from None
        except (ValueError, msgspec.ValidationError) as error:
            raise self.damaged(file, error) from None

    @contextmanager
    def using(self, file: Path) -> Iterator[None]:
        """Report the file as damaged if the block stumbles. It is for code that reads more than `shape` states."""
        import jinja2

        try:
            yield
        except msgspec.ValidationError as error:
            raise self.damaged(file, error) from None
        except (*_SHAPE_ERRORS, jinja2.UndefinedError) as error:
            raise self.damaged(file, summarise(error, width=100)) from None

    def damaged(self, file: Path, reason: object) -> GateError:
        """Return the error for a file that is not of this type, with the cure."""
        return self.error(f"{file} is not a whole {self.name} ({reason}). {self.cure}")
