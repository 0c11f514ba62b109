"""Every option on every family: it changes what calib writes or judges, or it is refused."""

import functools
import itertools
import shutil
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import onnx
import pytest

import calib
import decoders
import translators
from graphs import ONE_THREAD, all_nodes, matrix, mlp, noise, normal, parse, save, save_feeds, session
from profiles import write_profile

GROUPS = {
    "options": calib.Options,
    "thresholds": calib.Thresholds,
    "compare_options": calib.CompareOptions,
    "data_options": calib.DataOptions,
}
GROUP_OF = {item.name: group for group, kind in reversed(GROUPS.items()) for item in fields(kind)}


def metric(predictions):
    return float(sum(1 for _ in predictions))


# A value, or a function of the case that gives one. The first entry is the option, and any others are what it needs.
# An option may have several lines, since which of its values is the default can depend on the model.
ASKED = [
    {"profile": lambda case: write_profile(case.fresh("profile.json"), saturates=False)},
    {"portable": True, "profile": lambda case: write_profile(case.root / "vnni.json", saturates=False)},
    {"serve_threads": 2},
    {"serve_threads": 2, "effort": "default"},
    {"serve_batch": 2},
    {"method": "percentile", "activations": "static", "optimize": "coverage", "limit": 0},
    {"exclude": lambda case: (case.layer,)},
    {"effort": "default"},
    {"optimize": "speed"},
    {"optimize": "coverage"},
    {"optimize": "size"},
    {"activations": "per-row"},
    {"scheme": "qasymms8"},
    {"weights": "int4"},
    {"block_size": 16, "weights": "int4"},
    {"per_tensor": True},
    {"ranges": lambda case: {case.tensor: (-1, 1)}},
    {"io": "quantized"},
    {"target": "arm"},
    {"rules": lambda case: (calib.Rule(case.layer, exclude=True),)},
    {"file_names": "transformers.js"},
    {"float_type": "float16"},
    {"integer_only": True},
    {"aim": 90, "effort": "default"},
    {"standard_ops": True, "weights": "int4"},
    {"cache": lambda case: case.out / "cache"},
    {"min_sqnr": 3},
    {"min_cosine": 0.5},
    {"min_agreement": 51},
    {"max_drop": 7},
    {"outputs": {"*": calib.OutputThresholds(min_sqnr=3)}},
    {"min_speedup": 0.01},
    {"max_size": 10**8},
    {"max_memory": 10**8},
    {"baseline": lambda case: case.first / "report.json"},
    {"metric_bound": 1, "metric": metric},
    {"max_metric_loss": 3, "metric": metric},
    {"metric_lower_is_better": True, "metric": metric, "metric_bound": 1},
    {"max_kl": 7},
    {"max_perplexity_rise": 70},
    {"limits": {"kl": 7}},
    {"argmax_axis": 1},
    {"argmin": True},
    {"label_output": "nothing"},
    {"metric": metric},
    {"layers": "quick"},
    {"tasks": {"*": "embeddings"}},
    {"batches": False},
    {"confidence": 0.6},
    {"limit": 5},
    {"skip_bad": True},
    {"loader": lambda case: lambda *_: []},
    {"inputs": (("nothing", "1"),)},
    {"state": (("nothing", "x"),)},
    {"labels": lambda case: case.root / "nothing.csv"},
    {"label_column": "nothing"},
    {"columns": ("nothing",)},
    {"preprocess": "imagenet"},
    {"size": (8, 8)},
    {"mean": (0.5,)},
    {"std": (0.5,)},
    {"bgr": True},
    {"resize": "stretch"},
    {"tokenizer": lambda case: case.root / "nothing.json"},
    {"text_columns": ("nothing",)},
    {"max_length": 3},
    {"sample_rate": 8000},
    {"window": 16},
    {"hop": 8},
    {"source_language": "de"},
    {"target_language": "de"},
]


