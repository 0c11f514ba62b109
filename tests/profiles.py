"""Profiles of made-up CPUs, as edits of the shipped one."""

import json

from calib.profile.shipped import DEFAULT_PROFILE, SHIPPED_PROFILES


def shipped():
    return json.loads(SHIPPED_PROFILES[DEFAULT_PROFILE].read_text())


def write_profile(path, kernels=None, **keys):
    """Each number of threads in `kernels` has the shipped rates for one thread, apart from those given there."""
    document = shipped()
    tables = {str(count): document["threads"]["1"] | rates for count, rates in (kernels or {1: {}}).items()}
    path.write_text(json.dumps(document | {"threads": tables} | keys))
    return path
