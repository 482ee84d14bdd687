"""The user's settings.json, models.json and auth.json, in qi's formats."""

import json
import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import pydantic
from pydantic import NonNegativeInt, PositiveInt
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

from qi_core._limits import MB
from qi_core._messages import CacheMode, ThinkingLevel
from qi_core._workspace import SandboxMode
from qi_core.errors import ConfigError

T = TypeVar("T")
_Ratio = Annotated[float, pydantic.Field(gt=0, le=1)]
_Amount = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_Rate = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class _Section(pydantic.BaseModel):
    """Keys that are not declared belong to qi or to a plugin, and are passed over."""

    model_config = pydantic.ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True)


class _ContextSettings(_Section):
    tool_history: bool = True
    limit_tokens: PositiveInt | None = None
    file_chars: PositiveInt | None = None
    file_rule_chars: PositiveInt | None = None


class _CompactionSettings(_Section):
    enabled: bool = True
    model: str | None = None
    reserve_tokens: NonNegativeInt | None = None
    keep_recent_tokens: NonNegativeInt | None = None
    summary_tokens: PositiveInt | None = None
    warn_ratio: _Ratio | None = None
    compact_ratio: _Ratio | None = None
    block_ratio: _Ratio | None = None


class _BranchSummarySettings(_Section):
    reserve_tokens: NonNegativeInt | None = None


class _LimitSettings(_Section):
    reply_tokens: PositiveInt | None = None
    long_reply_tokens: PositiveInt | None = None


class _CacheSettings(_Section):
    mode: CacheMode = "auto"
    keepalive_ms: NonNegativeInt | None = None


class _GuardSection(_Section):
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
    readable: list[str] = pydantic.Field(default_factory=list)


class _ProviderRetry(_Section):
    timeout_ms: PositiveInt | None = None
    max_retries: NonNegativeInt | None = None
    max_retry_delay_ms: NonNegativeInt | None = None


class RetrySettings(_Section):
    enabled: bool = True
    max_retries: NonNegativeInt | None = None
    base_delay_ms: NonNegativeInt | None = None
    max_retry_delay_ms: NonNegativeInt | None = None
    wait_notices_ms: list[NonNegativeInt] | None = None
    provider: _ProviderRetry = pydantic.Field(default_factory=_ProviderRetry)


class Settings(_Section):
    default_provider: str | None = None
    default_model: str | None = None
    default_thinking_level: ThinkingLevel = "medium"
    model_thinking_levels: dict[str, ThinkingLevel] = pydantic.Field(default_factory=dict)
    thinking_budgets: dict[ThinkingLevel, NonNegativeInt] = pydantic.Field(default_factory=dict)
    default_tools: list[str] | None = None
    session_dir: str | None = None
    session_store: str | None = pydantic.Field(default=None, repr=False)
    auto_title: bool = True
    restore_model: bool = True
    context: _ContextSettings = pydantic.Field(default_factory=_ContextSettings)
    loop_detection: bool = True
    compaction: _CompactionSettings = pydantic.Field(default_factory=_CompactionSettings)
    branch_summary: _BranchSummarySettings = pydantic.Field(default_factory=_BranchSummarySettings)
    limits: _LimitSettings = pydantic.Field(default_factory=_LimitSettings)
    cache: _CacheSettings = pydantic.Field(default_factory=_CacheSettings)
    retry: RetrySettings = pydantic.Field(default_factory=RetrySettings)
    permissions: _PermissionSettings | None = None
    budget: _BudgetSettings | None = None
    sandbox: _SandboxSettings = pydantic.Field(default_factory=_SandboxSettings)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _no_misspelt_guard(cls, found: object) -> object:
        guards = ("permissions", "budget", "sandbox")
        for key in found if isinstance(found, dict) else ():
            if key not in guards and (meant := get_close_matches(key.lower(), guards, 1, 0.83)):
                raise PydanticCustomError("misspelt", f"rename {key} to {meant[0]}")
        return found


class _Endpoint(_Section):
    """What a provider sets for its models, and a model for itself."""

    api: str | None = None
    headers: dict[str, str] = pydantic.Field(default_factory=dict, repr=False)
    compat: dict[str, object] = pydantic.Field(default_factory=dict)


class _Cost(_Section):
    input: _Rate | None = None
    output: _Rate | None = None
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None


class ModelConfig(_Endpoint):
    id: str
    reasoning: bool | None = None
    context_window: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    cost: _Cost | None = None


class ProviderConfig(_Endpoint):
    base_url: str | None = None
    api_key: str | None = pydantic.Field(default=None, repr=False)
    models: list[ModelConfig] = pydantic.Field(default_factory=list)


class _ModelsFile(_Section):
    providers: dict[str, ProviderConfig] = pydantic.Field(default_factory=dict)


class _Credential(_Section):
    key: str | None = pydantic.Field(default=None, repr=False)


class UserFiles:
    """The contents of the agent folder. A file that is not there counts as empty."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        parent = Path(environ.get("QI_CONFIG_DIR") or "~/.qi")
        self.folder = Path(os.path.expanduser(environ.get("QI_AGENT_HOME") or parent / "agent"))
        self.settings = _read(self.folder / "settings.json", Settings)
        self.providers = _read(self.folder / "models.json", _ModelsFile).providers
        credentials = _read(self.folder / "auth.json", dict[str, _Credential])
        self.keys = {name: found.key for name, found in credentials.items() if found.key}


def read_text(path: Path) -> str | None:
    """Return a file of settings or instructions, or None if it is not there."""
    # No error is chained or quotes the file, which may hold keys.
    try:
        with open(path, "rb") as file:
            data = file.read(MB + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MB:
        raise ConfigError(f"{path} is past the limit of {MB:,} bytes for settings. Shorten it.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def _read(path: Path, kind: type[T]) -> T:
    text = read_text(path) or ""
    try:
        value = json.loads(text, object_hook=_without_nulls) if text.strip() else {}
        return pydantic.TypeAdapter(kind).validate_python(value)
    except json.JSONDecodeError as error:
        problem = f"is not JSON at line {error.lineno}, column {error.colno}: {error.msg}. Fix it"
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        why = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        why = "there is no such key" if first["type"] == "extra_forbidden" else why
        problem = f"is wrong at {'.'.join(map(str, first['loc'])) or 'the top'}: {why}"
    except (RecursionError, ValueError):
        problem = "nests too deeply, or has too long a number. Simplify it"
    raise ConfigError(f"{path} {problem}.")


def _without_nulls(found: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in found.items() if value is not None}
