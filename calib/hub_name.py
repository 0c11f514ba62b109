"""Names of the form hf://OWNER/NAME[@REVISION][/GRAPH.onnx]. Nothing else makes calib use the network."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from calib.errors import InputError

# A Path keeps one of the two slashes.
_PREFIX = re.compile(r"hf://?")
_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>refs/[\w.-]+/[\w.-]+|[^/@]+))?(/(?P<graph>.+\.onnx))?/?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None = None
    graph: str | None = None
    """One file of the repository, where the whole model is not meant."""

    def __str__(self) -> str:
        return (
            f"hf://{self.repository}" + f"@{self.revision}" * bool(self.revision) + f"/{self.graph}" * bool(self.graph)
        )


def hub_name(model: object) -> HubName | None:
    """None for anything that lacks the prefix."""
    text = model.as_posix() if isinstance(model, Path) else model
    if not isinstance(text, str) or not (prefix := _PREFIX.match(text)):
        return None
    found = _NAME.fullmatch(rest := text[prefix.end() :])
    if found is None or ".." in rest.split("/"):
        fix = "Write hf://OWNER/NAME, with @REVISION for a branch, a tag or a commit. In a branch, write %2F for a /."
        raise InputError(f"hf://{rest}", "this is not the name of a model on the Hugging Face hub", fix)
    return HubName(found["repository"], found["revision"] and unquote(found["revision"]), found["graph"])


def check_not_meant_for_hub(path: Path) -> None:
    """For a path that does not exist, but reads like a model's name or the address of its page."""
    text = re.sub(r"^(https?:/+)?(huggingface\.co|hf\.co)/", "", path.as_posix())
    is_name = _NAME.fullmatch(text) and path.suffix.lower() != ".onnx" and not Path(path.parts[0]).exists()
    if is_name and not path.exists():
        raise InputError(
            path, "no such file or folder", f"Check the path. For the Hugging Face hub, write hf://{text}."
        )
