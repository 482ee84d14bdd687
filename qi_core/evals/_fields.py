"""The base class and the field types from which the schema of a case is built.

Validation is strict, because a mistake in a case could otherwise make the case pass.
"""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
import regex
from pydantic.alias_generators import to_camel

T = TypeVar("T")

IGNORED_FOLDERS = (".git", "__pycache__")
"""Folders that change by themselves, so a change in one does not count as a side effect."""


class StrictModel(pydantic.BaseModel):
    """An object in a case. Its keys are in camelCase, and an unknown or null key is an error.

    The validation context has `file`, which is the case's file or None, and `folder`, from which
    the case's relative paths start.
    """

    model_config = pydantic.ConfigDict(
        alias_generator=to_camel, extra="forbid", strict=True, frozen=True, defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        keys = [to_camel(name) for name in cls.model_fields]
        for key, value in data.items():
            if key not in keys:
                similar = get_close_matches(str(key), keys, 1)
                remedy = f"Did you mean {similar[0]}?" if similar else f"Use {', '.join(keys)}."
                raise ValueError(f"there is no key {key!s:.60}. {remedy}")
            if value is None:
                raise ValueError(f"{key} has no value. Give it one, or leave it out.")
        return data


def compile_regex(pattern: str, flags: int = 0) -> regex.Pattern[str]:
    """Compile a user's pattern, or raise a ValueError that says what is wrong with it."""
    if "\b" in pattern:
        raise ValueError(
            r"this has a backspace. For a word boundary, put \b in single quotes, or write \\b."
        )
    try:
        return regex.compile(pattern, flags)
    except (regex.error, ValueError, RecursionError) as error:
        raise ValueError(f"this is not a regular expression: {error}.") from None


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _normalize_workspace_path(path: str) -> str:
    normalized = Path(os.path.normpath(path))
    if normalized.anchor or not normalized.parts or normalized.parts[0] == "..":
        raise ValueError(f"{path:.100} is not a file in the workspace. Give a relative path.")
    for name in normalized.parts:
        if name in IGNORED_FOLDERS:
            raise ValueError(f"the files in {name} are not checked. Use verify.")
    return normalized.as_posix()


def _resolve_folder(path: object, info: pydantic.ValidationInfo) -> Path:
    if not isinstance(path, str | Path):
        raise ValueError("give the path of a folder.")
    context = info.context or {}
    folder = Path(os.path.realpath(context.get("folder", Path()) / path))
    if not os.path.isdir(folder):
        raise ValueError(f"{folder} is not a folder.")
    case_file = context.get("file")
    if case_file and case_file.resolve().is_relative_to(folder):
        raise ValueError("this folder holds the case itself, which gives the answers away.")
    return folder


OneOrMore = Annotated[list[T], pydantic.BeforeValidator(_as_list), pydantic.Field(min_length=1)]
"""A list that is not empty. A single item may be written without the list around it."""
Text = Annotated[str, pydantic.Field(min_length=1)]
Regex = Annotated[Text, pydantic.AfterValidator(lambda pattern: compile_regex(pattern).pattern)]
ToolName = Annotated[str, pydantic.Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
WorkspacePath = Annotated[Text, pydantic.AfterValidator(_normalize_workspace_path)]
"""A relative path that stays inside the workspace, and outside `IGNORED_FOLDERS`."""
SourceFolder = Annotated[Path, pydantic.BeforeValidator(_resolve_folder)]
"""A folder to copy into the workspace. A relative path starts at the case's file."""
Dollars = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Arguments = dict[str, pydantic.JsonValue]
