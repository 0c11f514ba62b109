import subprocess
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from safetensors.numpy import save as safetensors_bytes

from calib.data.files import arrays as array_files
from calib.errors import InputError

COUNT = 12  # more than ten, so that the order of unpadded numbers matters


def pb(array):
    return onnx.numpy_helper.from_array(array).SerializeToString()


def decimal(array):
    return " ".join(map(repr, array.ravel().tolist())) + "\n"


def each(name, convert=lambda row: row):
    return lambda x: {name.format(i): convert(row) for i, row in enumerate(x)}


ONE_INPUT = {
    "npy": each("{}.npy"),
    "npy with batch axis": each("{}.NPY", lambda row: row[None]),
    "npy float64 fortran": each("s {}é.npy", lambda row: np.asfortranarray(row, ">f8")),
    "npz": each("{}.npz", lambda row: {"x": row[None], "note": np.array("kept aside")}),
    "npz unnamed": each("{}.npz", lambda row: {"arr_0": row}),
    "safetensors": each("{}.safetensors", lambda row: safetensors_bytes({"x": row})),
    "pb": each("test_data_set_{}/input_0.pb", pb),
    "raw": each("{}.raw", lambda row: row.tobytes()),
    "bin": each("deep/er/{}.bin", lambda row: row.tobytes()),
    "stacked npy": lambda x: {"all.npy": x},
    "stacked npy with batch axis": lambda x: {"all.npy": x[:, None]},
    "stacked fortran": lambda x: {"all.npy": np.asfortranarray(x)},
    "stacked npz": lambda x: {"all.npz": {"x": x}},
    "stacked safetensors": lambda x: {"all.safetensors": safetensors_bytes({"x": x})},
    "stacked raw": lambda x: {"all.raw": x.tobytes()},
    "shards": lambda x: {"a.npy": x[:5, None], "b.npy": x[5:, None]},
    "armnn": lambda x: (
        each("t/{}.raw", decimal)(x) | {"list.csv": "".join(f"{i}, 0, t/{i}.raw\n" for i in reversed(range(len(x))))}
    ),
}
TWO_INPUTS = {
    "npz": lambda a, b: {f"{i}.npz": {"b": b[i], "a": a[i]} for i in range(len(a))},
    "stacked npz": lambda a, b: {"all.npz": {"a": a, "b": b.astype(np.int32)}},
    "stack for each input": lambda a, b: {"a.npy": a, "b.npy": b},
    "folder for each input": lambda a, b: each("a/{}.npy")(a) | each("b/{}.raw", lambda row: row.tobytes())(b),
    "folder for each sample": lambda a, b: each("{}/a.npy")(a) | each("{}/b.npy")(b),
    "pb": lambda a, b: {
        name: content
        for file, x in [("input_0", a), ("input_1", b), ("output_0", a)]
        for name, content in each("test_data_set_{}/" + file + ".pb", pb)(x).items()
    },
    "armnn": lambda a, b: (
        each("a{}.txt", decimal)(a)
        | each("b{}.txt", decimal)(b)
        | {"list.csv": "\ufeff" + "".join(f"{i};b;b{i}.txt\r\n\r\n{i};0;a{i}.txt\r\n" for i in range(len(a)))}
    ),
}


@pytest.mark.parametrize("batch", ["1", "N"])
@pytest.mark.parametrize("layout", ONE_INPUT)
def test_every_format_gives_the_same_feeds(layout, batch, model, put, folder, load, rng):
    x = rng.standard_normal((COUNT, 2, 3), dtype=np.float32)
    for name, content in ONE_INPUT[layout](x).items():
        put(name, content)
    for clutter in (".DS_Store", "Thumbs.db", "._0.npy", "README.txt", "__MACOSX/0.npy"):
        put(clutter, b"\0junk")

    dataset = load(folder, model(f"float[{batch},2,3] x"))

    assert len(set(dataset.names)) == COUNT
    np.testing.assert_array_equal([sample.feed["x"] for sample in dataset], x[:, None], strict=True)
    assert all(sample.feed["x"].flags.c_contiguous and sample.feed["x"].flags.writeable for sample in dataset)
    assert dataset.warnings == []


