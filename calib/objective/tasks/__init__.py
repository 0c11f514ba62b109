"""The tasks that an output can have."""

from calib.objective.tasks.audio import Audio
from calib.objective.tasks.boxes import Boxes
from calib.objective.tasks.classes import Classes, Tokens
from calib.objective.tasks.detection import Detection
from calib.objective.tasks.discrete import Discrete
from calib.objective.tasks.durations import Durations
from calib.objective.tasks.embeddings import Embeddings
from calib.objective.tasks.image import Picture
from calib.objective.tasks.ranking import Ranking
from calib.objective.tasks.regression import Regression
from calib.objective.tasks.segmentation import Segmentation
from calib.objective.tasks.shortlist import Shortlist
from calib.objective.tasks.spans import Spans
from calib.objective.tasks.task import Task
from calib.objective.tasks.tensor import Tensor
from calib.objective.tasks.transcript import Transcript
from calib.objective.tasks.yes_no import YesNo

# In the order in which they are asked: those with the most telling signs first, and the two that take anything last.
_ORDER = (
    Durations,
    Transcript,
    Spans,
    Detection,
    Boxes,
    Segmentation,
    Picture,
    Audio,
    Embeddings,
    YesNo,
    Ranking,
    Tokens,
    Classes,
    Regression,
    Shortlist,
    Discrete,
    Tensor,
)
TASKS: dict[str, type[Task]] = {task.name: task for task in _ORDER}
