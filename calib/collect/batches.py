"""Grouping samples into the batches that are run."""

import zlib

import numpy as np
import onnx_ir as ir

from calib.collect.statistics import BatchSummary
from calib.data.dataset import Dataset, Feed, Sample

Group = list[tuple[int, Sample]]
"""Samples of equal shape, each with its position in the data."""


def can_stack(model: ir.Model) -> bool:
    """Whether every input leaves the size of its first axis open."""
    shapes = [value.shape for value in model.graph.inputs]
    return bool(shapes) and all(shape is None or (len(shape) and not isinstance(shape[0], int)) for shape in shapes)


def windows(count: int, batch_size: int) -> list[range]:
    """Batches never reach across these runs of positions, so a shard or a resumed run forms the same ones."""
    return [range(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]


def read_groups(samples: Dataset, window: range) -> list[Group]:
    """The window's samples, grouped by shape."""
    groups: dict[object, Group] = {}
    for position in window:
        if (sample := samples.read(position)) is not None:
            shapes = sorted((name, array.shape) for name, array in sample.feed.items())
            key = tuple(shapes) if all(shape for _, shape in shapes) else position
            groups.setdefault(key, []).append((position, sample))
    return list(groups.values())


def stack(group: Group) -> Feed:
    feeds = [sample.feed for _, sample in group]
    return feeds[0] if len(feeds) == 1 else {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def describe(group: Group) -> BatchSummary:
    return BatchSummary(group[0][0], tuple(s.name for _, s in group), tuple(digest(sample.feed) for _, sample in group))


def digest(feed: Feed) -> int:
    """Several times quicker than `Sample.sha256`. Statistics store it, so it must not change."""
    checksum = 0
    for _, array in sorted(feed.items()):
        is_text = array.dtype.kind in "OU"
        checksum = zlib.crc32(
            ascii(array.tolist()).encode() if is_text else array.ravel().view(np.uint8).data, checksum
        )
    return checksum
