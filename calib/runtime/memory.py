"""Keeping one step's models from adding to the next step's peak.

Memory is given back at two moments: before a large model is loaded, and when a job on a large model takes a new step.
"""

import ctypes
import gc
import sys
from collections.abc import Callable
from functools import cache

import onnx.parser
import onnxruntime as ort

from calib.progress import Progress

# For a smaller model, saving memory costs more time than it is worth.
LARGE_BYTES = 2**25


def with_shared_arena(options: ort.SessionOptions) -> ort.SessionOptions:
    """For sessions that take turns with one working memory, on inputs of ever other shapes."""
    _register_arena()
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    return options


@cache
def _register_arena() -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


@cache
def _arena_session() -> ort.InferenceSession:
    """An arena gives its free parts back only at the end of a run that asks for it."""
    text = '<ir_version: 8, opset_import: ["": 13]> g () => (float y) { y = Constant<value_float=0.0>() }'
    model = onnx.parser.parse_model(text)
    options = with_shared_arena(ort.SessionOptions())
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def release_memory(model_bytes: int) -> None:
    """Graphs are full of cycles, and glibc keeps what a closed session freed."""
    if model_bytes < LARGE_BYTES:
        return
    gc.collect()
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    _arena_session().run(None, {}, options)
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def releasing(progress: Progress, model_bytes: Callable[[], int]) -> Progress:
    """A step is a new stage, or a round of one whose end is not known, such as a candidate of the search."""
    latest = None

    def told(stage: str, done: int, total: int | None) -> None:
        nonlocal latest
        if stage != latest or total is None:
            release_memory(model_bytes())
        latest = stage
        progress(stage, done, total)

    return told
