import numpy as np
import pytest

from calib.data.dataset import Sample
from calib.objective.expected import Expected
from calib.objective.objective import Objective
from calib.objective.tasks.generated_text import GeneratedText
from calib.objective.thresholds import Thresholds

TEXT = "a b c d e f g h i j k l"


def failures(quantized_texts, divergence, float_text=TEXT):
    """Two tokens of equal chance, whose logits are moved apart so as to give this divergence."""
    objective = Objective((GeneratedText(Thresholds(), lambda tokens: tokens[0]),), {}, {}, {}, Thresholds())
    wanted = {"text": [float_text], "followed": np.zeros((1, 2))}
    logits = np.array([[0, 2 * np.arccosh(np.exp(divergence))]])
    found = objective.assess(
        objective.observe(Expected(Sample("s", {"x": np.array([0, n])}), wanted), {"text": [text], "followed": logits})
        for n, text in enumerate(quantized_texts)
    )
    return [check.kind for check in objective.checks(found) if not check.passed]


@pytest.mark.parametrize(
    ("texts", "divergence", "expected"),
    [
        (["a b c d e f g h i j y z"] * 20, 0.005, []),
        (["a b c d e f u v w x y z"] * 20, 0.0001, ["words changed"]),
        ([TEXT] * 59 + ["a " * 30], 0.0001, ["broken texts"]),
        ([TEXT] * 59 + [""], 0.0001, ["broken texts"]),
        ([TEXT] * 20, 0.05, ["kl"]),
        ([TEXT] * 4, 0, ["words changed", "broken texts", "kl"]),
    ],
    ids=["a sixth changes", "near ties", "one loops", "one is silent", "same words from other chances", "too few"],
)
def test_the_default_verdict(texts, divergence, expected):
    assert failures(texts, divergence) == expected


def test_no_words_at_all_prove_nothing():
    assert failures([""] * 5, 0.0, float_text="") == ["words changed"]
