"""Images that a person drags in, or has on the clipboard. These block."""

import io
import os
import shlex
from urllib.parse import unquote

from qi_core._limits import Limits
from qi_core._messages import Attachment
from qi_core.errors import InvalidInput
from qi_core.extensions._shared.text import is_image_path

_LONGEST_DROP = 10_000


def dropped(text: str) -> list[Attachment]:
    """Return the images, if a paste is nothing but the absolute paths of some."""
    if len(text) > _LONGEST_DROP:
        return []
    try:
        words = [text.strip()] if os.path.isfile(text.strip()) else shlex.split(text)
    except ValueError:
        return []
    paths = [unquote(it[7:]) if it.startswith("file://") else it for it in words]
    is_images = all(os.path.isabs(it) and is_image_path(it) and os.path.isfile(it) for it in paths)
    return [*map(_read, paths)] if is_images else []


def on_clipboard() -> list[Attachment]:
    from PIL import Image, ImageGrab

    try:
        found = ImageGrab.grabclipboard()
    except (OSError, NotImplementedError):
        raise InvalidInput(
            "The clipboard cannot be read here. Install wl-paste or xclip, or drag the file in."
        ) from None
    if not isinstance(found, Image.Image):
        raise InvalidInput(
            "There is no image on the clipboard. For text, use the terminal's paste."
        )
    found.save(file := io.BytesIO(), "PNG")
    return [Attachment("clipboard.png", file.getvalue())]


def _read(path: str) -> Attachment:
    try:
        with open(path, "rb") as file:  # one that is cut here is refused with the prompt
            data = file.read(Limits().prompt_image_bytes + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    return Attachment(os.path.basename(path), data)
