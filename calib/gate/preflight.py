"""Refusing, before any long work, a gate that could not be applied to any model."""

from pathlib import Path

from calib.data.dataset import Dataset, Objects
from calib.errors import InputError, flag_of, import_extra
from calib.gate.baseline import read_baseline
from calib.objective.metric import Metric
from calib.objective.options import CompareOptions
from calib.objective.resolve import check_limit_names
from calib.objective.thresholds import Thresholds
from calib.profile.file import load_profile


def check_gate(samples: Dataset, thresholds: Thresholds, options: CompareOptions) -> None:
    check_limit_names(thresholds)
    if thresholds.max_drop is not None and not samples.labelled:
        fix = "Give them with --labels, a label column or class folders, or gate with --min-agreement."
        raise InputError("--max-drop", "the samples to measure on have no labels", fix)
    if samples.labelled and any(isinstance(sample.label, Objects) for sample in samples.spread(1)):
        import_extra("pycocotools", "detection")
    if options.metric:
        Metric(options.metric)
    for limit in ("metric_bound", "max_metric_loss"):
        if getattr(thresholds, limit) is not None and not options.metric:
            raise InputError(flag_of(limit), "there is no metric to apply it to", "Add --metric FILE.py:FUNCTION.")
    load_profile(options.profile)
    if thresholds.baseline:
        read_baseline(Path(thresholds.baseline))
