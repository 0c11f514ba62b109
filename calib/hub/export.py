"""Running optimum's exporter on a folder of safetensors, in a process of its own."""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from calib.errors import InputError
from calib.folders.layout import CONFIG, WEB_GRAPHS, open_folder, read_json
from calib.folders.side_files import MODULES, side_files
from calib.scratch import Scratch

WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# optimum asks the hub for a model's task, and cannot for a folder. Here it follows from the class that was saved.
_TASKS = {
    "ForCausalLM|LMHeadModel": "text-generation-with-past",
    "(Whisper|Speech2Text|Moonshine)ForConditionalGeneration": "automatic-speech-recognition-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "ForConditionalGeneration|MTModel|T5WithLMHeadModel": "text2text-generation-with-past",
    "ForCTC": "automatic-speech-recognition",
    "(Wav2Vec2|Hubert|WavLM)ForSequenceClassification|ForAudioClassification": "audio-classification",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMultipleChoice": "multiple-choice",
    "ForMaskedLM": "fill-mask",
    r"ForImageClassification\w*": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForDepthEstimation": "depth-estimation",
}
_FEATURES = "feature-extraction"
_INSTALL = 'Install the exporter with `pip install ".[export]"` in calib\'s folder'


def has_weights(names: Iterable[str]) -> bool:
    found = set(names)
    return CONFIG in found and any(map(WEIGHTS.fullmatch, found))


def needs_export(folder: Path) -> bool:
    has_graph = any(any(place.glob("[!.]*.onnx")) for place in (folder, folder / WEB_GRAPHS))
    return (
        not has_graph and not (folder / "genai_config.json").exists() and has_weights(p.name for p in folder.glob("*"))
    )


def export_command(settings: Path, model: object, name: str) -> str:
    """For the user to run. `settings` is a folder with the model's configs."""
    return shlex.join(["optimum-cli", "export", "onnx", "--model", str(model), *_flags(settings), f"{name}-onnx"])


def check_exporter(settings: Path, subject: object, command: str) -> None:
    if "timm" in _flags(settings):
        cause = "it is a timm model with no ONNX graph, which optimum exports only by its name on the hub"
        raise InputError(subject, cause, f"Install optimum-onnx and timm, run `{command}`, and give calib that folder.")
    try:
        importlib.metadata.version("optimum-onnx")
    except importlib.metadata.PackageNotFoundError as error:
        fix = f"{_INSTALL}. Or run `{command}` where optimum-onnx is installed, and give calib that folder."
        raise InputError(subject, "it has its weights as safetensors, and no ONNX graph", fix) from error


def export(source: Path, target: Path, subject: object, command: str, *, offline: bool) -> None:
    """Write the new folder `target` whole, with the graphs and with the source's own configs."""
    with Scratch(target.parent) as scratch:
        # With -P, no module comes from the working folder. With no input, nobody can agree to run the model's code.
        words = [sys.executable, "-P", "-m", "optimum.exporters.onnx", "--model", str(source.absolute())]
        done = subprocess.run(
            [*words, *_flags(source), str(draft := scratch / "model")],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {}),
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode or not any(draft.glob("*.onnx")):
            raise _failure(subject, command, done)
        _add_own_files(source, draft)
        try:
            draft.rename(target)
        except OSError:
            if not target.is_dir():  # or else another run has just exported the same
                raise


def _flags(folder: Path) -> list[str]:
    config = read_json(folder / CONFIG)
    if "pretrained_cfg" in config:
        return ["--task", "image-classification", "--library-name", "timm"]
    saved_as = str(next(iter(config.get("architectures") or ()), ""))
    task = next((task for ending, task in _TASKS.items() if re.search(f"({ending})$", saved_as)), _FEATURES)
    # sentence-transformers runs the bare transformer from ONNX, and its other modules itself.
    embeds = (folder / MODULES).is_file() and any(folder.glob("*_Pooling"))
    return ["--task", _FEATURES if embeds else task, "--library-name", "transformers"]


def _add_own_files(source: Path, draft: Path) -> None:
    """The exporter leaves out the card, the licence and sentence-transformers' modules."""
    for name in side_files(replace(open_folder(draft), root=source), []):
        if not (draft / name).exists():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, draft / name)


def _failure(subject: object, command: str, done: subprocess.CompletedProcess[str]) -> InputError:
    if "trust_remote_code" in done.stdout:
        fix = f"If you trust that code, run `{command} --trust-remote-code` yourself, and give calib that folder."
        return InputError(subject, "it can only be exported by running code that comes with it", fix)
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", done.stdout, re.MULTILINE)
    said = errors[-1][:300] if errors else f"it ended with code {done.returncode}"
    return InputError(subject, f"optimum could not export it ({said})", f"To see all that it says, run `{command}`.")
