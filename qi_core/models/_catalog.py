"""What is known of providers and models, read from litellm's tables without importing it."""

import functools
import importlib.util
from collections.abc import Mapping
from pathlib import Path

from qi_core._json import as_object, loads
from qi_core.errors import ConfigError

_REGULAR = (
    "openai anthropic deepseek gemini openrouter groq mistral xai dashscope moonshot minimax "
    "siliconflow hunyuan mimo qianfan"
)

KEY_VARIABLES: Mapping[str, str] = {
    **{name: f"{name.upper()}_API_KEY" for name in _REGULAR.split()},
    "google": "GEMINI_API_KEY",
    "zhipu": "ZHIPUAI_API_KEY",
    "stepfun": "STEP_API_KEY",
    "volcengine": "ARK_API_KEY",
}
"""The variable in which each provider's key is usually kept."""

RELAYED = "-compatible"
"""Ends the provider's name for a server that only speaks its protocol. A session that began on a
private server is then never taken up by the provider itself."""


def _table(name: str) -> bytes:
    spec = importlib.util.find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ConfigError("litellm is not installed. Install qi_core again, with its dependencies.")
    return Path(spec.origin).with_name(name).read_bytes()


@functools.cache
def litellm_providers() -> frozenset[str]:
    """Return the providers that litellm can reach."""
    return frozenset(loads(_table("provider_endpoints_support_backup.json"))["providers"])


@functools.lru_cache(maxsize=256)
def model_facts(provider: str, name: str) -> Mapping[str, object]:
    """Return litellm's row for a model, or an empty one. This blocks: the table is 5 MB."""
    data = _table("model_prices_and_context_window_backup.json")
    if not any(
        f'{start}{name}"'.encode(errors="replace") in data for start in ('"', f'"{provider}/')
    ):
        return {}  # as for most local models, which need not wait for the parse
    table = loads(data)
    return as_object(table.get(f"{provider}/{name}") or table.get(name))
