"""Reads the settings that name a target: budgets, and the waivers `known_failures` and `accept_inconclusive`."""

from collections.abc import Collection, Iterable, Sequence

from exportgate.core.errors import suggest
from exportgate.matrix.budget_keys import BUDGET_KEYS, SHARES
from exportgate.matrix.schema import AnyTarget, Foreign, Waiver
from exportgate.matrix.table import Table

WAIVER_KEYS = ("known_failures", "accept_inconclusive")
# A larger budget is a mistake, such as bytes for megabytes.
_LARGEST_BUDGET = 10**9

# By the target's name in lower case, and then by key.
BudgetsByTarget = dict[str, dict[str, float]]


def nameable_targets(targets: Iterable[AnyTarget], table: Table) -> set[str]:
    """Return the names by which a budget or a waiver in `table` may refer to these targets."""
    named_in_table = list(table.table("budgets").values)
    for key in WAIVER_KEYS:
        named_in_table += [row.text("target") for row in table.rows(key)]
    names = set()
    for target in targets:
        names.add(target.name)
        if isinstance(target, Foreign) and target.entry:
            names.add(target.entry)
            # Where the variants could not be listed, any name that might be one of them is taken on trust.
            names.update(filter(target.answers_to, named_in_table))
    return names


def read_budgets(parent: Table, targets: Collection[str] | None) -> BudgetsByTarget:
    """Return the budgets in a table. Each must be for one of `targets`, unless that is None."""
    budgets: BudgetsByTarget = {}
    for target, table in parent.tables("budgets"):
        if targets is not None and target.lower() not in map(str.lower, targets):
            raise table.error(f"unknown target {target!r}. {suggest(target, targets)}")
        table.allow(*BUDGET_KEYS)
        for key in table.values:
            budgets.setdefault(target.lower(), {})[key] = _read_budget(table, key)
    return budgets


def _read_budget(table: Table, key: str) -> float:
    value = table.get(key, float) or 0.0
    largest = 1 if key in SHARES else _LARGEST_BUDGET
    if 0 <= value <= largest:
        return value
    message = f"{key} must be from 0 to {largest:,}, not {value:g}."
    if key.endswith("_mb") and value > 0:
        message += " It is in megabytes."
    raise table.error(message)


def with_variants_budgets(budgets: BudgetsByTarget, foreign: Sequence[Foreign]) -> BudgetsByTarget:
    """Return the budgets, with each variant of an export inheriting its entry's. A variant's own take precedence."""
    result = dict(budgets)
    for export in foreign:
        entry = (export.entry or "").lower()
        if entry in budgets:
            variant = export.name.lower()
            result[variant] = budgets[entry] | budgets.get(variant, {})
    return result


def merge_budgets(shared: BudgetsByTarget, own: BudgetsByTarget) -> BudgetsByTarget:
    """Return the budgets for every model, overridden key by key with a model's own."""
    return {target: shared.get(target, {}) | own.get(target, {}) for target in shared | own}


def read_waivers(
    rows: Iterable[Table], targets: Collection[str], checks: Collection[str], foreign: Sequence[Foreign]
) -> tuple[Waiver, ...]:
    """Return the waivers in some rows. A row for an export with several variants gives one for each of them."""
    waivers = []
    for row in rows:
        row.allow("target", "check", "reason")
        target = _waived_target(row, targets)
        check = row.text("check", choices=checks)
        reason = row.text("reason")
        variants = [export.name for export in foreign if export.entry == target]
        for name in variants or [target]:
            waivers.append(Waiver(name, check, reason))
    return tuple(waivers)


def _waived_target(row: Table, targets: Collection[str]) -> str:
    """Return the target that a row names in any letter case, as that target spells itself."""
    typed = row.text("target")
    for name in targets:
        if name.lower() == typed.lower():
            return name
    raise row.error(f"target cannot be {typed!r}. {suggest(typed, targets)}")
