"""Replacing a file on this machine. It blocks."""

import os
import shutil
import tempfile
from pathlib import Path


def replace(file: Path, data: bytes, *, private: bool = False) -> None:
    """A reader, or a crash, finds all of the old or all of the new.

    The mode is kept. A new file that is `private` is for its owner alone.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as folder:
        with open(draft := Path(folder, "new"), "wb") as opened:
            opened.write(data)
            opened.flush()
            os.fsync(opened.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        elif private:
            draft.chmod(0o600)
        draft.replace(file)
