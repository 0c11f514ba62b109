"""From whatever the caller has to a Dataset."""

import random
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from calib.data.conform import UNNAMED, conform_feed
from calib.data.dataset import Dataset, Sample
from calib.data.options import DataOptions
from calib.data.signature import input_specs
from calib.data.spool import spool
from calib.errors import InputError
from calib.graph.files import load_model

DataSource = str | Path | Iterable[Mapping[str, ArrayLike]] | Dataset | None


def open_dataset(
    source: DataSource,
    model: Path,
    options: DataOptions = DataOptions(),  # noqa: B008
    *,
    graph: ir.Model | None = None,
    labels: bool = True,
) -> Dataset:
    if isinstance(source, Dataset):
        return source
    specs = input_specs(graph or load_model(model), model)
    if source is None:
        raise InputError("--data", "no data was given", "Pass --data or --loader.")
    if not isinstance(source, str | Path):
        return spool((Sample(f"feed {i}", conform_feed(f, specs, i)) for i, f in enumerate(source)), options.limit, [])
    files = sorted(Path(source).glob("*.np[yz]"))
    if not files:
        raise InputError(source, "holds no samples", "Give a folder of .npz or .npy files.")

    def read(index: int) -> Sample:
        loaded = np.load(files[index])
        arrays = {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return Sample(files[index].name, conform_feed(arrays, specs, files[index]))

    dataset = Dataset([file.name for file in files], read)
    if options.limit and options.limit < len(files):
        return dataset.subset(sorted(random.Random(0).sample(range(len(files)), options.limit)))
    return dataset
