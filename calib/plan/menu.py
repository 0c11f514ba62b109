"""Former names."""

from calib.plan.candidates import Candidates, candidates_for
from calib.plan.candidates import integer_obstacle as integer_obstacle
from calib.plan.candidates import weights_obstacle as weights_obstacle

Menu = Candidates
menu_for = candidates_for