@pytest.mark.parametrize("layout", TWO_INPUTS)
def test_several_inputs(layout, model, put, folder, load, rng):
    a, b = rng.standard_normal((COUNT, 4), dtype=np.float32), rng.integers(0, 999, (COUNT, 3))
    for name, content in TWO_INPUTS[layout](a, b).items():
        put(name, content)

    feeds = [sample.feed for sample in load(folder, model("float[N,4] a, int64[N,3] b"))]

    np.testing.assert_array_equal([feed["a"] for feed in feeds], a[:, None], strict=True)
    np.testing.assert_array_equal([feed["b"] for feed in feeds], b[:, None], strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_stacked_npz_is_read_from_disk_by_many_threads(save, model, folder, load, rng, monkeypatch):
    monkeypatch.setattr(array_files, "_KEPT_IN_MEMORY_BYTES", 0)
    x = rng.standard_normal((40, 5), dtype=np.float32)
    save(folder / "all.npz", before=np.arange(7), x=x)
    dataset = load(folder, model("float[N,5] x"))

    with ThreadPoolExecutor(4) as pool:
        samples = list(pool.map(dataset.read, range(40)))

    assert samples[17].name == "all.npz[17]"
    np.testing.assert_array_equal(np.concatenate([sample.feed["x"] for sample in samples]), x)


def test_a_stack_is_not_read_whole(model, folder, load):
    np.lib.format.open_memmap(folder / "all.npy", "w+", np.float32, (20_000, 1024))[-1] = 7
    path = model("float[N,1024] x")
    tracemalloc.start()
    last = load(folder, path).read(19_999)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert (last.feed["x"] == 7).all()
    assert peak < 2**21


@pytest.mark.parametrize(
    ("inputs", "shapes", "fed"),
    [
        ("float[batch,2] x", [(8, 2), (3, 2)], [(8, 2), (3, 2)]),
        ("float[batch,2] x", [(70, 2), (1, 2)], [(1, 2)] * 71),
        ("float[N,3] x", [(100, 3), (90, 3)], [(100, 3), (90, 3)]),
        ("float[time,batch,2] x", [(9, 1, 2)], [(9, 1, 2)]),
        ("float[samples] x", [(50,)], [(50,)]),
        ("float[N,seq] x", [(5,), (1, 7)], [(1, 5), (1, 7)]),
        ("float[] x", [(4, 2)], [(4, 2)]),
        ("float x", [(3,)], [()] * 3),
    ],
)
def test_what_counts_as_one_sample(inputs, shapes, fed, model, put, folder, load):
    for index, shape in enumerate(shapes):
        put(f"{index}.npy", np.ones(shape))

    assert [sample.feed["x"].shape for sample in load(folder, model(inputs))] == fed


def test_rows_fill_a_fixed_batch_and_none_is_dropped(model, put, folder, load):
    put("all.npy", np.arange(6).reshape(6, 1))

    dataset = load(folder, model("float[4,1] x"))

    assert [sample.feed["x"].ravel().tolist() for sample in dataset] == [[0, 1, 2, 3], [4, 5, 4, 5]]
    assert "batches of exactly 4" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("inputs", "name", "content", "message"),
    [
        ("float[1,2] x", "a.npy", np.array([1, np.nan]), "x holds NaN"),
        ("float[1,2] x", "a.npy", np.array([{}, 1], object), "pickled"),
        ("float[1,2] x", "a.npz", {"x": np.array([{}, 1], object)}, "pickled"),
        ("float[1,2] x", "a.npz", {"y": np.ones(2)}, r"holds 'y'; the model takes x float32\[1, 2\]"),
        ("float[1,2] x", "a.npy", np.ones(3), r"wants x float32\[1, 2\], but got float64\[3\]"),
        ("float[1,3,4,4] x", "a.npy", np.ones((4, 4, 3)), "channels are last"),
        ("float[1,2] x", "a.npy", np.array([1e300, 0]), "1e\\+300 does not survive"),
        ("int64[1,2] x", "a.npy", np.array([1.5, 0]), "1.5 does not survive"),
        ("uint8[1,2] x", "a.npy", np.array([-1, 0]), "-1 does not survive"),
        ("bool[1,2] x", "a.npy", np.array([2, 0]), "2 does not survive"),
        ("float[1,2] x", "a.npy", np.array(["a", "b"]), r"got string\[2\]"),
        ("float[1,2] x, float[1] z", "a.npy", np.ones(2), "holds one array"),
        ("float[1,2] x", "a.raw", b"\0" * 12, "holds 3 values"),
        ("float[1,H,W] x", "a.raw", b"\0" * 16, "more than one axis open"),
        ("float[1,2] x", "a.npz", b"PK not a zip", "damaged"),
        ("float[1,2] x", "a.npy", b"", "damaged"),
        ("float[1,2] x", "a.pb", b"\xff\xff", "damaged"),
        ("float[1,2] x", "a.safetensors", b"{}", "damaged"),
        ("float[1,2] x", "a.csv", "0, 5, t.raw\n", "no input '5'"),
    ],
)
def test_a_bad_sample_is_named(inputs, name, content, message, model, put, folder, load):
    put(name, content)

    with pytest.raises(InputError, match=message) as caught:
        load(folder, model(inputs))
    assert name in caught.value.subject


