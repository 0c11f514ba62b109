import pytest

from calib.objective.tasks.words import Texts
from calib.objective.thresholds import Thresholds
from calib.seq2seq.measure import Written
from calib.seq2seq.verdict import assess, check_texts, near_tie_notes

TEXT = "a b c d e f g h i j"


def failures(quantized_texts, divergence, float_text=TEXT):
    written = [Written("s", None, b"", [], [], True, 10 * divergence, 10) for _ in quantized_texts]
    result = assess(written, [Texts("s", float_text, text) for text in quantized_texts])
    return [check.kind for check in check_texts(written, result, Thresholds(), scored=False) if not check.passed]


@pytest.mark.parametrize(
    ("texts", "divergence", "expected"),
    [
        ([TEXT] * 9 + ["a b c d e x y z i j"], 0.005, []),
        ([TEXT] * 3 + ["a b c d e v w x y z"], 0.005, []),
        (["a b c d e f g h y z"] * 20, 0.005, ["words changed"]),
        ([TEXT] * 9 + ["a " * 100], 0.005, ["words changed"]),
        (["a b c d e v w x y z"] * 20, 0.0005, []),
        ([TEXT] * 20, 0.05, ["kl"]),
    ],
    ids=["healthy", "bad luck", "damaged", "one text loops", "near ties", "same words from other chances"],
)
def test_the_default_verdict(texts, divergence, expected):
    assert failures(texts, divergence) == expected


def test_no_words_at_all_prove_nothing():
    assert failures([""] * 5, 0.0, float_text="") == ["words changed"]


@pytest.mark.parametrize(("text", "divergence", "notes"), [("a b x", 0.0005, 1), ("a b x", 0.05, 0), (TEXT, 0.0005, 0)])
def test_a_pass_with_many_changed_words_is_explained(text, divergence, notes):
    written = [Written("s", None, b"", [], [], True, 10 * divergence, 10)] * 20

    assert len([*near_tie_notes(assess(written, [Texts("s", TEXT, text)] * 20))]) == notes
