"""Reads stored facts and items back. msgspec cannot choose among dataclasses, so each item names its own type."""

from dataclasses import fields, replace
from typing import Any, TypeVar, cast

import msgspec

from exportgate.pipelines.facts import Facts, Samples
from exportgate.pipelines.items import (
    AudioItem,
    ImageItem,
    Item,
    PromptItem,
    QuestionItem,
    RowItem,
    TextItem,
    TextPairItem,
    ZeroShotImageItem,
)

T = TypeVar("T")
_TYPES: tuple[type[Item], ...] = (
    PromptItem,
    TextItem,
    TextPairItem,
    QuestionItem,
    RowItem,
    AudioItem,
    ImageItem,
    ZeroShotImageItem,
)
_TYPE_BY_KIND = {item_type.kind: item_type for item_type in _TYPES}


def from_json(stored: Any, value_type: type[T]) -> T:
    """Return what `msgspec.convert` would, for any type including `Facts` and a tuple of items."""
    if value_type is Facts:
        return cast(T, _facts(stored))
    if value_type == tuple[Item, ...]:
        return cast(T, _items(stored))
    return msgspec.convert(stored, value_type)


def _items(stored: list[dict[str, Any]]) -> tuple[Item, ...]:
    return tuple(msgspec.convert(item, _TYPE_BY_KIND[item["kind"]]) for item in stored)


def _facts(stored: dict[str, Any]) -> Facts:
    samples = stored["samples"]
    names = [field.name for field in fields(Samples) if field.type == tuple[Item, ...]]
    groups: dict[str, Any] = {name: _items(samples[name]) for name in names}
    without_items = {**samples, **dict.fromkeys(names, ())}
    facts: Facts = msgspec.convert({**stored, "samples": without_items}, Facts)
    return replace(facts, samples=replace(facts.samples, **groups))
