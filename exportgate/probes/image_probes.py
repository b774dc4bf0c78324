"""A vision-language model's probes that have images. They join the groups that any causal model has."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.pipelines.facts import Item, VisionFacts
from exportgate.pipelines.image_tokens import with_whole_images
from exportgate.pipelines.pipeline import IMAGE_FEATURES
from exportgate.pipelines.probe import Probe, tower_alone
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.probes.probe_maker import ProbeMaker

# Drawn cases end when they have had this many tokens, since one image may take a thousand.
_DRAWN, _DRAWN_TOKENS = 12, 4000


def image_probes(make: ProbeMaker, facts: VisionFacts, seed: int) -> tuple[dict[str, list[Probe]], int]:
    """By group, those that keep an image within the artifact's limits; and how many do not."""
    samples = make.facts.samples
    asked = [item for item in samples.builtin if min(item.opening) < PAD]
    one, other = (item.opening for item in samples.alone[:2])
    two, text = asked[1].opening, samples.builtin[0].opening

    def rows(name: str, *prompts: Sequence[int], steps: Sequence[int] = (), left: bool = True) -> Probe:
        """The last `steps` are of words after the prompts."""
        full = [(*each, *make.words(sum(steps), 37 * row)) for row, each in enumerate(prompts)]
        width = max(map(len, full))
        padded = ((PAD,) * (width - len(row)) * left + row for row in full)
        return Probe(name, plan=TokenPlan.of(*padded, last_steps=steps))

    mixed = rows("rows with one, none and two images", one, text, two)
    turn = rows("a second image, through the cache", (*one, *other), steps=[1])
    turn = replace(turn, plan=turn.plan and replace(turn.plan, steps=(len(one), len(other), 1)))
    moved = rows("reordered rows with images", one, text, other, steps=[1, 1])
    groups = {
        "text": [*map(_tower_alone, samples.alone[:1]), rows("a prompt with an image", one)],
        "decode": [rows("one token per step, after two images", two, steps=[1] * 6)],
        "chunks": [turn],
        "padded_decode": [rows("decoding after images and padding", text, other, steps=[1] * 3)],
        "reordered": [replace(moved, plan=moved.plan and replace(moved.plan, reorder=(2, 0, 0)))],
        "stepwise": [rows("steps after an image", one, steps=[1, 5, 1])],
        "edges": list(map(_tower_alone, samples.alone[1:])),
        "padded": [mixed, rows("images and right padding", text, other, left=False)],
        "batched": [mixed],
        "drawn": list(_drawn(make, seed)),
        "natural": [make.whole(f"a reply to {item.label[:60]!r}", [item]) for item in asked],
    }
    groups["scored"] = groups["natural"]
    kept = {name: [each for each in group if _survives(each, make.limits, facts)] for name, group in groups.items()}
    if kept["text"] != groups["text"]:
        room = f"takes at most {make.limits.max_length} tokens, and a prompt with one image has {len(one)}"
        raise GateError(f"The artifact {room}. Export it for longer inputs.")
    return kept, len({each for name, group in groups.items() for each in group if each not in kept[name]})


def _tower_alone(item: Item) -> Probe:
    return tower_alone(f"the vision encoder alone, on {item.label.partition(' + ')[0]}", min(item.opening))


def _drawn(make: ProbeMaker, seed: int) -> Iterator[Probe]:
    """Rows of prompts with images of any size, and of plain text, in any order."""
    chance, spent = random.Random(seed), 0
    for number in range(1, _DRAWN + 1):
        steps, rows = [chance.randint(1, 3) for _ in range(chance.randint(0, 2))], []
        for row in range(chance.randint(1, 3)):
            shown = chance.choices(make.facts.samples.alone, k=chance.randint(not row, 3))
            words = make.words(chance.randint(1, 9) + sum(steps), chance.randrange(99))
            rows.append((*(token for item in shown for token in item.opening), *words))
        width = max(map(len, rows)) + chance.choice([0, 0, 5])
        padded = [(PAD,) * (width - len(row)) + row for row in chance.sample(rows, len(rows))]
        if (plan := TokenPlan.of(*padded, last_steps=steps, keep=4)).size + spent <= _DRAWN_TOKENS:
            spent += plan.size
            yield Probe(f"drawn images {number} of seed {seed}", plan=plan)


def _survives(probe: Probe, limits: Limits, facts: VisionFacts) -> bool:
    plan = probe.fit(limits).plan
    return probe.output == IMAGE_FEATURES or bool(plan and with_whole_images(plan, facts).images)
