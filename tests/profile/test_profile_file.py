import json

import pytest

import calib
from calib.profile.file import load_profile, save_profile
from calib.profile.rates import Kernel, Work
from calib.profile.shipped import SHIPPED_PROFILES
from profiles import shipped, write_profile


@pytest.mark.parametrize("name", SHIPPED_PROFILES)
def test_a_shipped_profile_is_as_calib_writes_it(name, tmp_path):
    save_profile(load_profile(name), tmp_path / "again.json")

    assert (tmp_path / "again.json").read_bytes() == SHIPPED_PROFILES[name].read_bytes()


@pytest.mark.parametrize(("threads", "nanoseconds"), [(1, 120), (2, 60), (3, 40), (4, 30), (16, 30)])
def test_between_measured_threads_time_goes_with_their_inverse(threads, nanoseconds, tmp_path):
    path = write_profile(tmp_path / "p.json", {count: {"copy": {"per_output": 120 / count}} for count in (1, 4)})

    profile = load_profile(path)

    assert profile.rates(threads).time([Work(Kernel.COPY, outputs=1)]) == pytest.approx(nanoseconds)
    assert bool(profile.notes_for(threads)) == (threads > 4)


def test_a_batch_shares_the_call_and_the_weights():
    rates, one = load_profile(None).rates(), Work(Kernel.FLOAT_LINEAR, 64, 32, 2048, 2048)
    eight = Work(Kernel.FLOAT_LINEAR, 8 * 64, 8 * 32, 8 * 2048, 2048)

    assert 8 * rates.in_batches(8).time([one]) == pytest.approx(rates.time([eight]))


def kernels(document):
    return document["threads"]["1"]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda d: d.update(format="calib-plan"), "not a profile"),
        (lambda d: d.update(version=99), "a newer calib"),
        (lambda d: d.update(saturates="no"), "in saturates"),
        (lambda d: d.update(saturate=True), "Did you mean 'saturates'"),
        (lambda d: d.pop("cpu"), "'cpu' is missing"),
        (lambda d: d["threads"].pop("1"), "no rates for 1 thread"),
        (lambda d: d["threads"].update({"0": kernels(d)}), "'0' is not a number of threads"),
        (lambda d: kernels(d).pop("softmax"), "'softmax' is missing"),
        (lambda d: kernels(d).update(sofmax={}), "Did you mean 'softmax'"),
        (lambda d: kernels(d).update(softmax={}), "every rate is 0"),
        (lambda d: kernels(d)["norm"].update(per_row=1), "'per_row' is unknown"),
        (lambda d: kernels(d)["norm"].update(per_call=-1), "norm.per_call, -1"),
        (lambda d: kernels(d)["norm"].update(per_call=float("nan")), "norm.per_call, nan"),
        (lambda d: kernels(d)["norm"].update(per_call="1"), "norm.per_call"),
    ],
)
def test_a_damaged_profile_is_refused_by_its_key(damage, words, tmp_path):
    document, path = shipped(), tmp_path / "p.json"
    damage(document)
    path.write_text(json.dumps(document))

    with pytest.raises(calib.InputError) as refusal:
        load_profile(path)

    assert refusal.value.subject == str(path) and words in str(refusal.value)


def test_a_missing_profile_lists_those_that_ship():
    with pytest.raises(calib.InputError, match="x86-avx2"):
        load_profile("x86-avx3")
