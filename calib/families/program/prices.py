"""Each graph's time and bytes as shares of the whole program's, so that one price serves all graphs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from calib.data.dataset import Feed
from calib.families.program.calls import row_count
from calib.families.program.recording import Recording, read_feed
from calib.files import total_size
from calib.graph.files import model_files
from calib.plan.observed import ObservedTensors
from calib.plan.planner import Planner
from calib.plan.settings import Settings
from calib.plan.solver import Solver
from calib.profile.file import load_profile
from calib.profile.trace import trace, works_of
from calib.runtime.session import RuntimeRefusal

# A program that starts once is taken to go on for this many files.
_FILES_PER_START = 1000
# So that no graph's speed or size is worth nothing at all.
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class Share:
    """One graph's, of all that the program runs."""

    time: float
    size: float
    graphs: int
    """How many it runs."""


def shares(recording: Recording, start_up: Collection[str]) -> dict[str, Share]:
    """Times are predicted and not measured, so that the same files give the same plans on a busy machine too."""
    paths = {graph: recording.graphs.paths[graph] for graph in recording.called}
    if len(paths) == 1:
        return dict.fromkeys(paths, Share(1, 1, 1))
    times = {}
    for graph, path in paths.items():
        kept = sorted((file for _, file in recording.kept(graph)), key=lambda file: (file.stat().st_size, file.name))
        files = len(recording.runs) * _FILES_PER_START if graph in start_up else len(recording.files)
        times[graph] = _predicted(path, read_feed(kept[len(kept) // 2])) if kept else 0.0
        times[graph] *= len(recording.calls(graph)) / files
    sizes = {graph: float(total_size(model_files(path))) for graph, path in paths.items()}
    return {graph: Share(_share(times, graph), _share(sizes, graph), len(paths)) for graph in paths}


def _share(amounts: Mapping[str, float], graph: str) -> float:
    return max(amounts[graph] / (sum(amounts.values()) or 1), _LEAST_SHARE)


def _predicted(path: Path, feed: Feed) -> float:
    """From one row, where the graph takes that, since a call may hold thousands."""
    rows = row_count(feed, feed)
    attempts = [({name: array[:1] for name, array in feed.items()}, rows)] if rows > 1 else []
    for part, times in (*attempts, (feed, 1)):
        try:
            return times * load_profile(None).rates().time(
                work for call in trace(path, part) for work in works_of(call)
            )
        except RuntimeRefusal:
            continue
    return 0.0


class ProgramPlanner(Planner):
    def __init__(self, share: Share, settings: Settings, observed: ObservedTensors) -> None:
        super().__init__(settings, observed)
        if not self.solver.covers:
            self.costs.float_time /= share.time  # the whole program's, for each call of this graph
            # Each graph's search may spend some bytes on accuracy, and together they must spend no more than one would.
            parts = self.topology, self.candidates, self.costs, settings.optimize
            self.solver = Solver(*parts, covers=False, size_share=share.size * share.graphs)
