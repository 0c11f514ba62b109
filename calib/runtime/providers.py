"""What `--provider` can name: ONNX Runtime's own providers, and runtimes that come as extras."""

import logging
from functools import cache
from importlib import metadata
from importlib.util import find_spec

import onnxruntime as ort

from calib.errors import InputError
from calib.runtime.machine import CPU_PROVIDER

logger = logging.getLogger(__name__)

EXTRAS = {"qnn": "onnxruntime_qnn", "openvino": "openvino"}
"""The module of each runtime that runs only the finished model. Its name is also that of calib's extra."""
# Each of these installs the package `onnxruntime`, over any other's files.
_BUILDS = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-directml", "onnxruntime-rocm")
# Before any plugin adds itself to the list.
_BUILT_IN: list[str] = ort.get_available_providers()


def is_installed(extra: str) -> bool:
    return find_spec(EXTRAS[extra]) is not None


def resolve_provider(name: str) -> str:
    """A provider's full name or an extra's, from either form in any letter case."""
    short, clash = _short(name), build_clash()
    for provider in _BUILT_IN:
        if short == _short(provider):
            return provider
    if short in EXTRAS and is_installed(short):
        return short
    fix = f"Install the ONNX Runtime build that has it, or choose from {', '.join(_BUILT_IN)}."
    if short in EXTRAS:
        fix = f'Install it with `pip install "onnx-calib[{short}]"`.'
    raise InputError("--provider", f"ONNX Runtime has no provider {name!r} here", clash or fix)


def working_provider(name: str) -> str:
    """The provider for the float model, and for all work but the gate's run of the quantized one."""
    provider = resolve_provider(name)
    return CPU_PROVIDER if provider in EXTRAS else provider


@cache
def build_clash() -> str | None:
    """What to do if two builds of ONNX Runtime are installed, as after installing calib beside onnxruntime-gpu."""
    installed = [name for name in _BUILDS if list(metadata.distributions(name=name))]
    if len(installed) < 2:
        return None
    clash = (
        f"{' and '.join(installed)} are both installed, and overwrite each other's files. Run "
        f"`pip uninstall -y {' '.join(installed)}`, then `pip install {installed[-1]}`."
    )
    logger.warning(clash)
    return clash


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
