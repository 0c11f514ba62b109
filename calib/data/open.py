"""From whatever the caller has to a Dataset."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from calib.data import sampling
from calib.data.batches import fill_batches
from calib.data.conform import UNNAMED, conform, match_names
from calib.data.dataset import Dataset, Sample
from calib.data.labels import choose_labeller
from calib.data.loader import run_loader
from calib.data.options import READER_OPTIONS, DataOptions
from calib.data.readers.listing import parts_of, read_files
from calib.data.signature import TensorSpec, input_specs, score_outputs, tensor_spec
from calib.data.source import LABEL, PARTIAL, PICTURE, Labeller, ReadRequest, SampleSource
from calib.data.spool import Spool
from calib.data.supplied import Supplied
from calib.errors import InputError
from calib.graph.files import load_model
from calib.progress import Progress, silent
from calib.user_code import function_name


@dataclass(frozen=True)
class Part:
    """Some of the samples of a file that divides them, as data.yaml does."""

    path: Path
    name: str


DataSource = str | Path | Part | Iterable[Mapping[str, ArrayLike]] | Dataset | None


@dataclass(frozen=True)
class ReadData:
    samples: Dataset
    """All of them, in order, with only the inputs that the data holds."""
    supplied: Supplied
    chosen: Sequence[int]
    """The samples that the limit leaves."""
    recording: Callable[[int], object]
    """Equal for the samples that were cut from one file, or lie in one folder."""


MAX_STREAM_SAMPLES = 200_000
MAX_STREAM_BYTES = 32 * 2**30
"""A generator that yields more than either is taken to be endless."""

# Enough to show a loss of a tenth of a point.
_MOST_SPARE = 100_000
_DEFAULTS = DataOptions()


def split_source(source: DataSource) -> tuple[DataSource, DataSource]:
    """The samples to calibrate on, and those that the source itself sets aside for the gate, or None."""
    if not isinstance(source, str | Path) or (names := parts_of(Path(source))) is None:
        return source, None
    return Part(Path(source), names[0]), Part(Path(source), names[1]) if names[1] else None


def open_dataset(
    source: DataSource,
    model: Path,
    options: DataOptions = _DEFAULTS,
    *,
    graph: ir.Model | None = None,
    labels: bool = True,
    progress: Progress = silent,
) -> Dataset:
    """Name the samples at `source`, and check the first against the model.

    `graph` is the model if it is already loaded, and is not kept. Without `labels`, none are looked up.
    `progress` follows the sources that must be read to their end first: generators and loaders.
    """
    if isinstance(source, Dataset):
        return source
    found = read_data(source, model, options, graph or load_model(model), labels=labels, progress=progress)
    dataset, chosen = (
        found.samples.mapped(lambda one: replace(one, feed=found.supplied.complete(one.feed))),
        found.chosen,
    )
    if len(chosen) == len(dataset):
        return dataset
    rest = np.setdiff1d(sampling.choose(len(dataset), len(chosen) + _MOST_SPARE), chosen)
    return replace(dataset.subset(chosen), spare=dataset.subset(rest.tolist()))


def read_data(
    source: DataSource, model: Path, options: DataOptions, graph: ir.Model, *, labels: bool, progress: Progress
) -> ReadData:
    if options.limit is not None and options.limit < 0:
        raise InputError("--limit", f"{options.limit} is not a number of samples", "Give 1 or more, or 0 for all.")
    supplied = Supplied.parse(input_specs(graph, model), options)
    outputs = tuple(spec for value in graph.graph.outputs if (spec := tensor_spec(value)))
    request = ReadRequest(supplied.inputs, supplied.wanted, options, model, outputs, dict(graph.metadata_props))
    maker = _SampleMaker(request, supplied.taken, score_outputs(graph) if labels else None)

    source, part = (source.path, source.name) if isinstance(source, Part) else (source, None)
    found = _find(source, part, model, request)
    subject = (
        function_name(options.loader) if options.loader else (source if isinstance(source, str | Path) else "data")
    )
    recording: Callable[[int], object] = found.recording if isinstance(found, SampleSource) else lambda index: 0
    if isinstance(found, SampleSource):
        dataset = _from_source(found, maker, subject)
    else:
        dataset = _from_stream(found, maker, subject, None if options.state else options.limit, progress)
    dataset = fill_batches(dataset, supplied.taken, repeat=dataset.labelled or bool(options.state))

    ignores = frozenset(READER_OPTIONS).difference(found.options if isinstance(found, SampleSource) else ())
    chosen = sampling.choose(len(dataset), options.limit)
    if len(chosen) < len(dataset):
        request.warn(sampling.left_out(len(chosen), len(dataset)))
    return ReadData(replace(dataset, ignores=ignores), supplied, chosen, recording)


@dataclass
class _SampleMaker:
    request: ReadRequest
    specs: Sequence[TensorSpec]
    scores: Sequence[TensorSpec] | None
    """None if labels are not wanted."""
    labeller: Labeller | None = None

    def find_labels(self, names: Sequence[str] | None, first: Mapping[str, Any]) -> None:
        if self.scores is not None:
            self.labeller = choose_labeller(names, first, self.scores, self.request)

    def sample(self, index: int, name: str, arrays: Mapping[str, Any], subject: object) -> Sample:
        keys = match_names(
            [key for key in arrays if key not in (LABEL, PARTIAL, PICTURE)], self.request.wanted, subject
        )
        feed = {
            spec.name: conform(arrays[key], spec, subject)
            for spec in self.specs
            if (key := keys.get(spec.name, spec.name)) in arrays
        }
        label = self.labeller(index, name, arrays) if self.labeller else None
        if isinstance(label, str) and PARTIAL in arrays:
            self.request.warn("Recordings that were cut have no transcript, since it is not known which words remain.")
            label = None
        return Sample(name, feed, label, arrays.get(PICTURE))


def _find(source: DataSource, part: str | None, model: Path, request: ReadRequest) -> SampleSource | Iterable[Any]:
    path = Path(source) if isinstance(source, str | Path) else None
    if request.options.loader and (source is None or path is not None):
        return run_loader(request.options.loader, path)
    if path is not None:
        return read_files(path, request, _settings_files(model, request.options), part)
    if isinstance(source, Sequence):
        feeds = source
        return SampleSource(Path(), [_feed_name(i) for i in range(len(feeds))], lambda i: _arrays(feeds[i], i, request))
    if isinstance(source, Iterable) and not isinstance(source, Mapping):
        return source
    if source is not None:
        raise InputError("data", f"is a {type(source).__name__}", "Give a path, or an iterable of feeds.")
    if request.wanted:
        raise InputError("--data", "no samples were given", "Pass --data PATH, or --loader file.py:function.")
    return SampleSource(Path(), [_feed_name(0)], lambda index: {})


def _settings_files(model: Path, options: DataOptions) -> list[Path]:
    settings = [model, options.labels, options.tokenizer, options.preprocess, *(value for _, value in options.inputs)]
    return [Path(file) for file in settings if file and len(str(file)) < 4096]


def _from_source(source: SampleSource, maker: _SampleMaker, subject: object) -> Dataset:
    request = maker.request

    def arrays(index: int) -> Mapping[str, Any] | None:
        with request.skipping():
            return source.read(index)
        return None

    def read(index: int) -> Sample | None:
        with request.skipping():
            name = source.names[index]
            return maker.sample(index, name, source.read(index), source.folder / name)
        return None

    first = next((found for index in range(len(source.names)) if (found := arrays(index)) is not None), None)
    if source.find_labels and maker.scores is not None and request.options.labels is None:
        maker.labeller = source.find_labels()
    elif first is not None:
        maker.find_labels(source.names, first)
    dataset = Dataset(source.names, read, maker.labeller is not None, request.warnings)
    if first is None or next(iter(dataset), None) is None:
        raise _nothing_usable(subject, request)
    return dataset


def _from_stream(
    feeds: Iterable[Any], maker: _SampleMaker, subject: object, limit: int | None, progress: Progress
) -> Dataset:
    request, spool = maker.request, Spool()
    kept: list[tuple[float, int]] = []  # a heap with the highest rank, the next to go, on top
    count = size = 0
    for index, feed, rank in zip(itertools.count(), feeds, sampling.ranks()):
        if index >= MAX_STREAM_SAMPLES or size > MAX_STREAM_BYTES:
            cause = f"has not ended after {index:,} samples and {size / 2**30:,.1f} GiB"
            if not limit:
                raise InputError(
                    subject, cause, "Make it stop, as itertools.islice does, or save the samples as files."
                )
            request.warn(f"The stream of samples {cause}, and the rest was not read.")
            break
        count += 1
        progress("Reading samples", count, None)
        arrays = _arrays(feed, index, request)
        if index == 0:
            maker.find_labels(None, arrays)
        sample = None
        with request.skipping():
            sample = maker.sample(index, _feed_name(index), arrays, _feed_name(index))
        if sample is None:
            continue
        size += sample.nbytes
        if not limit or len(kept) < limit:
            heapq.heappush(kept, (-rank, spool.add(sample)))
        elif rank < -kept[0][0]:
            spool.remove(heapq.heapreplace(kept, (-rank, spool.add(sample)))[1])
    if not kept:
        raise _nothing_usable(subject, request)
    if len(kept) == limit and limit < count:
        request.warn(sampling.left_out(limit, count))
    return spool.dataset(maker.labeller is not None, request.warnings)


def _arrays(feed: Any, index: int, request: ReadRequest) -> Mapping[str, Any]:
    """A feed is a mapping, or one array for a model with one input, and may come in a pair with its label."""
    if isinstance(feed, tuple) and len(feed) == 2 and (isinstance(feed[0], Mapping) or len(request.wanted) == 1):
        return {**_arrays(feed[0], index, request), LABEL: feed[1]}
    if isinstance(feed, Mapping):
        return {LABEL if key in request.label_names else key: value for key, value in feed.items()}
    if hasattr(feed, "__array__"):
        return {UNNAMED: feed}
    raise InputError(_feed_name(index), f"is a {type(feed).__name__}", "Give a dict from input names to arrays.")


def _feed_name(index: int) -> str:
    return f"feed[{index}]"


def _nothing_usable(subject: object, request: ReadRequest) -> InputError:
    if request.options.skip_bad and request.warnings:
        return InputError(
            subject, f"holds no usable sample. {request.warnings[-1]}", "Run without --skip-bad for the fix."
        )
    return InputError(subject, "holds no samples", "Give at least one.")
