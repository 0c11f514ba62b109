"""How often the default gate passes a model, over seeded draws of samples without labels.

    python benchmarks/gate_curve.py FLOAT.onnx DATA QUANTIZED.onnx... [--samples 25 100 400] [--draws 20]

Each model runs once on every sample. Each draw is then judged as `calib compare` would judge those samples alone.
"""

import argparse
import random
from pathlib import Path

from calib.compare.accuracy import spread_order
from calib.compare.reference import Reference
from calib.compare.runner import Runner, detached
from calib.data.open import open_dataset
from calib.graph.files import load_model
from calib.objective.options import CompareOptions
from calib.objective.resolve import Request
from calib.objective.thresholds import Thresholds


def passes(request, expected, got, drawn):
    objective = request.objective([expected[drawn[at]] for at in sorted(spread_order(len(drawn))[:32])])
    found = objective.assess(objective.observe(expected[index], got[index]) for index in drawn)
    return all(check.passed for check in objective.checks(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("copies", type=Path, nargs="+")
    parser.add_argument("--samples", type=int, nargs="+", default=[25, 100, 400])
    parser.add_argument("--draws", type=int, default=20)
    asked = parser.parse_args()
    graph = load_model(asked.model)
    request = Request.of(asked.model, graph, Thresholds(), CompareOptions())
    reference = Reference.of(Runner(asked.model, asked.model, "cpu"), graph)
    expected = [reference(sample) for sample in open_dataset(asked.data, asked.model, labels=False)]
    sizes = [size for size in asked.samples if size <= len(expected)]
    print("model", *sizes, sep="\t")
    for path in asked.copies:
        run = Runner(path, path, "cpu")
        got = [detached(run(one.sample)) for one in expected]
        draws = [[random.Random(seed).sample(range(len(got)), size) for seed in range(asked.draws)] for size in sizes]
        counts = (sum(passes(request, expected, got, sorted(drawn)) for drawn in some) for some in draws)
        print(path, *counts, sep="\t", flush=True)


if __name__ == "__main__":
    main()
