"""The tokens that a decoder is fed, and the steps in which it gets them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from exportgate.core.limits import Limits

PAD = -1
# Logits of more tokens than this at once can take gigabytes, so longer probes go through the cache in pieces.
LONGEST_STEP = 1100
Row = tuple[int, ...]


def is_image(token: int) -> bool:
    """Return whether a token stands for one of an image's places in a prompt."""
    return token < PAD


def left_padding(row: Row) -> int:
    return next((index for index, token in enumerate(row) if token != PAD), len(row))


def real(row: Row) -> Row:
    return tuple(token for token in row if token != PAD)


@dataclass(frozen=True)
class TokenPlan:
    # Rows of one width. Padding is at their ends.
    rows: tuple[Row, ...]
    # How many columns each call takes. Calls after the first go through the cache.
    steps: tuple[int, ...]
    # Before the last step, row i takes over the cache of row reorder[i], as in beam search.
    reorder: tuple[int, ...] | None = None
    # How many tokens to generate greedily, and whether to do that through the cache.
    generate: int = 0
    cached: bool = True
    # How many positions keep their whole logits.
    keep: int = 16
    # Outputs to compare beside the logits.
    outputs: tuple[str, ...] = ()
    # For each column, how much is added to its position. That reaches far positions with few tokens.
    gaps: tuple[int, ...] = ()
    # A token whose score is lifted over all others at each step of generation, so that the reply is known beforehand.
    favoured: int | None = None

    @classmethod
    def of(cls, *rows: Iterable[int], last_steps: Sequence[int] = (), keep: int = 16) -> "TokenPlan":
        """Short rows are padded on the right. The first step takes whatever `last_steps` leave."""
        full = [tuple(row) for row in rows]
        width = max(map(len, full))
        steps = tuple(size for size in (width - sum(last_steps), *last_steps) if size)
        return cls(tuple(row + (PAD,) * (width - len(row)) for row in full), steps, keep=keep)

    @property
    def width(self) -> int:
        return len(self.rows[0])

    @property
    def size(self) -> int:
        return self.width * len(self.rows)

    @property
    def padded_left(self) -> bool:
        return any(row[0] == PAD for row in self.rows)

    @property
    def padded_right(self) -> bool:
        return any(row[-1] == PAD for row in self.rows)

    @property
    def images(self) -> list[int]:
        """Their tokens, which are below PAD."""
        return sorted({token for row in self.rows for token in row if token < PAD})

    @property
    def farthest(self) -> int:
        """The last position, counting from 1."""
        return self.width + max(self.gaps, default=0)

    def describe(self) -> str:
        parts = [f"length {self.width}"]
        if self.padded_left:
            parts.append(f"left padding {[left_padding(row) for row in self.rows]}")
        if self.padded_right:
            parts.append(f"right padding {[left_padding(row[::-1]) for row in self.rows]}")
        if len(self.steps) > 1:
            runs = [(size, len(list(run))) for size, run in itertools.groupby(self.steps)]
            parts.append("steps " + " + ".join(f"{count} x {size}" if count > 1 else f"{size}" for size, count in runs))
        if self.reorder:
            parts.append(f"rows reordered as {list(self.reorder)}")
        if any(self.gaps):
            parts.append(f"positions up to {self.farthest}")
        if self.images:
            parts.append(f"images in each row {[len({t for t in row if t < PAD}) for row in self.rows]}")
        elif self.size <= 12:
            parts.append("ids " + str([list(row) for row in self.rows]).replace(str(PAD), "pad"))
        return ", ".join(parts)

    def forced(self) -> "TokenPlan":
        return replace(self, generate=0, cached=True, favoured=None)

    def continued(self, tokens: Sequence[int]) -> "TokenPlan":
        steps = (*self.steps, *[1] * len(tokens)) if self.cached else (self.width + len(tokens),)
        return replace(self.forced(), rows=(self.rows[0] + tuple(tokens),), steps=steps)

    def merged(self) -> "TokenPlan":
        """In as few steps as hold no more logits at once than its own do, or than a long prompt's."""
        if self.size > max(LONGEST_STEP, len(self.rows) * max(self.steps)):
            return self
        return replace(self, steps=(self.width - self.steps[-1], self.steps[-1]) if self.reorder else (self.width,))

    def rows_alone(self) -> list["TokenPlan"]:
        return [TokenPlan.of(real(row), keep=1) for row in self.rows]

    def columns(self, start: int, stop: int) -> "TokenPlan":
        """Only these columns, and only the rows that have a token in them."""
        edges = sorted({min(max(edge, start), stop) for edge in itertools.accumulate(self.steps, initial=0)})
        steps = tuple(after - before for before, after in itertools.pairwise(edges))
        rows = tuple(row[start:stop] for row in self.rows if real(row[start:stop]))
        reordered = len(rows) == len(self.rows) and len(steps) > 1 and stop > self.width - self.steps[-1]
        return replace(
            self, rows=rows, steps=steps, reorder=self.reorder if reordered else None, gaps=self.gaps[start:stop]
        )

    def filled(self, left: bool, right: bool) -> "TokenPlan":
        """The same shape, with tokens in place of padding."""

        def fill(row: Row) -> Row:
            spare, start = itertools.cycle([token for token in row if token > PAD] or [0]), left_padding(row)
            return tuple(next(spare) if t == PAD and (left if i < start else right) else t for i, t in enumerate(row))

        return replace(self, rows=tuple(map(fill, self.rows)))

    def fit(self, limits: Limits) -> "TokenPlan":
        """The nearest plan that is inside `limits`."""
        plan = self
        if limits.max_batch and len(plan.rows) > limits.max_batch:
            order = plan.reorder and tuple(reversed(range(limits.max_batch)))
            plan = replace(plan, rows=plan.rows[: limits.max_batch], reorder=order)
        if limits.padding == "none" or (plan.reorder and limits.padding == "right"):
            plan = plan.filled(left=True, right=True)
        elif limits.padding != "any":
            ends = [(real(row), (PAD,) * row.count(PAD)) for row in plan.rows]
            plan = replace(plan, rows=tuple(a + b if limits.padding == "right" else b + a for a, b in ends))
        if limits.max_length and plan.width + plan.generate > limits.max_length:
            generate = min(plan.generate, limits.max_length // 2)
            room, start = limits.max_length - generate, min(map(left_padding, plan.rows))
            if len(plan.steps) > 1 and limits.cache:
                # The last steps are what a plan of the cache is about, so it loses its beginning.
                start = max(start, plan.width - min(left_padding(row[::-1]) for row in plan.rows) - room)
            plan = replace(plan.columns(start, min(plan.width, start + room)), generate=generate)
        if not limits.cache:
            return replace(plan, steps=(plan.width,), reorder=None, cached=not plan.generate)
        alone = len(plan.rows) == 1 and PAD not in plan.rows[0]
        if max(plan.steps[1:], default=1) > 1 and limits.chunks != "any" and not (limits.chunks == "alone" and alone):
            singles = min(len(plan.steps) - 1, 8)
            plan = replace(plan, steps=(plan.width - singles, *[1] * singles))
        return plan

    def simpler(self, first_wrong: tuple[int, int] | None) -> Iterator["TokenPlan"]:
        return (plan for plan in self._simpler(first_wrong) if plan.rows and plan != self)

    def _simpler(self, first_wrong: tuple[int, int] | None) -> Iterator["TokenPlan"]:
        unordered = replace(self, reorder=None)
        if first_wrong:
            yield replace(unordered, rows=(self.rows[first_wrong[0]],)).columns(0, first_wrong[1] + 1)
            yield self.columns(0, first_wrong[1] + 1)
        yield replace(unordered, steps=(self.width,))
        yield unordered
        yield from (replace(unordered, rows=(row,)) for row in self.rows[:2])
        yield from (replace(unordered, rows=self.rows[:i] + self.rows[i + 1 :]) for i in range(len(self.rows)))
        for image in self.images:
            yield replace(self, rows=tuple(tuple(max(0, *row) if t == image else t for t in row) for row in self.rows))
        yield self.filled(left=False, right=True)
        yield self.filled(left=True, right=False)
        if len(self.steps) > 2:
            yield replace(self, steps=(self.width - self.steps[-1], self.steps[-1]))
        if len(self.steps) == 2:
            yield replace(self, steps=(self.width - 1, 1))
        cuts = [self.width - 1, *(self.width >> shift for shift in range(1, self.width.bit_length()))]
        for cut in filter(None, dict.fromkeys(cuts)):
            yield self.columns(cut, self.width)
            yield self.columns(0, self.width - cut)
        largest = max(self.gaps, default=0)
        for cut in (largest >> shift for shift in range(largest.bit_length())):
            yield replace(self, gaps=tuple(min(gap, largest - cut) for gap in self.gaps))

    def reworded(self) -> "TokenPlan":
        """The same plan with other tokens: past the usual special ones if they can be, and none above the largest."""
        size = max(2, 1 + max(map(max, self.rows)))

        def other(token: int, place: int) -> int:
            return token if token <= PAD else (20 + (token + 7 * place + 1) % 11) % size

        rows = [
            tuple(other(token, at + 3 * index) for at, token in enumerate(row)) for index, row in enumerate(self.rows)
        ]
        return replace(self, rows=tuple(rows))
