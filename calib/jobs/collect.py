"""Statistics of a model's activations, as a file."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from calib.collect.batches import digest
from calib.collect.collector import gather, warm_up
from calib.collect.file import load_with_header, save_checkpoint, save_statistics
from calib.collect.statistics import Origin, Statistics
from calib.collect.summary import Summary, summarize
from calib.data.dataset import Dataset
from calib.data.open import DataSource, open_dataset
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.files import check_outputs, is_plain_file, not_ours
from calib.graph.topology import Topology
from calib.jobs.float_model import FloatModel, check_has_layers, given_paths
from calib.progress import Progress, silent
from calib.runtime.cluster import check_reachable
from calib.runtime.machine import Machine

_RECHECKED_BATCHES = 4


def collect_statistics(
    model: Path,
    data: DataSource,
    output: Path,
    *,
    data_options: DataOptions,
    machine: Machine,
    batch_size: int = 1,
    shard: tuple[int, int] = (0, 1),
    resume: bool = False,
    progress: Progress = silent,
) -> Summary:
    """For a model that is one file."""
    source = FloatModel(model, machine.threads)
    checkpoint = Path(f"{output}.checkpoint")
    check_outputs([output, checkpoint], [*source.files, *given_paths(data, data_options.tokenizer)])
    if os.path.lexists(checkpoint) and not _is_checkpoint(checkpoint):
        raise not_ours([checkpoint])
    samples = open_dataset(data, source.path, data_options, graph=source.graph, labels=False, progress=progress)
    check_reachable(machine)
    warm_up(machine)
    progress("Preparing the model", 0, None)
    prepared, origin = source.prepared_for(samples)
    del source
    topology = Topology(prepared.model)
    check_has_layers(prepared.path, topology)
    job = {"samples": _names_digest(samples), "batch_size": batch_size, "shard": list(shard)}
    statistics = gather(
        topology,
        origin,
        samples,
        machine,
        batch_size=batch_size,
        shard=shard,
        earlier=_resumed(checkpoint, origin, job, samples) if resume and checkpoint.exists() else None,
        checkpoint=lambda so_far: save_checkpoint(so_far, checkpoint, job),
        progress=progress,
    )
    save_statistics(statistics, output)
    checkpoint.unlink(missing_ok=True)
    summary = summarize(statistics)
    return replace(summary, warnings=(*samples.warnings, *summary.warnings))


def _is_checkpoint(path: Path) -> bool:
    with suppress(InputError):
        return is_plain_file(path) and "job" in load_with_header(path)[1]
    return False


def _names_digest(samples: Dataset) -> str:
    return hashlib.sha256(ascii(list(samples.names)).encode()).hexdigest()


def _resumed(path: Path, origin: Origin, job: dict[str, object], samples: Dataset) -> Statistics:
    statistics, header = load_with_header(path)
    batches = statistics.batches[:: max(1, len(statistics.batches) // _RECHECKED_BATCHES)]
    if not statistics.origin.same_graph(origin):
        cause = "it is from another model"
    elif header.get("job") != job:
        cause = "it is from other samples, another shard or another batch size"
    elif any(
        (found := samples.read(batch.position)) is None or digest(found.feed) != batch.digests[0] for batch in batches
    ):
        cause = "the samples, or how they are read, have changed since"
    else:
        return statistics
    raise InputError(path, cause, "Repeat the interrupted command exactly, or leave --resume out to start again.")
