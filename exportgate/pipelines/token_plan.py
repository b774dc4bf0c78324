"""The tokens that a decoder is fed, and the steps in which it gets them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from exportgate.core.limits import Limits

# Stands for padding in a row. The numbers below it stand for images.
PAD = -1
# Logits of more tokens than this at once can take gigabytes, so longer probes go through the cache in pieces.
LONGEST_STEP = 1100
# An artifact that takes one token per cached step gets at most this many in place of a plan's longer steps.
_MOST_SINGLE_STEPS = 8
# A description lists the ids of a plan that has at most this many.
_MOST_LISTED_IDS = 12

Row = tuple[int, ...]


def is_image(token: int) -> bool:
    """Return whether a token stands for one of an image's places in a prompt."""
    return token < PAD


def left_padding(row: Row) -> int:
    """Return how many pads a row begins with."""
    return next((index for index, token in enumerate(row) if token != PAD), len(row))


def right_padding(row: Row) -> int:
    """Return how many pads a row ends with."""
    return left_padding(row[::-1])


def real(row: Row) -> Row:
    """Return a row without its padding."""
    return tuple(token for token in row if token != PAD)


def halvings(number: int) -> list[int]:
    """Return half of a number, a quarter of it, and so on down to 1."""
    return [number >> shift for shift in range(1, number.bit_length())]


