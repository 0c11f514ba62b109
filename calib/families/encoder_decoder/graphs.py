"""Which graphs of a folder make an encoder-decoder."""

from dataclasses import dataclass
from pathlib import Path

from calib.errors import InputError
from calib.folders.layout import Layout, ModelFolder

_ENCODER, _MERGED, _FIRST, _CACHED = "encoder_model", "decoder_model_merged", "decoder_model", "decoder_with_past_model"
_LATER = "it for all tokens but the first"
EXPORT = "Export it again with `optimum-cli export onnx`."


@dataclass(frozen=True)
class Graphs:
    encoder: Path
    decoder: Path
    """It takes the first step, and the later ones too if there is no `cached`."""
    cached: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [self.encoder, self.decoder, *filter(None, [self.cached])]

    def missing_cached(self) -> InputError:
        return _missing(self.decoder.parent, _CACHED, _LATER)


def is_seq2seq(folder: ModelFolder) -> bool:
    """Also if a graph is missing, so that the error can name it."""
    has_part = not folder.graphs.keys().isdisjoint((_ENCODER, _MERGED, _FIRST, _CACHED))
    return folder.is_encoder_decoder or (has_part and bool(folder.config.get("is_encoder_decoder")))


def find_graphs(folder: ModelFolder, *, quantized: bool = False) -> Graphs:
    """Among variants, a float folder means the plain files. A quantized one must leave no doubt."""
    if folder.layout is Layout.GENAI:
        raise InputError(folder.root, "calib cannot run an encoder-decoder in onnxruntime-genai's layout", EXPORT)
    place = next(iter(folder.graphs.values()))[0].parent

    def file(part: str, role: str) -> Path:
        if part not in folder.graphs:
            raise _missing(place, part, role)
        files = folder.graphs[part]
        if len(files) > 1 and (quantized or files[0].stem != part):
            cause = f"it holds variants of a graph ({', '.join(one.name for one in files)})"
            raise InputError(folder.root, cause, "Keep only the one that is meant.")
        return files[0]

    encoder = file(_ENCODER, "its encoder")
    if _CACHED in folder.graphs:
        return Graphs(encoder, file(_FIRST, "it for the first token"), file(_CACHED, _LATER))
    return Graphs(encoder, file(_FIRST if _FIRST in folder.graphs else _MERGED, f"it or {_FIRST}.onnx as its decoder"))


def _missing(place: Path, part: str, role: str) -> InputError:
    fix = "Copy it into the folder. To work on one graph alone, give its .onnx file."
    return InputError(place / f"{part}.onnx", f"there is no such file, and the model needs {role}", fix)
