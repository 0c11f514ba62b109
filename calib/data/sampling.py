"""Choosing a seeded sample across a whole set.

Each position gets a random rank, and the lowest ranks are kept. A stream of unknown length therefore ends up with
the same samples as a folder of them does.
"""

from collections.abc import Iterator, Sequence

import numpy as np

_SEED = 0


def ranks() -> Iterator[float]:
    generator = np.random.default_rng(_SEED)
    while True:
        yield from generator.random(1024).tolist()


def choose(count: int, limit: int | None) -> Sequence[int]:
    """At most `limit` positions, in order."""
    if not limit or count <= limit:
        return range(count)
    return sorted(np.argpartition(np.random.default_rng(_SEED).random(count), limit)[:limit].tolist())


def further_draws(drawn: int, spare: int) -> Iterator[list[int]]:
    """Positions among the spare samples, in a seeded order. Each draw halves the width of an interval.

    Every look at the samples is another chance to be wrong, so there are few.
    """
    order, start = np.random.default_rng(_SEED).permutation(spare).tolist(), 0
    while start < spare:
        count = 3 * max(drawn + start, 1)
        yield sorted(order[start : start + count])
        start += count


def left_out(limit: int, count: int) -> str:
    return f"Used a seeded sample of {limit:,} of the {count:,} samples. Pass --limit 0 to use them all."
