"""Finding a layer whose loss the probes missed, because it shows only on other samples than theirs.

Such a layer looks cheap, so the price of loss must rise until many harmless layers give way with it.
"""

import logging

from calib.graph.layers import Layer
from calib.plan.solver import Choices
from calib.search.trials import Trials

logger = logging.getLogger(__name__)
# Of the loss that parts the two plans. Where it is spread evenly, the hunt ends at the second halving.
_LEAST_SHARE = 0.4


def correct_overlooked(trials: Trials, missed: Choices, met: Choices) -> bool:
    """Raise the sensitivity of the one layer that mostly parts these plans, if there is one and it was too low."""
    # A plan that has the fidelity, and misses only a check, does not show that any loss was misjudged.
    if trials.judge(missed).db >= trials.evaluator.loss.aim_db or (found := _culprit(trials, missed, met)) is None:
        return False
    layer, share = found
    loss = share * (trials.judge(missed).noise - trials.judge(met).noise)
    if not 0 < (probed := trials.sensitivities.get((layer, missed[layer]), 0)) < loss / 2:
        return False
    logger.info("%s adds %.0f times the loss that its probe showed", layer.name, loss / probed)
    # Its other forms were measured on the same samples, so only the one that met the aim is to be trusted.
    for trial in [trial for trial in trials.sensitivities if trial[0] is layer and trial[1] != met[layer]]:
        trials.sensitivities[trial] *= loss / probed
    return True


def _culprit(trials: Trials, missed: Choices, met: Choices) -> tuple[Layer, float] | None:
    """With its share. The suspects are halved again and again, on the sample where `missed` did worst."""

    def noise(mended: list[Layer]) -> float:
        choices = missed | {layer: met[layer] for layer in mended}
        return trials.evaluator.noise_on(trials.plan(choices), trials.judge(missed).worst_sample)

    suspects, share = [layer for layer in missed if missed[layer] != met[layer]], 1.0
    unmended = noise([])
    if (gap := unmended - noise(suspects)) <= 0:
        return None
    while len(suspects) > 1 and share >= _LEAST_SHARE:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        gained = min(max((unmended - noise(first)) / gap, 0), share)
        suspects, share = (first, gained) if gained > share / 2 else (second, share - gained)
    return (suspects[0], share) if share >= _LEAST_SHARE else None