def test_sizes_are_refused_before_allocating(model, folder, load):
    header = {"descr": "<f4", "fortran_order": False, "shape": (1, 2**40)}
    with zipfile.ZipFile(folder / "a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(InputError, match="truncated"):
        load(folder / "a.npz", model("float[1,n] x"))

    np.lib.format.open_memmap(folder / "sparse.npy", "w+", np.float32, (1, 2**30))
    with pytest.raises(InputError, match="the limit is 2 GiB"):
        load(folder / "sparse.npy", model("float[1,n] x"))


def test_a_flipped_bit_in_an_npz_is_noticed(model, put, folder, load):
    path = put("a.npz", {"x": np.zeros((1, 5000), np.float32)})
    damaged = bytearray(path.read_bytes())
    damaged[9000] = 1
    path.write_bytes(damaged)

    with pytest.raises(InputError, match="CRC"):
        load(folder, model("float[1,5000] x"))


def test_skip_bad_counts_and_lists_each_once(model, put, folder, load):
    for name, content in {"0.npy": b"junk", "1.npy": np.ones(2), "2.npy": np.array([np.nan, 0])}.items():
        put(name, content)
    dataset = load(folder, model("float[1,2] x"), skip_bad=True)

    assert [sample.name for sample in [*dataset, *dataset]] == ["1.npy", "1.npy"]
    assert dataset.warnings[0] == "Skipped 2 bad samples."
    assert len(dataset.warnings) == 3 and "0.npy" in dataset.warnings[1] and "2.npy" in dataset.warnings[2]


def test_a_missing_partner_is_an_error(model, put, folder, load):
    for name in ("a/0.npy", "a/1.npy", "b/0.npy"):
        put(name, np.ones(1))

    with pytest.raises(InputError, match=r"1\.npy: has no 'b'"):
        list(load(folder, model("float[1] a, float[1] b")))


def test_armnn_paths_also_work_from_the_working_directory(model, put, folder, load, monkeypatch):
    put("tensor", "1 2\n3 4")
    listing = put("lists/list.csv", "pass id,binding id,path\n7,0,tensor\n")
    monkeypatch.chdir(folder)

    assert load(listing, model("float[1,4] x")).read(0).feed["x"].tolist() == [[1, 2, 3, 4]]


def test_folders_without_samples_and_with_strays(model, put, folder, load):
    path = model("float[1] x")
    with pytest.raises(InputError, match="no such file"):
        load(folder / "nowhere", path)
    with pytest.raises(InputError, match="holds no samples"):
        load(folder, path)
    put("a.npy", np.ones(1))
    put("b.mat", b"")
    (folder / "loop").symlink_to(folder)

    dataset = load(folder, path)

    assert list(dataset.names) == ["a.npy"]
    assert "1 other file, such as b.mat" in dataset.warnings[0]


def test_arrays_load_no_other_reader(model, put, folder):
    put("a.npz", {"x": np.ones(1)})
    script = (
        "import sys, pathlib; from calib.data.open import open_dataset;"
        "list(open_dataset(sys.argv[1], pathlib.Path(sys.argv[2])));"
        "assert not {'PIL', 'tokenizers', 'pyarrow', 'soundfile', 'safetensors'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder, model("float[1] x")], check=True)