@dataclass
class Case:
    root: Path
    model: Path
    data: Path
    spoil: object
    """It adds a sample that cannot be read to a copy of the data."""
    given: dict
    program: object = None
    gated: Path = None
    """Fewer samples for `compare`, where `run` needs many."""
    out: Path = None

    def __post_init__(self):
        self._count, self._known = itertools.count(), {}
        self.first = self.fresh("first")
        record = self.call({}, self.first, quantizes=True).quantization
        self.layer, self.tensor = (
            record.layers[-1].name,
            next((one.name for one in record.tensors if one.quantized), "next"),
        )

    def fresh(self, name):
        return self.root / f"{next(self._count)}-{name}"

    def call(self, asked, out, quantizes, data=None):
        self.out, suffix = out, "" if self.model.is_dir() else ".onnx"
        out.mkdir()
        asked = {name: one(self) if callable(one) and one is not metric else one for name, one in asked.items()}
        asked = {"effort": "fast"} | self.given | asked
        groups = {key: kind(**{n: v for n, v in asked.items() if GROUP_OF[n] == key}) for key, kind in GROUPS.items()}
        others = {"machine": ONE_THREAD, "program": self.program}
        if quantizes:
            others["evaluation"] = self.gated
            reports = [out / "report.json"] * (out == self.first)
            return calib.run(self.model, self.data, out / f"model{suffix}", reports=reports, **groups, **others)
        groups["options"] = groups.pop("compare_options")
        return calib.compare_files(
            self.model, self.first / f"model{suffix}", data or self.gated or self.data, **groups, **others
        )

    def effects(self, asked, quantizes, data=None):
        """All that a user can tell apart, but for times and notes. A refusal is an effect too."""
        out = self.fresh("out")
        try:
            report = self.call(asked, out, quantizes, data)
        except calib.InputError as error:
            assert error.cause and error.fix and not any(out.iterdir())
            return str(error)
        found = report.comparison
        written = (file for file in out.rglob("*") if file.is_file() and file.suffix not in (".md", ".json"))
        return (
            {file.relative_to(out): file.read_bytes() for file in written},
            [(check.name, check.limit, check.outcome) for check in report.checks],
            [(task.task, [one.value for one in task.figures if "kl" in one.name.lower()]) for task in found.tasks],
            (found.samples_sha256, found.layers_note, found.timed_threads, found.timed_batch, bool(found.profile)),
            report.quantization and (report.quantization.calibration_samples, report.quantization.candidates),
        )

    def usual(self, needed, quantizes):
        key = tuple(needed), quantizes
        return self._known.get(key) or self._known.setdefault(key, self.effects(needed, quantizes))


def bad_file(data, name="bad.npy"):
    (data / name).write_bytes(b"\xff")


def bad_line(data, name):
    (data / name).write_text("{")


def graph(root, rng):
    model = save(mlp(rng), root)
    return Case(root, model, save_feeds(noise(rng, 1, 64, 32), root / "data"), bad_file, {})


def graph_with_state(root, rng):
    text = """g (float[N,64,32] x, float[N,64,32] state) => (float[N,64,32] y, float[N,64,32] next) {
        old = MatMul(state, turn)  next = Add(old, x)  y = MatMul(next, w)
    }"""
    model = save(parse(text, turn=matrix(rng, 32, 32) / 2, w=matrix(rng, 32, 32)), root)
    (root / "data").mkdir()
    for number in range(8):
        np.save(root / "data" / f"{number}.npy", normal(rng, 4, 64, 32))
    return Case(root, model, root / "data", bad_file, {"state": (("next", "state"),)})


def decoder(root, rng):
    (root / "few").mkdir()
    decoders.write_text(root / "few/text.txt", 6 * decoders.CONTEXT)
    text, spoil = decoders.write_text(root / "text.txt", 2100), functools.partial(bad_line, name="bad.jsonl")
    return Case(root, decoders.write_folder(root / "model"), text, spoil, {}, gated=root / "few")


def encoder_decoder(root, rng):
    (root / "few").mkdir()
    translators.write_prompts(root / "few/prompts.txt", 6, seed=1)
    prompts, spoil = translators.write_prompts(root / "prompts.txt", 64), functools.partial(bad_file, name="bad.txt")
    return Case(root, translators.write_folder(root / "model"), prompts, spoil, {"limit": 8}, gated=root / "few")


def program(root, rng):
    (root / "model").mkdir()
    file = save(mlp(rng), root / "model")

    def answers(files):
        opened = session(file)
        return [opened.run(None, dict(np.load(one)))[0] for one in files]

    return Case(root, root / "model", save_feeds(noise(rng, 1, 64, 32), root / "data"), bad_file, {}, answers)


def test_every_option_is_tried():
    assert {next(iter(asked)) for asked in ASKED} == set(GROUP_OF)


@pytest.mark.slow
@pytest.mark.parametrize("family", [graph, graph_with_state, decoder, encoder_decoder, program])
def test_an_option_changes_something_or_is_refused(family, tmp_path, rng):
    case, idle = family(tmp_path, rng), set(GROUP_OF)
    for asked in ASKED:
        name, *others = asked
        if name not in idle:
            continue
        quantizes = GROUP_OF[name] == "options"
        if name == "skip_bad":
            case.spoil(data := shutil.copytree(case.gated or case.data, case.fresh("data")))
            usual, changed = (case.effects(one, quantizes, data) for one in ({}, asked))
        else:
            usual, changed = case.usual({one: asked[one] for one in others}, quantizes), case.effects(asked, quantizes)
        if name == "standard_ops" and not isinstance(changed, str):  # a model may have had no others anyway
            graphs = [content for file, content in changed[0].items() if file.suffix == ".onnx"]
            assert {node.domain for one in graphs for node in all_nodes(onnx.load_from_string(one).graph)} == {""}
            idle.remove(name)
        elif changed != usual or (others and isinstance(usual, str)):
            idle.remove(name)

    assert not idle, " ".join(sorted(idle))
