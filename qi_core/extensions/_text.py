"""Telling what a file holds, and reading it as the model sees it."""

import re

_IMAGE = re.compile(r"\.(png|jpe?g|gif|webp|bmp)$", re.I)


def as_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def text_lines(data: bytes) -> list[str]:
    """Return a file's lines, numbered as editors and ripgrep do."""
    text = as_text(data)
    return text.removesuffix("\n").split("\n") if text else []


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8000]


def names_image(path: str) -> bool:
    return bool(_IMAGE.search(path))


def start_of(text: str, size: int) -> str:
    """Return as much of a text as fits in that many bytes of UTF-8."""
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")
