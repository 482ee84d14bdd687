"""Making an image fit to send. One that a provider refuses would fail every later request."""

import io
import zlib
from typing import NamedTuple

from qi_core._util import MB

MAX_RESULT_IMAGES = 8
_MOST_BYTES = 10 * MB
_MOST_PIXELS = 50_000_000
_PLAIN_BYTES = MB
_SIDE = 2000
_SENT_AS_THEY_ARE = ("PNG", "JPEG", "WEBP")


class Image(NamedTuple):
    media_type: str
    data: bytes


def is_image_path(path: str) -> bool:
    """Return whether a path has the suffix of an image that `prepare` can read."""
    return path.lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp"))


def prepare_image(data: bytes) -> Image:
    """Decode an image whole, and shrink it if it is large. Blocks, and raises ValueError."""
    import PIL.Image

    if len(data) > _MOST_BYTES:
        raise ValueError(f"it is past the limit of {_MOST_BYTES:,} bytes")
    data = _without_damaged_extras(data) if data.startswith(b"\x89PNG") else data
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=[*_SENT_AS_THEY_ARE, "GIF", "BMP"])
        if image.width * image.height <= _MOST_PIXELS:
            image.load()
    except Exception:  # each decoder has errors of its own
        raise ValueError("it is not a whole PNG, JPEG, WebP, GIF or BMP") from None
    if image.width * image.height > _MOST_PIXELS:
        raise ValueError(f"it is past the limit of {_MOST_PIXELS:,} pixels")
    small = len(data) <= _PLAIN_BYTES and max(image.size) <= _SIDE
    # Pillow is content with the pixels of a PNG, but a stricter decoder wants its end too.
    whole = image.format != "PNG" or data.endswith(b"IEND\xaeB`\x82")
    if small and whole and image.format in _SENT_AS_THEY_ARE:
        return Image(PIL.Image.MIME[image.format], data)
    layer = image.convert("RGBA")
    layer.thumbnail((_SIDE, _SIDE))
    flat, out = PIL.Image.new("RGB", layer.size, "white"), io.BytesIO()
    flat.paste(layer, mask=layer)
    flat.save(out, "JPEG", quality=85)
    return Image("image/jpeg", out.getvalue())


def _without_damaged_extras(png: bytes) -> bytes:
    """Viewers skip an optional chunk with a wrong checksum, but Pillow refuses the whole file."""
    kept, start = [png[:8]], 8
    while start + 12 <= len(png):
        chunk = png[start : start + 12 + int.from_bytes(png[start : start + 4])]
        if chunk[4:5].isupper() or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)
