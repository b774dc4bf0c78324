"""How often the early look's interval holds the score on all the judging texts, on real checkpoints.

Each trial draws two texts of each kind, which is the least that an early look has.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measuring import SMOLLM2
from benchmarks.serving import judged, open_cells
from exportgate.judge.larger_samples import growing_samples
from exportgate.metrics.measure import MEAN_KL, TOP1, Metric
from exportgate.plan.early_look import WIDENING
from exportgate.scoring.scores import Scored, score_passages, with_wider_intervals

_MODELS = {"smollm2": SMOLLM2, "distilgpt2": "distilbert/distilgpt2"}
_TEXTS_OF_A_KIND = 2


def early_looks(whole: Scored, trials: int) -> list[Scored]:
    """Return the scores on random samples of the texts that a score is of."""
    chance = random.Random(0)
    labels: dict[str, list[str]] = {}
    for kind, label in dict.fromkeys((passage.kind, passage.label) for passage in whole.passages):
        labels.setdefault(kind, []).append(label)
    looks = []
    for _ in range(trials):
        chosen = {label for of_kind in labels.values() for label in chance.sample(of_kind, _TEXTS_OF_A_KIND)}
        looks.append(score_passages([passage for passage in whole.passages if passage.label in chosen]))
    return looks


def share_holding(looks: Sequence[Scored], metric: Metric, value: float) -> float:
    """Return the share of the scores whose interval for a metric has a value in it."""
    intervals = [look.intervals[metric] for look in looks]
    return sum(low <= value <= high for low, high in intervals) / len(looks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--work", type=Path, default=Path("build/early_look"))
    options = parser.parse_args()
    print(
        "| Model | Metric | On all the texts | Held by the plain interval | By the widened one |\n" + "|---" * 5 + "|"
    )
    for name, source in _MODELS.items():
        matrix = '[targets.plain-int4]\nbase = "onnx-int4"\ncalibrate = false\n'
        matrix += f'[models.{name}]\nsource = "{source}"\ntargets = ["plain-int4"]\n'
        export, _ = open_cells(options.work.resolve(), matrix)["plain-int4"]
        whole = judged(export, lambda *arguments: list(growing_samples(*arguments))[-1])
        plain = early_looks(whole, options.trials)
        widened = [with_wider_intervals(look, WIDENING) for look in plain]
        for metric in (MEAN_KL, TOP1):
            value = whole.values[metric]
            shares = " | ".join(f"{share_holding(looks, metric, value):.1%}" for looks in (plain, widened))
            print(f"| {name} | `{metric.name}` | {value:.3f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
