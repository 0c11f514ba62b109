import gzip
import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from calib.errors import InputError

ROWS = np.array([[1.5, -2, 3], [4, 5e-3, 6]], np.float32)
RECORDS = [dict(zip("abc", row, strict=True)) for row in ROWS.tolist()]


def fed(dataset, name="x"):
    return np.concatenate([sample.feed[name] for sample in dataset])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.gif", "GIF"),
        ("a.avif", "AVIF"),
        ("a.ppm", "PPM"),
        ("a.pgm", "PPM"),
        ("a.jpg", "GIF"),
        ("a.pcx", "PCX"),
        ("a", "PNG"),
    ],
)
def test_pillow_decides_what_a_picture_is(name, kind, model, folder, put, load):
    Image.new("L", (16, 16), 200).save(folder / name, kind)
    put("a.xml", "<annotation/>")

    for source in (folder, folder / name):
        dataset = load(source, model("uint8[1,3,16,16] x"))
        assert list(dataset.names) == [name]
        np.testing.assert_allclose(fed(dataset), 200, atol=1)


def test_postscript_is_never_run(model, put, load):
    with pytest.raises(InputError, match="is not an image"):
        load(
            put("a.png", "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n"), model("uint8[1,3,8,8] x")
        )


@pytest.mark.parametrize(
    ("name", "kind"), [("a.mp3", "MP3"), ("a.ogg", "OGG"), ("a.aiff", "AIFF"), ("a.wav", "FLAC"), ("a.w64", "W64")]
)
def test_libsndfile_decides_what_a_recording_is(name, kind, model, folder, load):
    wave = 0.5 * np.sin(np.arange(16000) / 8)
    soundfile.write(folder / name, wave, 16000, format=kind)

    heard = fed(load(folder, model("float[1,T] x"), sample_rate=16000))[0]

    assert len(heard) == len(wave) and np.abs(heard - wave).mean() < 0.02


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS, indent=1),
        json.dumps(ROWS.tolist()),
        json.dumps({"version": 1, "data": RECORDS}),
        json.dumps(dict(zip("abc", ROWS.T.tolist(), strict=True))),
        json.dumps({name: dict(enumerate(row[name] for row in RECORDS)) for name in "abc"}),
        json.dumps(dict(enumerate(RECORDS))),
        json.dumps({"columns": list("abc"), "index": [0, 1], "data": ROWS.tolist()}),
        "\n".join(map(json.dumps, RECORDS)),
    ],
    ids=["records", "values", "wrapped", "lists", "columns", "index", "split", "lines"],
)
def test_json_tables(text, model, put, folder, load):
    put("t.json", text)

    np.testing.assert_array_equal(fed(load(folder, model("float[N,3] x"))), ROWS)


def test_json_beside_other_samples_is_a_note(model, put, folder, load):
    settings = put("config.json", '{"size": 3}')
    put("t.csv", "1,2,3\n")

    assert list(load(folder, model("float[N,3] x")).names) == ["t.csv:1"]
    with pytest.raises(InputError, match="is JSON, but not a table"):
        load(settings, model("float[N,3] x"))


@pytest.mark.parametrize("name", ["t.txt", "t.csv", "t.dat", "t.txt.gz", "t.csv.gz"])
@pytest.mark.parametrize(
    "style",
    [
        {},
        {"delimiter": ","},
        {"delimiter": "\t", "fmt": "%g"},
        {"fmt": "%12.5f"},
        {"header": "made by hand\na b c", "footer": "end"},
        {"header": "a,b,c", "delimiter": ","},
        {"header": "a b c", "comments": ""},
    ],
    ids=str,
)
def test_savetxt_rows(name, style, model, folder, load):
    np.savetxt(folder / name, ROWS, **style)

    np.testing.assert_array_equal(fed(load(folder, model("float[N,3] x"))), ROWS)
    if "header" in style:
        np.testing.assert_array_equal(fed(load(folder, model("float[N,2] x"), columns=("c", "a"))), ROWS[:, [2, 0]])


@pytest.mark.parametrize(
    ("inputs", "sample"),
    [("float[N,3] x", ROWS[0]), ("float[N,T] x", ROWS[0]), ("float[1,T,3] x", ROWS), ("float[1,1,2,3] x", ROWS)],
)
def test_savetxt_of_one_sample_in_each_file(inputs, sample, model, folder, load):
    for scale in (1, 2):
        np.savetxt(folder / f"{scale}.txt", scale * sample)

    np.testing.assert_array_equal(fed(load(folder, model(inputs))).squeeze(), [sample, 2 * sample])


def test_rows_of_another_width_are_not_cut_to_fit(model, folder, load):
    np.savetxt(folder / "t.txt", ROWS)

    with pytest.raises(InputError, match="3 feature columns"):
        load(folder, model("float[N,2] x"))


def test_a_packed_table_that_is_cut_short(model, put, load):
    with pytest.raises(InputError, match=r"t\.csv\.gz: is damaged"):
        load(put("t.csv.gz", gzip.compress(b"1,2,3\n" * 100)[:-9]), model("float[N,3] x"))


@pytest.mark.parametrize("line", ["{0}/x.raw {0}/ids.raw", "in_ids_0:=/data/local/tmp/{0}/ids.raw  x:={0}\\x.raw"])
@pytest.mark.parametrize("stored_as", [np.float32, np.int32])
def test_qualcomm_lists(line, stored_as, model, put, folder, load):
    for index, row in enumerate(ROWS):
        put(f"{index}/x.raw", row.tobytes())
        put(f"{index}/ids.raw", np.array([index, 7], stored_as).tobytes())
    listed = put("input_list.txt", "#y\r\n%y\r\n" + "\r\n".join(map(line.format, range(2))))
    put("classes.txt", "cat\ndog\n")

    for source in (listed, folder):
        dataset = load(source, model('float[1,3] x, int32[1,2] "in/ids:0"'))
        np.testing.assert_array_equal(fed(dataset), ROWS)
        assert fed(dataset, "in/ids:0").tolist() == [[0, 7], [1, 7]]


@pytest.mark.parametrize(
    ("line", "message"),
    [("a.raw a.raw", "names 2 files"), ("xx:=a.raw", "Did you mean 'x'"), ("b.raw", r"b\.raw: cannot be read")],
)
def test_a_bad_qualcomm_list(line, message, model, put, load):
    put("a.raw", ROWS[0].tobytes())

    with pytest.raises(InputError, match=message):
        load(put("input_list.txt", line), model("float[1,3] x"))


def test_total_is_a_sentence_in_any_row_but_the_last(model, put, load):
    path = model("string[1] x")

    assert fed(load(put("t.csv", "text,note\nTotal,a\nFine,b\n"), path)).tolist() == ["Total", "Fine"]
    with pytest.raises(InputError, match="row of totals"):
        list(load(put("t.csv", "id,x\n1,Fine\nTotal,1\n"), path))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (f"float[{2**31},3] x", "24.0 GiB, and the limit is 2 GiB"),
        (f"float[{2**24},3] x", "fills at most 65,536 rows"),
        (f"float[1,3] x, float[{2**20},{2**20},P,4] past_key", "the limit is 2 GiB"),
    ],
)
def test_an_absurd_fixed_size_is_refused_at_once(inputs, message, model, load):
    with pytest.raises(InputError, match=message):
        load([{"x": ROWS[0]}], model(inputs))
