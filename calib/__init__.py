"""Post-training quantization for ONNX models.

The names are imported on first use, so that `calib --help` loads no runtime and no compiler.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from calib.data.options import DataOptions as DataOptions
    from calib.errors import InputError as InputError
    from calib.jobs.api import collect_statistics as collect_statistics
    from calib.jobs.api import compare_files as compare_files
    from calib.jobs.api import inspect_program as inspect_program
    from calib.jobs.api import quantize as quantize
    from calib.jobs.api import run as run
    from calib.jobs.merge import merge_statistics as merge_statistics
    from calib.jobs.profile import profile_machine as profile_machine
    from calib.jobs.target_check import check_target as check_target
    from calib.numerics.fixed_range import histogram as histogram
    from calib.objective.options import CompareOptions as CompareOptions
    from calib.objective.thresholds import OutputThresholds as OutputThresholds
    from calib.objective.thresholds import Thresholds as Thresholds
    from calib.options import Options as Options
    from calib.options import Rule as Rule
    from calib.report.report import Report as Report
    from calib.runtime.machine import Machine as Machine
    from calib.runtime.session import custom_ops as custom_ops

_MODULES = {
    "CompareOptions": "objective.options",
    "DataOptions": "data.options",
    "InputError": "errors",
    "Machine": "runtime.machine",
    "Options": "options",
    "OutputThresholds": "objective.thresholds",
    "Report": "report.report",
    "Rule": "options",
    "Thresholds": "objective.thresholds",
    "check_target": "jobs.target_check",
    "collect_statistics": "jobs.api",
    "compare_files": "jobs.api",
    "custom_ops": "runtime.session",
    "histogram": "numerics.fixed_range",
    "inspect_program": "jobs.api",
    "merge_statistics": "jobs.merge",
    "profile_machine": "jobs.profile",
    "quantize": "jobs.api",
    "run": "jobs.api",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'calib' has no attribute {name!r}")
        return getattr(importlib.import_module(f"calib.{_MODULES[name]}"), name)
