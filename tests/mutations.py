"""Damage for the files that calib reads. `pick(n)` gives a number under n, from a seed or from a fuzzer."""

import copy
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import calib
from calib.archive import write_archive
from calib.collect.file import load_statistics
from calib.data.checks import likely_mistakes
from calib.data.open import open_dataset
from calib.gate.baseline import read_baseline
from calib.jobs.inspect import view_tensor, write_batch_table

STORED = Path(__file__).with_name("stored") / "v1"
VALUES = [None, True, 0, 1, -1, 3, 2**31, 2**64, 10**400, 0.5, 1e-45, 3e38, float("nan"), "", "x", "r1", "\ud800", "\0"]
VALUES += [[], {}, [0, 0], [-3e38, 3e38], [0, 1e-44], [[]], "1 2 3 4", "255 0 0 9", "6e4 -6e4 0 0", "../x", "c1_node"]
VALUES += ["float", "dynamic", "per-sample", "weights", "int4", "float16", "qsymm16", "qnn", "tensorrt", "quantized"]
KEYS = ["x", "steps", "for_range", "balanced_range", "file", "block_size", "per_tensor", "float_type", "integer_only"]
PIECES = [*(bytes([byte]) for byte in b',;\t \n\r"#[]{}:./-e0\0\xff'), b"9" * 5000, b"[" * 3000]
PIECES += [b"1e999", b"nan", b"null"]
PIECES += ["²".encode(), "٣".encode(), b"\\ud800", b"Total", b"label", b":=", b"x" * 300, b"# ", b"[[1],2]", b"true"]
TEXTS = {
    "t.csv": b"a,b,c,label\n1,2.5,-3,0\n4,5e-1,6,2\n",
    "t.tsv": b'x\tlabel\n"[1, 2, 3]"\t1\n[4,5,6]\t0\n',
    "t.txt": b"# a b c\n1.0e+00 2 3\n4 5 6\n",
    "t.jsonl": b'{"x": [1, 2, 3], "label": 1}\n{"x": [4, 5, 6], "label": 2}\n',
    "t.json": b'{"columns": ["a", "b", "c", "label"], "data": [[1, 2, 3, 0], [4, 5, 6, 1]]}',
    "armnn.csv": b"0, 0, a.raw\n1, x, b.txt\n",
    "input_list.txt": b"#y\na.raw\nx:=a.raw\n",
    "labels.csv": b"file,label\na.raw,2\n",
}


def changed_json(document, pick):
    document = copy.deepcopy(document)
    for _ in range(1 + pick(2)):
        holder = document
        while True:
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            key = keys[pick(len(keys))]
            if not (isinstance(holder[key], dict | list) and holder[key] and pick(6)):
                break
            holder = holder[key]
        value, way = copy.deepcopy(VALUES[pick(len(VALUES))]), pick(5)
        if way == 0:
            del holder[key]
        else:
            holder[KEYS[pick(len(KEYS))] if way == 1 and isinstance(holder, dict) else key] = value
    return document


def changed_bytes(content, pick):
    for _ in range(1 + pick(3)):
        start = pick(len(content) + 1)
        content = content[:start] + PIECES[pick(len(PIECES))] * pick(3) + content[start + pick(4) :]
    return content


def changed_array(array, pick):
    match pick(6):
        case 0:
            return array[: pick(len(array) + 1)]
        case 1:
            return array.astype([np.uint8, np.int64, np.float32, np.float64, "U2"][pick(5)])
    values = [0, 1, -1, 2**15, 2**55, 2**63 - 1, np.nan, np.inf, 3e38, 1e-45]
    array, start = array.copy(), pick(array.size)
    end = start + (1, 1, 2, array.size)[pick(4)]
    array.ravel()[start:end] = np.array(values[pick(len(values))]).astype(array.dtype)
    return array


def damaged_plan(pick):
    text = (STORED / "plan.json").read_bytes()
    return json.dumps(changed_json(json.loads(text), pick)).encode() if pick(5) else changed_bytes(text, pick)


def try_plan(folder, content):
    (folder / "plan.json").write_bytes(content)
    with suppress(calib.InputError):
        return calib.quantize(STORED / "model.onnx", output=folder / "out.onnx", plan=folder / "plan.json").path


def try_statistics(folder, pick):
    path = folder / "model.stats"
    with np.load(STORED / "model.stats") as archive, np.errstate(all="ignore"):
        arrays = dict(archive)
        name = [*arrays, "header", "header", None][pick(len(arrays) + 3)]
        if name == "header":
            header = changed_json(json.loads(arrays[name].tobytes()), pick)
            arrays[name] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        elif name:
            arrays[name] = changed_array(arrays[name], pick)
    write_archive(path, arrays.items(), 1)
    if name is None:
        path.write_bytes(changed_bytes(path.read_bytes(), pick))
    with suppress(calib.InputError):
        calib.merge_statistics([STORED / "model.stats", path], folder / "merged.stats")
    with suppress(calib.InputError):
        statistics = load_statistics(path)
        write_batch_table(statistics, folder / "table.csv", "qasymmu8", None)
        view_tensor(statistics, "r1", "qasymmu8", None)
        return calib.quantize(STORED / "model.onnx", path, folder / "out.onnx").path


def try_baseline(folder, pick):
    report = json.loads((STORED / "report.json").read_bytes())
    report["comparison"] = changed_json(report["comparison"], pick)
    (folder / "report.json").write_text(json.dumps(report))
    with suppress(calib.InputError):
        return read_baseline(folder / "report.json")


def try_text(folder, name, content):
    """The feeds, or None if the file is refused."""
    model = folder / "model.onnx"
    if not model.exists():
        graph = '<ir_version: 10, opset_import: ["": 21]> g (float[N,3] x) => (float[N,3] y) { y = Neg(x) }'
        onnx.save(onnx.parser.parse_model(graph), model)
        np.ones(3, np.float32).tofile(folder / "a.raw")
        (folder / "b.txt").write_text("1 2 3")
    (folder / name).write_bytes(content)
    data, labels = (folder / "a.raw", folder / name) if name.startswith("labels") else (folder / name, None)
    with suppress(calib.InputError):
        dataset = open_dataset(data, model, calib.DataOptions(labels=labels))
        likely_mistakes(dataset)
        return [sample.feed for sample in dataset]
