"""The probes of a vision-language model: those of any causal model, and others with images in their prompts."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from exportgate.core.errors import GateError
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.image_tokens import with_whole_images
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import IMAGE_FEATURES
from exportgate.pipelines.probe import Probe, tower_alone
from exportgate.pipelines.token_plan import PAD, TokenPlan, is_image
from exportgate.probes.decoder_probes import DecoderProbeMaker

# Drawn cases end when they have had this many tokens, since one image may take a thousand.
_DRAWN_CASES = 12
_DRAWN_TOKENS = 4000


class VisionLanguageProbeMaker(DecoderProbeMaker):
    """Adds probes with images to the groups of a causal language model."""

    def group(self, name: str) -> list[Probe]:
        with_images = [probe for probe in self._with_images.get(name, ()) if self._keeps_an_image(probe)]
        return [*super().group(name), *with_images]

    def not_reached(self) -> list[str]:
        unreached = super().not_reached()
        every = {probe for probes in self._with_images.values() for probe in probes}
        lost = sum(not self._keeps_an_image(probe) for probe in every)
        if lost:
            unreached.append(f"images in {lost} of the probes")
        return unreached

    @cached_property
    def _with_images(self) -> dict[str, list[Probe]]:
        """The probes that have images, by the group that they join."""
        samples = self.facts.samples
        # Images have the lowest tokens, so a prompt's least token is an image's if it has any.
        image_prompts = [item for item in samples.builtin if is_image(min(item.opening))]
        one_image = samples.alone[0].opening
        other_image = samples.alone[1].opening
        two_images = image_prompts[1].opening
        no_image = samples.builtin[0].opening

        prompt = self._after_prompts("a prompt with an image", [one_image])
        if not self._keeps_an_image(prompt):
            room = f"takes at most {self.limits.max_length} tokens, and a prompt with one image has {len(one_image)}"
            raise GateError(f"The artifact {room}. Export it for longer inputs.")

        mixed = self._after_prompts("rows with one, none and two images", [one_image, no_image, two_images])
        right_padded = Probe("images and right padding", plan=TokenPlan.of(no_image, other_image))
        second_turn = self._after_prompts("a second image, through the cache", [one_image + other_image], [1])
        beams = self._after_prompts("reordered rows with images", [one_image, no_image, other_image], [1, 1])
        after_padding = self._after_prompts("decoding after images and padding", [no_image, other_image], [1] * 3)
        replies = [self.whole(f"a reply to {item.label[:60]!r}", [item]) for item in image_prompts]
        return {
            "text": [_vision_encoder_alone(samples.alone[0]), prompt],
            "degenerate": [replace(_vision_encoder_alone(item), tentative=True) for item in samples.blank],
            "decode": [self._after_prompts("one token per step, after two images", [two_images], [1] * 6)],
            "chunks": [second_turn.with_plan(steps=(len(one_image), len(other_image), 1))],
            "padded_decode": [after_padding],
            "reordered": [beams.with_plan(reorder=(2, 0, 0))],
            "stepwise": [self._after_prompts("steps after an image", [one_image], [1, 5, 1])],
            "edges": [_vision_encoder_alone(item) for item in samples.alone[1:]],
            "padded": [mixed, right_padded],
            "batched": [mixed],
            "drawn": self._drawn_images(),
            "natural": replies,
            "scored": replies,
        }

    def _after_prompts(self, name: str, prompts: Sequence[Tokens], steps: Sequence[int] = ()) -> Probe:
        """Return a probe of these prompts, padded on the left, and then `steps` of natural text."""
        rows = [prompt + self._row_tokens(sum(steps), row) for row, prompt in enumerate(prompts)]
        return Probe(name, plan=TokenPlan.of(*_padded_on_the_left(rows), last_steps=steps))

    def _drawn_images(self) -> list[Probe]:
        """Return rows of prompts with images of any size, and of plain text, in any order."""
        chance = random.Random(self.seed)
        tokens = 0
        probes = []
        for number in range(1, _DRAWN_CASES + 1):
            plan = self._draw_plan(chance)
            if tokens + plan.size <= _DRAWN_TOKENS:
                tokens += plan.size
                probes.append(Probe(f"drawn images {number} of seed {self.seed}", plan=plan))
        return probes

    def _draw_plan(self, chance: random.Random) -> TokenPlan:
        steps = [chance.randint(1, 3) for _ in range(chance.randint(0, 2))]
        rows = []
        for row in range(chance.randint(1, 3)):
            fewest_images = 1 if row == 0 else 0
            prompts = chance.choices(self.facts.samples.alone, k=chance.randint(fewest_images, 3))
            words = self._row_tokens(chance.randint(1, 9) + sum(steps), offset=chance.randrange(99))
            rows.append(tuple(token for prompt in prompts for token in prompt.opening) + words)
        extra_padding = chance.choice([0, 0, 5])
        shuffled = chance.sample(rows, len(rows))
        return TokenPlan.of(*_padded_on_the_left(shuffled, extra_padding), last_steps=steps, keep=4)

    def _keeps_an_image(self, probe: Probe) -> bool:
        """Return whether a whole image is left in the probe once it is cut to the artifact's limits."""
        if probe.output == IMAGE_FEATURES:
            return True
        plan = probe.fit(self.limits).plan
        assert plan
        return bool(with_whole_images(plan, self.facts.vision).images)


def _padded_on_the_left(rows: Sequence[Tokens], extra: int = 0) -> list[Tokens]:
    width = max(len(row) for row in rows) + extra
    return [(PAD,) * (width - len(row)) + row for row in rows]


def _vision_encoder_alone(prompt: Item) -> Probe:
    image_label = prompt.label.partition(" + ")[0]
    return tower_alone(f"the vision encoder alone, on {image_label}", min(prompt.opening))
