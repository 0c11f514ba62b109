"""Joining the statistics of shards."""

from collections.abc import Iterable
from pathlib import Path

from calib.collect import hessian_file
from calib.collect.file import merge_files, save_statistics
from calib.collect.summary import Summary, summarize
from calib.files import check_outputs


def merge_statistics(files: Iterable[str | Path], output: str | Path) -> Summary:
    """Write what one pass over all the files' samples would have given. Their order makes no difference."""
    paths = [Path(file) for file in files]
    check_outputs([Path(output)], paths)
    if any(map(hessian_file.holds_hessians, paths)):
        hessian_file.save_statistics(hessian_file.merge_files(paths), Path(output))
        return hessian_file.summarize(hessian_file.load_statistics(Path(output)))
    statistics = merge_files(paths)
    save_statistics(statistics, Path(output))
    return summarize(statistics)
