"""The requests that a cell is timed on."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace

from exportgate.core.limits import Limits
from exportgate.core.quantities import counted
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import ids_of, query_of
from exportgate.pipelines.token_plan import PAD
from exportgate.timing.workload import Workload

# The other sizes that are recorded.
_SHORT_CONTEXT = 16
_LONG_CONTEXT = 512
_OTHER_BATCH = 4
# How many tokens are generated where times have no budget, or where a graph starts again for each token.
FEW_TOKENS = 6


@dataclass(frozen=True)
class Workloads:
    """Chooses the sizes that a cell is timed at, from the matrix, the user's inputs and the artifact's limits."""

    facts: Facts
    limits: Limits
    # The fields of the workload that the matrix sets, and the threads to use if it sets none.
    given: Mapping[str, int]
    default_threads: int
    # The length of a prompt, where that must not follow the user's inputs.
    fixed_length: int | None = None

    @property
    def budgeted(self) -> Workload:
        """The workload that budgets and a baseline are for."""
        length = self.given.get("prompt_tokens") or self.fixed_length
        if not length:
            return self.typical
        return self.fit(replace(self._asked, prompt_tokens=length))

    @property
    def typical(self) -> Workload:
        """The matrix's workload, or else one as long as the user's inputs, cut to what the artifact takes."""
        return self.fit(self._asked)

    @property
    def other_sizes(self) -> dict[str, Workload]:
        """Other context lengths and another batch size, by labels such as "context 16"."""
        brief = replace(self.budgeted, new_tokens=min(self.budgeted.new_tokens, FEW_TOKENS))
        sizes = {}
        if self.facts.decoder or self.facts.samples.vocabulary:
            for tokens in (_SHORT_CONTEXT, _LONG_CONTEXT):
                if self.facts.encoder and self.facts.decoder:
                    sized = self.fit(replace(brief, said=tokens))
                else:
                    sized = self.fit(replace(brief, prompt_tokens=tokens))
                sizes[f"context {sized.said or sized.prompt_tokens}"] = sized
        batched = self.fit(replace(brief, batch=_OTHER_BATCH if brief.batch == 1 else 1))
        if batched.batch != brief.batch:
            sizes[f"batch {batched.batch}"] = batched
        return sizes

    def fit(self, workload: Workload) -> Workload:
        """Return the workload, cut to the batch size and the length that the artifact takes."""
        facts, limits = self.facts, self.limits
        workload = replace(workload, batch=min(workload.batch, limits.max_batch or workload.batch))
        longest = limits.within(Limits(max_length=facts.max_length)).max_length
        if longest is None:
            return workload
        room = longest
        if facts.decoder:
            most_new_tokens = max(1, longest // 2, longest - workload.prompt_tokens)
            workload = replace(workload, new_tokens=min(workload.new_tokens, most_new_tokens))
            room -= workload.new_tokens
        if facts.vision:
            room -= facts.vision.images[0].count
        room = max(1, room)
        return replace(workload, prompt_tokens=min(workload.prompt_tokens, room), said=min(workload.said, room))

    def in_words(self, workload: Workload) -> str:
        """Return a workload as a report says it, such as "1 prompt of 128 tokens, then 32 new tokens, on 2 threads"."""
        facts = self.facts
        if facts.module:
            words = f"{counted(workload.batch, 'row')} of your samples"
        elif facts.encoder and not facts.encoder.reads_tokens:
            words = counted(workload.batch, "input")
        else:
            words = f"{counted(workload.batch, self._kind_of_text)} of {workload.prompt_tokens} tokens"
            if workload.prompt_tokens == self._own_length and "prompt_tokens" not in self.given:
                words += " (the median of your inputs)"
        if facts.vision:
            words += " and an image"
        if facts.decoder:
            words += f", then {workload.new_tokens} new tokens"
        # A server chooses its own threads.
        return f"{words}, on {counted(workload.threads, 'thread')}" if workload.threads else words

    @property
    def _kind_of_text(self) -> str:
        if self.facts.decoder:
            return "prompt"
        return "pair" if query_of(self.facts.samples.builtin[0]) else "text"

    @property
    def _own_length(self) -> int:
        """The median length of the user's texts in tokens, or 0 if the user gave none."""
        own = self.facts.samples.own
        if self.facts.encoder:
            lengths = [len(ids_of(item)) for item in own]
        else:
            lengths = [sum(token > PAD for token in item.opening) for item in own]
        return statistics.median_low([length for length in lengths if length] or [0])

    @property
    def _asked(self) -> Workload:
        """The matrix's workload with its defaults filled in, before it is cut to fit."""
        defaults = {"threads": self.default_threads}
        if self._own_length:
            defaults["prompt_tokens"] = self._own_length
        if not self.limits.cache:
            defaults["new_tokens"] = FEW_TOKENS
        return Workload(**{**defaults, **self.given})
