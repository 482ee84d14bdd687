"""Converting between a file's bytes and the UTF-8 that the file tools work in.

An encoding is never guessed. The model names one, and a change is refused if that encoding does
not fit the file.
"""

import codecs
import functools

from qi_core import ToolError
from qi_core.extensions._shared.text import is_binary, split_blocks

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # This must come before UTF-16's BOM, which it starts with.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


@functools.lru_cache
def codec_name(encoding: str) -> str:
    """Return Python's own name for an encoding, or raise ToolError."""
    try:
        # This fails for a codec that is not a text encoding, such as hex.
        "a".encode(encoding).decode(encoding, "replace")
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise ToolError(
            f"{encoding!r:.40} is not an encoding. Use a name such as cp1252, gbk or utf-16."
        ) from None


def codec_for(path: str, data: bytes, encoding: str) -> str:
    """Return the codec for a file in the named encoding. The codec keeps a BOM as a character.

    Raises:
        ToolError: The encoding is unknown, or it contradicts the file's BOM or lack of one.
    """
    codec = codec_name(encoding).removesuffix("-sig")
    bom_codec = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None)
    if bom_codec:
        if codec not in (bom_codec, bom_codec.removesuffix("-le").removesuffix("-be")):
            raise ToolError(f"{path} has the BOM of {bom_codec}. Give encoding={bom_codec}.")
        return bom_codec
    if codec in ("utf-16", "utf-32"):
        raise ToolError(f"{path} has no BOM. If it is {codec}, give {codec}-le or {codec}-be.")
    return codec


def is_valid(data: bytes, codec: str) -> bool:
    """Return True if the codec can decode all of the data."""
    if codec == "utf-8" and data.isascii():
        return True
    decoder = codecs.getincrementaldecoder(codec)()
    try:
        for block in split_blocks(data):
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeError:
        return False
    return True


def to_utf8(path: str, data: bytes, codec: str) -> bytes:
    """Return a text file as UTF-8, for reading. Bytes that the codec cannot decode are allowed."""
    utf8 = data if codec == "utf-8" else data.decode(codec, "replace").encode(errors="replace")
    if is_binary(utf8):
        raise ToolError(
            f"{path} is binary or UTF-16 ({len(data):,} bytes). "
            "Use a command on it, or give its encoding."
        )
    return utf8


def to_utf8_exactly(path: str, data: bytes, codec: str) -> bytes:
    """Return a text file as UTF-8, for changing.

    Raises:
        ToolError: `from_utf8` would not give the same bytes back, or the file is really UTF-8.
    """
    utf8 = to_utf8(path, data, codec)
    if not is_valid(data, codec):
        raise ToolError(
            f"{path} is not {codec.upper()}, so this change would damage it. "
            "Read it and change it with its encoding, such as encoding=cp1252."
        )
    if utf8 == data:
        return utf8
    # Nearly any bytes are valid in cp1252 and similar encodings, but few are valid UTF-8 by chance.
    # The exceptions are ISO 2022, which uses only ASCII bytes, and UTF-16 and UTF-32, with NULs.
    may_pass_for_utf8 = codec.startswith("iso2022") or b"\0" in data
    if not may_pass_for_utf8 and is_valid(data, "utf-8"):
        raise ToolError(f"{path} is UTF-8, so {codec} would damage it. Leave encoding out.")
    if utf8.decode().encode(codec, "replace") != data:
        raise ToolError(f"{path} has bytes that {codec} would change. Use a command on it.")
    return utf8


def from_utf8(path: str, utf8: bytes, codec: str) -> bytes:
    """Return the bytes to store, or raise ToolError if the encoding lacks a character."""
    if codec == "utf-8":
        return utf8
    text = utf8.decode()
    data = text.encode(codec, "replace")
    if data.decode(codec, "replace") != text:
        lacking = (char for char in text if char.encode(codec, "replace").decode(codec) != char)
        raise ToolError(
            f"{path} is unchanged, since {codec} cannot hold {next(lacking, text)!r:.20}. "
            "Use other characters."
        )
    return data
