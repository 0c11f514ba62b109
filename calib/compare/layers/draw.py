"""The samples on which layers are tried in float."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from calib.compare.accuracy import spread_order
from calib.data.dataset import Dataset, Sample
from calib.objective.results import OutputComparison

# Of a draw, up to one in so many is among the gate's worst.
_WORST_SHARE = 3


@dataclass(frozen=True)
class GatedSamples:
    samples: Dataset
    outputs: Iterable[OutputComparison]
    is_passed: bool

    def draw(self, count: int) -> list[tuple[Sample, int]]:
        """Each with the number of the gate's samples that it stands for.

        A few often hold most of the error, and chance would miss them. So the worst are taken, but only for themselves.
        """
        places = {name: index for index, name in enumerate(self.samples.names)}
        worst = sorted((one for output in self.outputs for one in output.worst_samples), key=lambda one: one.sqnr_db)
        sure = list(dict.fromkeys(places[one.name] for one in worst if one.name in places))[: count // _WORST_SHARE]
        others = (index for index in spread_order(len(self.samples)) if index not in sure)
        drawn = list(islice(others, count - len(sure)))
        weight = round((len(self.samples) - len(sure)) / max(len(drawn), 1))
        weighed = [*((index, 1) for index in sure), *((index, weight) for index in drawn)]
        return [(sample, times) for index, times in weighed if (sample := self.samples.read(index))]
