"""A detector's head, from which its caller picks the boxes. Only those count, in whatever order."""

from collections.abc import Sequence

from calib.objective.detections.heads import Anchors, Queries
from calib.objective.detections.rows import Rows
from calib.objective.expected import Outputs
from calib.objective.output_info import OutputInfo
from calib.objective.tasks.boxes import Boxes


def _head(info: OutputInfo) -> Queries | Anchors | None:
    return Queries.find(info) or Anchors.find(info)


class Detection(Boxes):
    name = "detection"

    def _set_up(self, info: OutputInfo) -> None:
        head = _head(info)
        assert head is not None
        self._head, self.outputs, self._classes = head, head.outputs, head.classes

    @property
    def by_value(self) -> Sequence[str]:
        return ()

    def read(self, outputs: Outputs) -> Rows | None:
        return self._head.read(outputs)

    def validated(self, outputs: Outputs) -> Rows | None:
        return self._head.read(outputs, every_class=True) if isinstance(self._head, Anchors) else self.read(outputs)

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return _head(info) is not None

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        head = _head(info)
        return head.reason if head else None

    def aligned(self, wanted: Outputs, got: Outputs) -> tuple[Outputs, Outputs]:
        return wanted, got
