"""The settings of an interactive front end."""

import re
from typing import Annotated, Literal

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from qi_core.config import Section


def _or_default(default: str) -> pydantic.WrapValidator:
    """qi takes any other value for the default, and its files must go on working."""

    def check(value: object, valid: pydantic.ValidatorFunctionWrapHandler) -> object:
        try:
            return valid(value)
        except pydantic.ValidationError:
            return default

    return pydantic.WrapValidator(check)


class History(Section):
    enabled: bool = True
    max_lines: PositiveInt = 1000
    max_line_bytes: PositiveInt = 32_768
    scope: Literal["project", "global", "both"] = "both"
    exclude_patterns: list[re.Pattern[str]] = pydantic.Field(default_factory=list)
    exclude_defaults: bool = True
    redact: bool = False


class _BranchSummary(Section):
    skip_prompt: bool = False


class ChatSettings(Section):
    """What a front end draws by. Read them with `Config.read`; docs/settings.md explains each."""

    tui: bool = True
    tui_mode: Annotated[Literal["fullscreen", "regular"], _or_default("fullscreen")] = "fullscreen"
    theme: Annotated[Literal["dark", "light", "auto"], _or_default("auto")] = "auto"
    double_escape_action: Annotated[Literal["tree", "fork", "none"], _or_default("tree")] = "tree"
    hide_thinking_block: bool = False
    editor_padding_x: NonNegativeInt = 1
    output_pad: NonNegativeInt = 1
    autocomplete_max_visible: PositiveInt = 5
    quiet_startup: bool = False
    startup_trace: bool = False


class AllChatSettings(ChatSettings):
    """With those that only the chat itself, or the crash guard, acts on."""

    version_notice: bool = True
    crash_guard: bool = True
    enabled_models: list[str] = pydantic.Field(default_factory=list)
    branch_summary: _BranchSummary = pydantic.Field(default_factory=_BranchSummary)
    history: History = pydantic.Field(default_factory=History)
