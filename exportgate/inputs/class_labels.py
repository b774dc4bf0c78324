"""Reads the classes that the user gives an input, by name or by number, and spells them as the model does."""

import re
from collections.abc import Mapping

from exportgate.core.errors import GateError
from exportgate.core.private import private
from exportgate.inputs.rows import Row
from exportgate.pipelines.gold import Classes

LABEL_FIELDS = ("label", "labels")
# What may stand between the labels in one cell of a table.
_SEPARATOR = re.compile(r"[,;|]")
# pandas writes a column of numbers with decimals if it has a gap.
_WHOLE_NUMBER = re.compile(r"(\d+)(\.0*)?")
_LABELS_LISTED = 12


class ModelLabels:
    """A model's labels, by each way in which a user may write them."""

    def __init__(self, id2label: Mapping[int, object]) -> None:
        by_number = {str(number): str(name) for number, name in sorted(id2label.items())}
        self.names = list(by_number.values())
        # Where the names are numbers too, as stars from 1 to 5 are, a user's 1 could be either. Only names count then.
        if any(name in by_number and name != number for number, name in by_number.items()):
            by_number = {}
        by_folded_name = {name.casefold(): name for name in self.names}
        self._spellings = by_number | by_folded_name | {name: name for name in self.names}

    def find(self, value: object) -> str | None:
        """Return the label that a name or a number stands for, or None. An exact name wins over one in another case."""
        text = str(value).strip()
        spellings = [text, text.casefold()]
        if whole := _WHOLE_NUMBER.fullmatch(text):
            spellings.append(whole[1])
        if len(self.names) == 2:
            spellings.append({"false": "0", "true": "1"}.get(text.casefold(), ""))
        return next((self._spellings[each] for each in spellings if each in self._spellings), None)

    def require(self, value: object, row: Row) -> str:
        """Return the label that a value in a row stands for. One that the model does not have is an error."""
        label = self.find(value)
        if label is None:
            raise self.unknown(value, row)
        return label

    @property
    def listed(self) -> str:
        """The first few labels, for a message."""
        text = ", ".join(self.names[:_LABELS_LISTED])
        if len(self.names) > _LABELS_LISTED:
            text += f" and {len(self.names) - _LABELS_LISTED:,} more"
        return text

    def unknown(self, value: object, row: Row) -> GateError:
        """Return the error for a label that the model does not have."""
        # With the columns swapped, the label is the user's text.
        label = private(f"the label {value!r:.80}", instead="that label")
        return row.error(
            f"the model does not have {label}. Its labels are {self.listed}. "
            "Correct the row, leave its label empty, or correct id2label in the model's config.json."
        )


def _one_class(row: Row, labels: ModelLabels) -> Classes:
    """Return a row's class for a model that gives each input exactly one."""
    values = row.take_list(LABEL_FIELDS)
    if len(values) != 1:
        raise row.error(
            f"it has {len(values)} labels, and the model gives one. "
            'If it gives any number, set "problem_type": "multi_label_classification" in its config.json.'
        )
    return Classes((labels.require(values[0], row),))


def _several_classes(row: Row, labels: ModelLabels, as_flags: bool) -> Classes:
    """Return a row's classes for a multi-label model. An empty list says that it is in none of them."""
    values = _label_values(row, labels)
    if as_flags:
        return Classes(tuple(name for name, value in zip(labels.names, values, strict=True) if as_flag(value)))
    return Classes(tuple(dict.fromkeys(labels.require(value, row) for value in values)))


def _label_values(row: Row, labels: ModelLabels) -> list[object]:
    values = row.take_list(LABEL_FIELDS)
    if len(values) == 1 and isinstance(values[0], str) and labels.find(values[0]) is None:
        return [part for part in _SEPARATOR.split(values[0]) if part.strip()]
    return values


def _has_a_flag_for_each_class(row: Row, labels: ModelLabels) -> bool:
    values = _label_values(row, labels)
    return len(values) == len(labels.names) and all(as_flag(value) is not None for value in values)


def as_flag(value: object) -> bool | None:
    """Return what 0, 1, true or false says, in any spelling, or None for any other value."""
    text = str(value).strip().casefold()
    if text in ("1", "1.0", "true"):
        return True
    if text in ("0", "0.0", "false"):
        return False
    return None


def classes_of(rows: list[Row | None], labels: ModelLabels, is_multi_label: bool) -> list[Classes | None]:
    """Return the classes in each row, or None for one whose label is blank.

    A model with one logit has classes only if all the labels are 0 or 1. Other labels are scores, and are not read.
    """
    labelled = {index: row for index, row in enumerate(rows) if row and row.structure(LABEL_FIELDS) is not None}
    has_lone_logit = len(labels.names) == 1
    if has_lone_logit and any(as_flag(row.structure(LABEL_FIELDS)) is None for row in labelled.values()):
        return [None] * len(rows)
    if is_multi_label or has_lone_logit:
        # With two classes, [0, 1] could be flags or numbers. The whole file shows which.
        as_flags = all(_has_a_flag_for_each_class(row, labels) for row in labelled.values())
        found = {index: _several_classes(row, labels, as_flags) for index, row in labelled.items()}
    else:
        found = {index: _one_class(row, labels) for index, row in labelled.items()}
    return [found.get(index) for index in range(len(rows))]
