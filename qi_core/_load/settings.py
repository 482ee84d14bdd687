"""The settings of the runtime itself. A plugin declares its own."""

import re
from difflib import get_close_matches
from typing import Annotated, Any, Literal

import pydantic
from pydantic import NonNegativeInt, PositiveInt
from pydantic_core import PydanticCustomError

from qi_core._messages import CacheMode, ThinkingLevel
from qi_core._protocols import SandboxMode
from qi_core.config import Section

_Ratio = Annotated[float, pydantic.Field(gt=0, le=1)]
_Amount = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


def _defaults() -> Any:
    """A section's default. Calling its class instead would build its validator a second time."""
    return pydantic.Field(default_factory=dict, validate_default=True)


class _ContextSettings(Section):
    tool_history: bool = True
    limit_tokens: PositiveInt | None = None
    file_chars: PositiveInt | None = None
    file_rule_chars: PositiveInt | None = None


class _CompactionSettings(Section):
    enabled: bool = True
    model: str | None = None
    reserve_tokens: NonNegativeInt | None = None
    keep_recent_tokens: NonNegativeInt | None = None
    summary_tokens: PositiveInt | None = None
    warn_ratio: _Ratio | None = None
    compact_ratio: _Ratio | None = None
    block_ratio: _Ratio | None = None


class _BranchSummarySettings(Section):
    reserve_tokens: NonNegativeInt | None = None


class _LimitSettings(Section):
    reply_tokens: PositiveInt | None = None
    long_reply_tokens: PositiveInt | None = None
    prompt_bytes: PositiveInt | None = None
    result_chars: PositiveInt | None = None
    output_bytes: PositiveInt | None = None


class _CacheSettings(Section):
    mode: CacheMode = "auto"
    keepalive_ms: NonNegativeInt | None = None


class _ShellSettings(Section):
    timeout_ms: PositiveInt = 120_000
    max_timeout_ms: PositiveInt = 1_800_000
    max_buffer: PositiveInt = 4_194_304
    allow_absolute_cwd: bool = False
    kill_background_on_exit: bool = False
    pass_env: list[str] = pydantic.Field(default_factory=list)


class _GuardSection(Section):
    """A misspelt key here would be a guard that is silently off."""

    model_config = pydantic.ConfigDict(extra="forbid")


class _PermissionSettings(_GuardSection):
    allow: list[str] = pydantic.Field(default_factory=list)
    ask: list[str] = pydantic.Field(default_factory=list)
    deny: list[str] = pydantic.Field(default_factory=list)
    default: Literal["allow", "ask", "deny"] = "allow"


class _BudgetSettings(_GuardSection):
    steps: PositiveInt | None = None
    tokens: PositiveInt | None = None
    cost: _Amount | None = None
    seconds: _Amount | None = None


class _SandboxSettings(_GuardSection):
    mode: SandboxMode = "danger-full-access"
    network: bool = False
    required: bool = True
    readable: list[str] = pydantic.Field(default_factory=list)


class _ProviderRetry(Section):
    timeout_ms: PositiveInt | None = None
    total_timeout_ms: PositiveInt | None = None
    max_retries: NonNegativeInt | None = None
    max_retry_delay_ms: NonNegativeInt | None = None


class RetrySettings(Section):
    enabled: bool = True
    max_retries: NonNegativeInt | None = None
    base_delay_ms: NonNegativeInt | None = None
    max_retry_delay_ms: NonNegativeInt | None = None
    wait_notices_ms: list[NonNegativeInt] | None = None
    provider: _ProviderRetry = _defaults()


class EvalSettings(Section):
    """Under `evals`. A start does not read them."""

    judge_model: str | None = None
    judge_base_url: str | None = pydantic.Field(default=None, repr=False)
    judge_api_key: str | None = pydantic.Field(default=None, repr=False)
    langfuse_dataset: str = "qi-evals"


class Settings(Section):
    default_provider: str | None = None
    default_model: str | None = None
    default_thinking_level: ThinkingLevel = "medium"
    model_thinking_levels: dict[str, ThinkingLevel] = pydantic.Field(default_factory=dict)
    thinking_budgets: dict[ThinkingLevel, NonNegativeInt] = pydantic.Field(default_factory=dict)
    default_tools: list[str] | None = None
    deferred_tools: list[str] = pydantic.Field(default_factory=list)
    additional_directories: list[str] = pydantic.Field(default_factory=list)
    shell_path: str | None = None
    shell: _ShellSettings = _defaults()
    session_dir: str | None = None
    session_store: str | None = pydantic.Field(default=None, repr=False)
    auto_title: bool = True
    restore_model: bool = True
    context: _ContextSettings = _defaults()
    loop_detection: bool = True
    compaction: _CompactionSettings = _defaults()
    branch_summary: _BranchSummarySettings = _defaults()
    limits: _LimitSettings = _defaults()
    cache: _CacheSettings = _defaults()
    retry: RetrySettings = _defaults()
    permissions: _PermissionSettings | None = None
    budget: _BudgetSettings | None = None
    sandbox: _SandboxSettings = _defaults()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _no_misspelt_guard(cls, found: object) -> object:
        guards = ("permissions", "budget", "sandbox")
        for key in found if isinstance(found, dict) else ():
            if key not in guards and (meant := get_close_matches(key.lower(), guards, 1, 0.83)):
                raise PydanticCustomError("misspelt", f"rename {key} to {meant[0]}")
        return found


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