@dataclass(frozen=True)
class TokenPlan:
    """A batch of tokens for a decoder, and how to feed it."""

    # Rows of one width. Padding is at their ends.
    rows: tuple[Row, ...]
    # How many columns each step takes. Steps after the first go through the cache.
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
        """Return a plan of these rows, padded on the right. Its first step takes whatever `last_steps` leave."""
        unpadded = [tuple(row) for row in rows]
        width = max(len(row) for row in unpadded)
        padded = tuple(row + (PAD,) * (width - len(row)) for row in unpadded)
        steps = (width - sum(last_steps), *last_steps)
        return cls(padded, tuple(size for size in steps if size), keep=keep)

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.rows[0])

    @property
    def size(self) -> int:
        """The number of tokens, with padding."""
        return self.width * len(self.rows)

    @property
    def padded_left(self) -> bool:
        """Whether any row begins with padding."""
        return any(row[0] == PAD for row in self.rows)

    @property
    def padded_right(self) -> bool:
        """Whether any row ends with padding."""
        return any(row[-1] == PAD for row in self.rows)

    @property
    def images(self) -> list[int]:
        """The tokens of the distinct images in its rows."""
        return sorted({token for row in self.rows for token in row if is_image(token)})

    @property
    def farthest(self) -> int:
        """The last position, counting from 1."""
        return self.width + max(self.gaps, default=0)

    def describe(self) -> str:
        """Return the plan's shape in words, for a message."""
        parts = [f"length {self.width}"]
        if self.padded_left:
            parts.append(f"left padding {[left_padding(row) for row in self.rows]}")
        if self.padded_right:
            parts.append(f"right padding {[right_padding(row) for row in self.rows]}")
        if len(self.steps) > 1:
            parts.append("steps " + _describe_steps(self.steps))
        if self.reorder:
            parts.append(f"rows reordered as {list(self.reorder)}")
        if any(self.gaps):
            parts.append(f"positions up to {self.farthest}")
        if self.images:
            counts = [len(set(filter(is_image, row))) for row in self.rows]
            parts.append(f"images in each row {counts}")
        elif self.size <= _MOST_LISTED_IDS:
            ids = str([list(row) for row in self.rows])
            parts.append("ids " + ids.replace(str(PAD), "pad"))
        return ", ".join(parts)

    def forced(self) -> "TokenPlan":
        """Return the plan without any free generation."""
        return replace(self, generate=0, cached=True, favoured=None)

    def continued(self, tokens: Sequence[int]) -> "TokenPlan":
        """Return the steps that generating `tokens` took, as a forced plan."""
        one_by_one = self.steps + (1,) * len(tokens)
        steps = one_by_one if self.cached else (self.width + len(tokens),)
        return replace(self.forced(), rows=(self.rows[0] + tuple(tokens),), steps=steps)

    def merged(self) -> "TokenPlan":
        """Return the plan in the fewest steps, unless that would hold too many logits at once.

        Too many is more than LONGEST_STEP positions, and more than its largest step has already.
        """
        largest_step = len(self.rows) * max(self.steps)
        if self.size > max(LONGEST_STEP, largest_step):
            return self
        if self.reorder:
            return self._in_two_steps()
        return replace(self, steps=(self.width,))

    def rows_alone(self) -> list["TokenPlan"]:
        """Return a plan for each row alone, unpadded and in one step."""
        return [TokenPlan.of(real(row), keep=1) for row in self.rows]

    def columns(self, start: int, stop: int) -> "TokenPlan":
        """Return only these columns, of only the rows that have a token in them."""
        edges = itertools.accumulate(self.steps, initial=0)
        kept_edges = sorted({min(max(edge, start), stop) for edge in edges})
        steps = tuple(after - before for before, after in itertools.pairwise(kept_edges))
        rows = tuple(row[start:stop] for row in self.rows if real(row[start:stop]))
        reaches_last_step = stop > self.width - self.steps[-1]
        can_reorder = len(rows) == len(self.rows) and len(steps) > 1 and reaches_last_step
        reorder = self.reorder if can_reorder else None
        return replace(self, rows=rows, steps=steps, reorder=reorder, gaps=self.gaps[start:stop])

    def filled(self, left: bool, right: bool) -> "TokenPlan":
        """Return the same shape with tokens in place of the padding on the chosen sides."""
        return replace(self, rows=tuple(_filled(row, left, right) for row in self.rows))

    def reworded(self) -> "TokenPlan":
        """Return the same plan with other text. No new id is above its largest or 1, so a model takes them all."""
        vocabulary = max(2, 1 + max(max(row) for row in self.rows))
        rows = []
        for index, row in enumerate(self.rows):
            rows.append(tuple(_other_token(token, at + 3 * index, vocabulary) for at, token in enumerate(row)))
        return replace(self, rows=tuple(rows))

    # Fitting to an artifact.

    def fit(self, limits: Limits) -> "TokenPlan":
        """Return the nearest plan that is inside `limits`."""
        return self._fit_batch(limits)._fit_padding(limits)._fit_length(limits)._fit_steps(limits)._fit_ids(limits)

    def _fit_batch(self, limits: Limits) -> "TokenPlan":
        if not limits.max_batch or len(self.rows) <= limits.max_batch:
            return self
        reorder = tuple(reversed(range(limits.max_batch))) if self.reorder else None
        return replace(self, rows=self.rows[: limits.max_batch], reorder=reorder)

    def _fit_padding(self, limits: Limits) -> "TokenPlan":
        if limits.padding == "any":
            return self
        # Rows that go on after they are reordered cannot end in padding.
        if limits.padding == "none" or (self.reorder and limits.padding == "right"):
            return self.filled(left=True, right=True)
        rows = []
        for row in self.rows:
            pads = (PAD,) * row.count(PAD)
            rows.append(real(row) + pads if limits.padding == "right" else pads + real(row))
        return replace(self, rows=tuple(rows))

    def _fit_length(self, limits: Limits) -> "TokenPlan":
        if not limits.max_length or self.width + self.generate <= limits.max_length:
            return self
        generate = min(self.generate, limits.max_length // 2)
        room = limits.max_length - generate
        start = min(left_padding(row) for row in self.rows)
        if len(self.steps) > 1 and limits.cache:
            # The last steps are what a plan of the cache is about, so it loses its beginning.
            end = self.width - min(right_padding(row) for row in self.rows)
            start = max(start, end - room)
        return replace(self.columns(start, min(self.width, start + room)), generate=generate)

    def _fit_steps(self, limits: Limits) -> "TokenPlan":
        """Return the plan in one step if there is no cache, or in single tokens if the cache takes no chunks."""
        if not limits.cache:
            return replace(self, steps=(self.width,), reorder=None, cached=not self.generate)
        is_one_unpadded_row = len(self.rows) == 1 and PAD not in self.rows[0]
        takes_chunks = limits.chunks == "any" or (limits.chunks == "alone" and is_one_unpadded_row)
        has_chunks = any(size > 1 for size in self.steps[1:])
        if takes_chunks or not has_chunks:
            return self
        singles = min(len(self.steps) - 1, _MOST_SINGLE_STEPS)
        return replace(self, steps=(self.width - singles, *[1] * singles))

    def _fit_ids(self, limits: Limits) -> "TokenPlan":
        if limits.vocabulary is None and not limits.unfed_ids:
            return self

        def fitted(token: int) -> int:
            token = min(token, limits.vocabulary - 1) if limits.vocabulary else token
            while token in limits.unfed_ids:
                token -= 1
            return token

        return replace(self, rows=tuple(tuple(map(fitted, row)) for row in self.rows))

    # Shrinking a failure.

    def simpler(self, first_wrong: tuple[int, int] | None) -> Iterator["TokenPlan"]:
        """Yield smaller plans that may fail in the same way, boldest first. `first_wrong` is a row and a column."""
        candidates = itertools.chain(
            self._up_to(first_wrong),
            self._with_fewer_rows(),
            self._with_plainer_rows(),
            self._with_fewer_steps(),
            self._with_fewer_columns(),
            self._with_smaller_gaps(),
        )
        return (plan for plan in candidates if plan.rows and plan != self)

    def _up_to(self, first_wrong: tuple[int, int] | None) -> Iterator["TokenPlan"]:
        """Yield the plan cut off after the first wrong position: with that row alone, and then with every row."""
        if first_wrong:
            row, column = first_wrong
            yield replace(self, rows=(self.rows[row],), reorder=None).columns(0, column + 1)
            yield self.columns(0, column + 1)

    def _with_fewer_rows(self) -> Iterator["TokenPlan"]:
        """Yield the plan without its reordering, which ties the rows together, and then with fewer rows too."""
        unordered = replace(self, reorder=None)
        yield replace(unordered, steps=(self.width,))
        yield unordered
        for row in self.rows[:2]:
            yield replace(unordered, rows=(row,))
        for index in range(len(self.rows)):
            yield replace(unordered, rows=self.rows[:index] + self.rows[index + 1 :])

    def _with_plainer_rows(self) -> Iterator["TokenPlan"]:
        for image in self.images:
            yield replace(self, rows=tuple(_without_image(row, image) for row in self.rows))
        yield self.filled(left=False, right=True)
        yield self.filled(left=True, right=False)

    def _with_fewer_steps(self) -> Iterator["TokenPlan"]:
        if len(self.steps) > 2:
            yield self._in_two_steps()
        if len(self.steps) == 2:
            yield replace(self, steps=(self.width - 1, 1))

    def _with_fewer_columns(self) -> Iterator["TokenPlan"]:
        for cut in dict.fromkeys([self.width - 1, *halvings(self.width)]):
            if cut:
                yield self.columns(cut, self.width)
                yield self.columns(0, self.width - cut)

    def _with_smaller_gaps(self) -> Iterator["TokenPlan"]:
        largest = max(self.gaps, default=0)
        if largest:
            for cut in (largest, *halvings(largest)):
                yield replace(self, gaps=tuple(min(gap, largest - cut) for gap in self.gaps))

    def _in_two_steps(self) -> "TokenPlan":
        """Return the plan with all its steps but the last joined into one."""
        return replace(self, steps=(self.width - self.steps[-1], self.steps[-1]))


def _describe_steps(steps: Sequence[int]) -> str:
    """Return steps as a sum, such as "17 + 16 x 1"."""
    terms = []
    for size, run in itertools.groupby(steps):
        count = len(list(run))
        terms.append(f"{count} x {size}" if count > 1 else f"{size}")
    return " + ".join(terms)


def _filled(row: Row, left: bool, right: bool) -> Row:
    """Return a row with its own text, repeated, in place of the padding on the chosen sides."""
    spare = itertools.cycle([token for token in row if token > PAD] or [0])
    first_real = left_padding(row)
    tokens = []
    for column, token in enumerate(row):
        is_on_chosen_side = left if column < first_real else right
        tokens.append(next(spare) if token == PAD and is_on_chosen_side else token)
    return tuple(tokens)


def _without_image(row: Row, image: int) -> Row:
    text_token = max(0, *row)
    return tuple(text_token if token == image else token for token in row)


def _other_token(token: int, place: int, vocabulary: int) -> int:
    if token <= PAD:
        return token
    # Ids from 20 to 30 are past the usual special ones, and nearly every vocabulary has them.
    return (20 + (token + 7 * place + 1) % 11) % vocabulary
