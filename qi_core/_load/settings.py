"""The keys of settings.json that the runtime and evals read.

docs/settings.md explains each key. A plugin declares its own settings, in its own module.
"""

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


def _empty_section() -> Any:
    """Return the default for a section. Calling its class would build its validator twice."""
    return pydantic.Field(default_factory=dict, validate_default=True)


class _ContextSettings(Section):
    """Under `context`: how much a request may hold."""

    tool_history: bool = True
    limit_tokens: PositiveInt | None = None
    file_chars: PositiveInt | None = None
    file_rule_chars: PositiveInt | None = None


class _CompactionSettings(Section):
    """Under `compaction`: when and how a long session is summarised."""

    enabled: bool = True
    model: str | None = None
    reserve_tokens: NonNegativeInt | None = None
    keep_recent_tokens: NonNegativeInt | None = None
    summary_tokens: PositiveInt | None = None
    warn_ratio: _Ratio | None = None
    compact_ratio: _Ratio | None = None
    block_ratio: _Ratio | None = None


class _BranchSummarySettings(Section):
    """The keys under `branchSummary` that the runtime reads."""

    reserve_tokens: NonNegativeInt | None = None


class _LimitSettings(Section):
    """Under `limits`: the fields of `Limits` that have a setting."""

    reply_tokens: PositiveInt | None = None
    long_reply_tokens: PositiveInt | None = None
    prompt_bytes: PositiveInt | None = None
    result_chars: PositiveInt | None = None
    output_bytes: PositiveInt | None = None


class _CacheSettings(Section):
    """Under `cache`: the use of the provider's prompt cache."""

    mode: CacheMode = "auto"
    keepalive_ms: NonNegativeInt | None = None


class _ShellSettings(Section):
    """Under `shell`: how the tool `bash` runs commands."""

    timeout_ms: PositiveInt = 120_000
    max_timeout_ms: PositiveInt = 1_800_000
    max_buffer: PositiveInt = 4_194_304
    allow_absolute_cwd: bool = False
    kill_background_on_exit: bool = False
    pass_env: list[str] = pydantic.Field(default_factory=list)


class _GuardSection(Section):
    """A section that refuses unknown keys, since a misspelt one would silently turn a guard off."""

    model_config = pydantic.ConfigDict(extra="forbid")


class _PermissionSettings(_GuardSection):
    """Under `permissions`: the arguments of the plugin `permissions()`."""

    allow: list[str] = pydantic.Field(default_factory=list)
    ask: list[str] = pydantic.Field(default_factory=list)
    deny: list[str] = pydantic.Field(default_factory=list)
    default: Literal["allow", "ask", "deny"] = "allow"


class _BudgetSettings(_GuardSection):
    """Under `budget`: the fields of `Budget`."""

    steps: PositiveInt | None = None
    tokens: PositiveInt | None = None
    cost: _Amount | None = None
    seconds: _Amount | None = None


class _SandboxSettings(_GuardSection):
    """Under `sandbox`: how commands are confined."""

    mode: SandboxMode = "danger-full-access"
    network: bool = False
    required: bool = True
    readable: list[str] = pydantic.Field(default_factory=list)


class _ProviderRetrySettings(Section):
    """Under `retry.provider`: the deadlines and retries of a single request."""

    timeout_ms: PositiveInt | None = None
    total_timeout_ms: PositiveInt | None = None
    max_retries: NonNegativeInt | None = None
    max_retry_delay_ms: NonNegativeInt | None = None


class RetrySettings(Section):
    """Under `retry`: what happens when a call to the model fails."""

    enabled: bool = True
    max_retries: NonNegativeInt | None = None
    base_delay_ms: NonNegativeInt | None = None
    max_retry_delay_ms: NonNegativeInt | None = None
    wait_notices_ms: list[NonNegativeInt] | None = None
    provider: _ProviderRetrySettings = _empty_section()


class EvalSettings(Section):
    """Under `evals`: the judge and the dataset. `load_runtime` does not read these."""

    judge_model: str | None = None
    judge_base_url: str | None = pydantic.Field(default=None, repr=False)
    judge_api_key: str | None = pydantic.Field(default=None, repr=False)
    langfuse_dataset: str = "qi-evals"


class Settings(Section):
    """The top-level settings that `load_runtime` reads."""

    default_provider: str | None = None
    default_model: str | None = None
    default_thinking_level: ThinkingLevel = "medium"
    model_thinking_levels: dict[str, ThinkingLevel] = pydantic.Field(default_factory=dict)
    thinking_budgets: dict[ThinkingLevel, NonNegativeInt] = pydantic.Field(default_factory=dict)
    default_tools: list[str] | None = None
    deferred_tools: list[str] = pydantic.Field(default_factory=list)
    additional_directories: list[str] = pydantic.Field(default_factory=list)
    shell_path: str | None = None
    shell: _ShellSettings = _empty_section()
    session_dir: str | None = None
    session_store: str | None = pydantic.Field(default=None, repr=False)
    auto_title: bool = True
    restore_model: bool = True
    context: _ContextSettings = _empty_section()
    loop_detection: bool = True
    compaction: _CompactionSettings = _empty_section()
    branch_summary: _BranchSummarySettings = _empty_section()
    limits: _LimitSettings = _empty_section()
    cache: _CacheSettings = _empty_section()
    retry: RetrySettings = _empty_section()
    permissions: _PermissionSettings | None = None
    budget: _BudgetSettings | None = None
    sandbox: _SandboxSettings = _empty_section()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_misspelt_guard(cls, data: object) -> object:
        """Refuse a key that is nearly a guard's name. Ignoring it would leave the guard off."""
        if not isinstance(data, dict):
            return data
        guards = ("permissions", "budget", "sandbox")
        for key in data:
            if key in guards:
                continue
            if matches := get_close_matches(key.lower(), guards, n=1, cutoff=0.83):
                raise PydanticCustomError("misspelt", f"rename {key} to {matches[0]}")
        return data
