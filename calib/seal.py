"""A digest at the end of a model's files, which shows that calib wrote them and that nobody has changed them since.

In a graph's file it is a protobuf field that ONNX does not define, which readers skip, so the model's metadata stays
the user's. In a file of weights it lies past the last tensor.
"""

import hashlib
from pathlib import Path

# The digest is to show accidents, not forgery, and every byte counts against a limit on size.
_NAME, _DIGITS, _CHUNK = b"calib:", 16, 1 << 20
# The key of a string in field 2**25 - 1, far from any that ONNX may add, and then its length.
_OPENING = bytes([0xFA, 0xFF, 0xFF, 0x7F, len(_NAME) + _DIGITS]) + _NAME
SEAL_BYTES = len(_OPENING) + _DIGITS


def seal(path: Path) -> None:
    ending = _OPENING + _digest(path, path.stat().st_size)
    with path.open("ab") as file:
        file.write(ending)


def is_sealed(path: Path) -> bool:
    size = max(path.stat().st_size - SEAL_BYTES, 0)
    with path.open("rb") as file:
        file.seek(size)
        ending = file.read()
    return ending.startswith(_OPENING) and ending == _OPENING + _digest(path, size)


def _digest(path: Path, size: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, _CHUNK):
            digest.update(file.read(min(_CHUNK, size - start)))
    return digest.hexdigest()[:_DIGITS].encode()
