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


@dataclass(frozen=True)
class RecordType(Generic[T]):
    """`shape` is a TypedDict of the keys that we rely on. Others are kept, since a later release may add some."""

    shape: type[T]
    name: str
    newest: int
    cure: str
    error: type[GateError] = GateError
    # By format number: what turns a record of that format into one of the next.
    migrations: Mapping[int, Migration] = field(default_factory=dict)

    def read(self, file: Path) -> T:
        """Return the record in the newest format, whichever it was stored in."""
        try:
            # Python's decoder takes the NaN that other writers leave in keys that are not ours.
            stored = parsed(json.loads, read_text(file))
            number = msgspec.convert(stored, _Numbered).format
        except GateError as error:
            raise self.error(f"{error} {self.cure}") from None
        except (ValueError, msgspec.ValidationError) as error:
            raise self.damaged(file, error) from None
        if number > self.newest:
            raise self.error(f"The {self.name} {file} has format {number}. Upgrade exportgate to read it.")
        while number in self.migrations:
            with self.using(file):
                stored = {**self.migrations[number](stored), "format": number + 1}
            number += 1
        try:
            msgspec.convert(stored, self.shape)
        except (ValueError, msgspec.ValidationError) as error:
            raise self.damaged(file, error) from None
        return cast(T, stored)

    @contextmanager
    def using(self, file: Path) -> Iterator[None]:
        """For code that reads more of a record than its `shape` states."""
        import jinja2

        try:
            yield
        except msgspec.ValidationError as error:
            raise self.damaged(file, error) from None
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, jinja2.UndefinedError) as error:
            raise self.damaged(file, summarise(error, 100)) from None

    def damaged(self, file: Path, reason: object) -> GateError:
        return self.error(f"{file} is not a whole {self.name} ({reason}). {self.cure}")


class _Numbered(msgspec.Struct):
    format: int = 0
