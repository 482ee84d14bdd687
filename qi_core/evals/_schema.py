"""What the parts of a case have in common: they are strict, since a slip must not pass."""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
import regex
from pydantic.alias_generators import to_camel

from qi_core._util.q_code import Q_CODE_TOOLS

T = TypeVar("T")

UNWATCHED = (".git", "__pycache__")
"""Folders that change by themselves, and so are no part of a side effect."""


class Part(pydantic.BaseModel):
    """It is validated with `folder`, where its paths start, and `file` in the context."""

    model_config = pydantic.ConfigDict(
        alias_generator=to_camel, extra="forbid", strict=True, frozen=True, defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: object) -> object:
        keys = [to_camel(name) for name in cls.model_fields]
        for key, value in given.items() if isinstance(given, dict) else ():
            if key not in keys:
                near = get_close_matches(str(key), keys, 1)
                remedy = f"Is {near[0]} meant?" if near else f"Use {', '.join(keys)}."
                raise ValueError(f"there is no key {key!s:.60}. {remedy}")
            if value is None:
                raise ValueError(f"{key} has no value. Give it one, or leave it out.")
        return given


def own_name(tool: str) -> str:
    """`write_file` means `write`, or a case that forbids it could never fail."""
    return Q_CODE_TOOLS.get(tool.lower(), tool)


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


def compiled(pattern: str, flags: int = 0) -> regex.Pattern[str]:
    """Raises ValueError, which says what is wrong with the pattern."""
    if "\b" in pattern:
        raise ValueError(r"this has a backspace. For the \b of a word, use single quotes, or \\b.")
    try:
        return regex.compile(pattern, flags)
    except (regex.error, ValueError, RecursionError) as error:
        raise ValueError(f"this is not a regular expression: {error}.") from None


def _inside(path: str) -> str:
    plain = Path(os.path.normpath(path))
    if plain.anchor or plain.parts[:1] in ((), ("..",)):
        raise ValueError(f"{path:.100} is not a file in the workspace. Give a relative path.")
    for name in {*plain.parts} & {*UNWATCHED}:
        raise ValueError(f"what is in {name} is not looked at. Use verify.")
    return plain.as_posix()


def _beside_the_case(given: object, info: pydantic.ValidationInfo) -> Path:
    context = info.context or {}
    if not isinstance(given, str | Path):
        raise ValueError("give the path of a folder.")
    if not os.path.isdir(folder := Path(os.path.realpath(context.get("folder", Path()) / given))):
        raise ValueError(f"{folder} is not a folder.")
    if (file := context.get("file")) and file.resolve().is_relative_to(folder):
        raise ValueError("this folder holds the case itself, which gives the answers away.")
    return folder


Some = Annotated[list[T], pydantic.BeforeValidator(_listed), pydantic.Field(min_length=1)]
"""One item may be written without the list around it."""
Text = Annotated[str, pydantic.Field(min_length=1)]
Regex = Annotated[Text, pydantic.AfterValidator(lambda it: compiled(it).pattern)]
ToolName = Annotated[str, pydantic.Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Inside = Annotated[Text, pydantic.AfterValidator(_inside)]
Folder = Annotated[Path, pydantic.BeforeValidator(_beside_the_case)]
Amount = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Arguments = dict[str, pydantic.JsonValue]
