"""Which process is working on a run: the one that holds a lock in its folder.

The system drops a lock when its process ends, however that happens. Nothing here imports torch.
"""

import fcntl
from pathlib import Path
from typing import BinaryIO

from fastgcil.engine.errors import InputError

LOCK = ".lock"


def claim(folder: Path) -> BinaryIO | None:
    """The lock, which lasts until it is closed, or None if another holds it."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / LOCK).open("ab")
    if _lock(file, fcntl.LOCK_EX):
        return file
    file.close()
    return None


def is_claimed(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    with (folder / LOCK).open("rb") as file:
        return not _lock(file, fcntl.LOCK_SH)


def _lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise InputError(
            f"{file.name} can't be locked: {error.strerror}. A run folder needs a file system with "
            "flock."
        ) from error
    return True
