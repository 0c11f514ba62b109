import pytest

from calib.families.encoder_decoder.measure import Written
from calib.families.encoder_decoder.verdict import assess, check_texts
from calib.objective.tasks.words import Texts
from calib.objective.thresholds import Thresholds

TEXT = "a b c d e f g h i j k l"


def failures(quantized_texts, divergence, float_text=TEXT):
    written = [Written("s", None, b"", n, [0] * 12, [], True, 12 * divergence) for n in range(len(quantized_texts))]
    result = assess(written, [Texts("s", float_text, text) for text in quantized_texts])
    return [check.kind for check in check_texts(written, result, Thresholds()) if not check.passed]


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
