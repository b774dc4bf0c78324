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

    def unknown(self, value: object, row: Row) -> GateError:
        """Return the error for a label that the model does not have."""
        listed = ", ".join(self.names[:_LABELS_LISTED])
        if len(self.names) > _LABELS_LISTED:
            listed += f" and {len(self.names) - _LABELS_LISTED:,} more"
        # With the columns swapped, the label is the user's text.
        label = private(f"the label {value!r:.80}", instead="that label")
        return row.error(
            f"the model does not have {label}. Its labels are {listed}. "
            "Correct the row, leave its label empty, or mend id2label in the model's config.json."
        )


def one_class(row: Row, labels: ModelLabels) -> Classes | None:
    """Return a row's class for a model that gives each input exactly one, or None if the row has no label."""
    values = row.take_list(LABEL_FIELDS)
    if len(values) > 1:
        raise row.error(
            "it has several labels, and the model gives one. "
            'If it gives several, set "problem_type": "multi_label_classification" in its config.json.'
        )
    return Classes((labels.require(values[0], row),)) if values else None


def several_classes(row: Row, labels: ModelLabels) -> Classes | None:
    """Return a row's classes for a multi-label model. An empty list or cell says that it is in none of them."""
    if row.get(LABEL_FIELDS) is None:
        return None
    values = row.take_list(LABEL_FIELDS)
    if len(values) == 1 and isinstance(values[0], str) and labels.find(values[0]) is None:
        values = [part for part in _SEPARATOR.split(values[0]) if part.strip()]
    flags = [as_flag(value) for value in values]
    if len(flags) == len(labels.names) and None not in flags:
        # A 0 or a 1 for each class, as transformers is trained with.
        return Classes(tuple(name for name, flag in zip(labels.names, flags, strict=True) if flag))
    return Classes(tuple(dict.fromkeys(labels.require(value, row) for value in values)))


def as_flag(value: object) -> bool | None:
    """Return what 0, 1, true or false says, in any spelling, or None for any other value."""
    text = str(value).strip().casefold()
    if text in ("1", "1.0", "true"):
        return True
    if text in ("0", "0.0", "false"):
        return False
    return None


def classes_of(rows: list[Row | None], labels: ModelLabels, is_multi_label: bool) -> list[Classes | None]:
    """Return the classes in each row. They are all None where the labels are amounts, or the column is empty."""
    given = [row.get(LABEL_FIELDS) for row in rows if row and row.get(LABEL_FIELDS) not in (None, "")]
    has_lone_logit = len(labels.names) == 1
    if not given or (has_lone_logit and any(as_flag(value) is None for value in given)):
        return [None] * len(rows)
    read = several_classes if is_multi_label or has_lone_logit else one_class
    return [read(row, labels) if row else None for row in rows]
