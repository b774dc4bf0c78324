"""What it means for the verdict that some of the matrices which a task needs were not found in an artifact."""

from collections.abc import Sequence

from exportgate.audit.weights.weight_audit import Unmatched, WeightAudit, WeightCoverage
from exportgate.core.findings import Findings


def unmatched_findings(coverage: WeightCoverage, audit: WeightAudit, built_in: bool) -> Findings:
    """A built-in exporter may fold only constants. Another may fold or rotate any matrices, but not most of them."""
    # Where the checkpoint's own files cannot be read, the loaded model's matrices were compared in their place.
    compared = audit.rows or coverage.matrices - len(coverage.unmatched)
    if not coverage.unmatched:
        return Findings(compared)
    unexplained = [each for each in coverage.unmatched if not each.foldable]
    if built_in and unexplained:
        doubt = f"It lacks {_described(unexplained, coverage)}, or holds them in a form that was not recognised."
        return Findings(compared, doubt=f"{doubt} A built-in target should do neither, so please report it.")
    described = _described(coverage.unmatched, coverage)
    if 2 * len(coverage.unmatched) > coverage.matrices or _share(coverage.unmatched, coverage) > 0.5:
        cure = "Checking the export that it is made from would settle it."
        why = "Some of its tensors cannot be read" if audit.unread else "They may be folded, rotated or wrong"
        return Findings(compared, doubt=f"Most of its weights were not matched: {described}. {why}. {cure}")
    why = "which were not matched" if unexplained else "which are folded into constants"
    return Findings(compared, not_checked=[f"{described}, {why}"])


def _share(unmatched: Sequence[Unmatched], coverage: WeightCoverage) -> float:
    return sum(each.values for each in unmatched) / coverage.values


def _described(unmatched: Sequence[Unmatched], coverage: WeightCoverage) -> str:
    largest = max(unmatched, key=lambda each: each.values)
    share = f"{100 * _share(unmatched, coverage):.3g}%"
    return f"{len(unmatched)} of {coverage.matrices} weight matrices ({share} of the values, such as {largest.name})"
