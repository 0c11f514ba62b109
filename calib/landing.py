"""Moving finished files into place, so that a failure or a kill never leaves a mix of two models."""

import ctypes
import filecmp
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from calib.scratch import SCRATCH_PREFIX, Scratch

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def move(draft: Path, path: Path, attic: Path, undo: ExitStack) -> None:
    """What it replaces is kept in `attic`, and `undo` learns how to put it back."""
    if os.path.lexists(path):
        earlier = _place_for(path, attic, undo)
        try:
            os.link(path, earlier, follow_symlinks=False)  # so that a reader never finds the name missing
        except (OSError, NotImplementedError):
            path.rename(earlier)
    else:
        undo.callback(_put_back, path, draft)
    draft.replace(path)


def remove(path: Path, attic: Path, undo: ExitStack) -> None:
    if os.path.lexists(path):
        path.rename(_place_for(path, attic, undo))


def _place_for(path: Path, attic: Path, undo: ExitStack) -> Path:
    if path.is_dir() and not path.is_symlink():
        raise IsADirectoryError(f"{path.name} is a folder")
    earlier = Path(tempfile.mkdtemp(dir=attic)) / "earlier"
    undo.callback(_put_back, earlier, path)
    return earlier


def _put_back(moved: Path, path: Path) -> None:
    with suppress(OSError):  # the move itself may be what failed
        moved.replace(path)


def update_folder(folder: Path, draft: Path, earlier: Collection[Path]) -> None:
    """Put the files of `draft` in the place of the `earlier` ones. All paths but `folder` are relative to it.

    `draft` is a scratch folder. The folder's other files stay where they are.
    """
    folder = folder.resolve()
    new = [file.relative_to(folder / draft) for file in (folder / draft).rglob("*") if file.is_file()]
    changed = sorted((name for name in new if not _is_same(folder / draft / name, folder / name)), key=_turn)
    gone = set(earlier) - set(new)
    if len(changed) == 1 and not gone:
        (folder / changed[0]).parent.mkdir(parents=True, exist_ok=True)
        (folder / draft / changed[0]).replace(folder / changed[0])
    elif changed or gone:
        with _set_aside(folder, {folder / name for name in earlier}) as place, ExitStack() as undo:
            # Where the folder stays in view, the old graphs go first and the new ones come last.
            for name in sorted({*changed, *gone}, key=_turn, reverse=True):
                remove(place / name, place / draft.parent, undo)
            for name in changed:
                (place / name).parent.mkdir(parents=True, exist_ok=True)
                move(place / draft / name, place / name, place / draft.parent, undo)
            undo.pop_all()
            for inner in sorted({inner for name in gone for inner in name.parents[:-1]}, reverse=True):
                with suppress(OSError):  # it is not empty
                    (place / inner).rmdir()


def _turn(name: Path) -> tuple[bool, bool, Path]:
    """First the hidden list of calib's files, by which a later run knows the others."""
    return not name.name.startswith("."), name.suffix.lower() == ".onnx", name


def _is_same(draft: Path, path: Path) -> bool:
    return path.is_file() and filecmp.cmp(draft, path, shallow=False)


@contextmanager
def _set_aside(folder: Path, own: Collection[Path]) -> Iterator[Path]:
    """Yield where the folder is while a twin stands in for it, so that all changes to it show at once.

    The folder itself returns, since a shell or a container may be holding it. A mounted volume cannot be moved, and
    not every file system can swap two folders. Such a folder is yielded where it is.
    """

    def duplicate(file: str, twin: str) -> None:
        if Path(file) in own and not file.endswith(".onnx"):
            shutil.copy2(file, twin)  # ONNX refuses a file of weights that has two names
        else:
            os.link(file, twin)

    with ExitStack() as stack:
        place = folder
        with suppress(OSError):
            if sys.platform == "linux" and not os.path.ismount(folder):
                twin = stack.enter_context(Scratch(folder.parent)) / folder.name
                drafts = shutil.ignore_patterns(f"{SCRATCH_PREFIX}*")
                shutil.copytree(folder, twin, symlinks=True, ignore=drafts, copy_function=duplicate)
                _swap(folder, twin)
                stack.callback(_swap, folder, twin)
                place = twin
        yield place


def _swap(one: Path, other: Path) -> None:
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None or rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), "the folders cannot be swapped", str(one))
