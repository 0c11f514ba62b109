"""Filling the batch of a model that was exported with a fixed batch size."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calib.data.dataset import Dataset, Feed, Sample
from calib.data.signature import TensorSpec, describe
from calib.data.source import check_size
from calib.errors import InputError

MAX_FILLED_BATCH = 2**16
"""Far above any batch that a model is served with."""


def fill_batches(dataset: Dataset, specs: Sequence[TensorSpec], *, repeat: bool) -> Dataset:
    """Join single rows into whole batches, or with `repeat` fill a batch from each, which keeps its label and place."""
    if all((spec.fixed(0) or 1) == 1 for spec in specs):
        return dataset
    first = next(iter(dataset), None)
    short = [] if first is None else _misfits(first.feed, specs)
    if not short:
        return replace(dataset, read=lambda index: _checked(dataset.read(index), specs))

    size = short[0].fixed(0) or 1
    if size > MAX_FILLED_BATCH:
        cause = f"the model takes batches of exactly {size:,}, and calib fills at most {MAX_FILLED_BATCH:,} rows"
        raise InputError(short[0].name, cause, "Export it with an open or smaller batch, or give whole batches.")
    step = 1 if repeat else size
    how = "each sample is repeated to fill one" if repeat else "samples are joined, with repeats to fill the last"
    dataset.warnings.append(f"The model takes batches of exactly {size}, so {how}.")
    # Whatever has a batch axis must grow with the rest, whether or not the model fixes that axis.
    joined = [spec.name for spec in specs if spec in short or (spec.shape and spec.fixed(0) is None)]

    check_size(
        f"a batch of {size:,}",
        size * sum(first.feed[name].nbytes for name in joined if name in first.feed) if first else 0,
    )

    def read(batch: int) -> Sample | None:
        members = list(dataset.subset(range(batch * step, min(batch * step + step, len(dataset)))))
        if not members:
            return None
        feed = dict(members[0].feed)
        for name in feed.keys() & joined:
            rows = [members[row % len(members)].feed[name] for row in range(size)]
            if len({row.shape for row in rows}) > 1:
                cause = f"{name} differs in shape between the {size} samples that must share a batch"
                raise InputError(members[0].name, cause, "Give samples of one shape.")
            feed[name] = np.concatenate(rows)
        return _checked(replace(members[0], name=dataset.names[batch * step], feed=feed), specs)

    return replace(dataset, names=dataset.names[::step], read=read)


def _misfits(feed: Feed, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in specs if spec.name in feed and not spec.accepts(feed[spec.name].shape)]


def _checked(sample: Sample | None, specs: Sequence[TensorSpec]) -> Sample | None:
    if sample is not None and (misfits := _misfits(sample.feed, specs)):
        array = sample.feed[misfits[0].name]
        cause = f"the model wants {misfits[0]}, but got {describe(array.dtype, array.shape)}"
        raise InputError(sample.name, cause, "Give every sample as a whole batch, or every one as a single row.")
    return sample
