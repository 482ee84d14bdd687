"""What is known of providers and models, read from litellm's tables without importing it."""

import functools
import importlib.util
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from qi_core._json import Json, as_objects, dumps, loads
from qi_core._messages import Reply
from qi_core._model import Model
from qi_core._price import Price, charge
from qi_core.errors import ConfigError

_REGULAR = (
    "openai anthropic deepseek gemini openrouter groq mistral xai dashscope moonshot minimax "
    "siliconflow hunyuan mimo qianfan cerebras fireworks together"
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


_MODELS = "model_prices_and_context_window_backup.json"
_ROW_BYTES = 200_000
_RATES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cache_read": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}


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
def model_facts(provider: str, name: str) -> Json:
    """Return litellm's row for a model, or an empty one. This blocks: the table is 5 MB."""
    data = _table(_MODELS)
    name = name.removeprefix("responses/")  # which tells litellm the API, not the model
    # Parsing it all would take more memory than the rest of a turn, and keep the GIL.
    for key in (f"{provider}/{name}", name):
        if found := re.search(re.escape(dumps(key)) + rb"\s*:\s*(?=\{)", data):
            rest = data[found.end() : found.end() + _ROW_BYTES].decode(errors="replace")
            row: Json = json.JSONDecoder().raw_decode(rest)[0]
            return model_facts(provider, row["alias_of"]) if "alias_of" in row else row
    return {}


def chat_models() -> Iterator[tuple[str, str, Json]]:
    """Yield the provider, name and row of each model in the table that can call tools."""
    for key, row in loads(_table(_MODELS)).items():
        provider = row.get("litellm_provider")
        if row.get("mode") == "chat" and row.get("supports_function_calling") and provider:
            yield provider, key.removeprefix(f"{provider}/"), row


@attrs.frozen(kw_only=True)
class Profile:
    """What is known of a model's size and price."""

    window: int | None
    max_tokens: int | None
    """The longest reply that it can give."""
    fixed_limit: bool
    """Whether the host gave that, as the limit of every request."""
    reasons: bool
    vision: bool
    prices: Sequence[tuple[float, Price]]
    """Each with the size of prompt above which it holds, the largest last."""

    @classmethod
    def of(cls, model: Model) -> "Profile":
        """Take what the model says of itself, and the rest from the table. This blocks."""
        provider = model.provider.removesuffix(RELAYED).replace("google", "gemini")
        return cls.of_row(
            model_facts(provider, model.name),
            window=model.context_window,
            max_tokens=getattr(model, "max_tokens", None),
            price=getattr(model, "price", None),
            reasons=getattr(model, "reasoning", None),
            vision=getattr(model, "vision", None),
        )

    @classmethod
    def of_row(
        cls,
        row: Json,
        *,
        window: int | None,
        price: Price | None = None,
        max_tokens: int | None = None,
        reasons: bool | None = None,
        vision: bool | None = None,
    ) -> "Profile":
        sizes = {key: value for key, value in row.items() if type(value) is int and value > 0}
        return cls(
            window=window or sizes.get("max_input_tokens"),
            max_tokens=max_tokens or sizes.get("max_output_tokens"),
            fixed_limit=bool(max_tokens),
            reasons=bool(row.get("supports_reasoning") if reasons is None else reasons),
            vision=bool(row.get("supports_vision") if vision is None else vision),
            prices=[(0, price)] if price else _prices(row),
        )

    def bill(self, reply: Reply) -> None:
        """Note on a reply what it cost, if that can be known."""
        if self.prices and (prompt := reply.tokens.get("prompt_tokens")):
            tiers = (price for above, price in reversed(self.prices) if prompt > above)
            if price := next(tiers, None):
                reply.notes["cost"], reply.notes["cache_saving"] = charge(price, reply.tokens)


def _prices(row: Json) -> list[tuple[float, Price]]:
    """The table has two ways to say that a long prompt makes the whole call dearer."""
    tiers = {0: row}
    for key in row:
        if found := re.fullmatch(r"input_cost_per_token(_above_(\d+)k_tokens)", key):
            dearer = {name: row.get(name + found[1], row.get(name)) for name in _RATES.values()}
            tiers[int(found[2]) * 1000] = dearer
    tiers |= {it["range"][0]: it for it in as_objects(row.get("tiered_pricing")) if "range" in it}
    prices: list[tuple[float, Price]] = []
    for above, tier in sorted(tiers.items()):
        rates = {name: tier[key] * 1e6 for name, key in _RATES.items() if tier.get(key) is not None}
        if {"input", "output"} <= rates.keys():
            # A write at 0 means that there is no surcharge, not that those tokens are free.
            prices.append(
                (above, Price(**{**rates, "cache_write": rates.get("cache_write") or None}))
            )
    return prices
