"""Reads the two public tables of models: litellm's, and that of genai-prices.

litellm's table is the only one that says how a model thinks and whether it takes images, and it
is a JSON file that can be searched without importing litellm. genai-prices has more of the newest
models and of OpenRouter's, but importing it takes ten times as long, so it comes second.
"""

import functools
import importlib.util
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

from qi_core._messages import Price
from qi_core._util.text_and_json import Json, as_objects, dumps, loads
from qi_core.errors import ConfigError

PriceTiers: TypeAlias = tuple[tuple[float, Price], ...]
"""Pairs of a prompt size in tokens and the price above that size, with the largest size last."""

_MODELS_FILE = "model_prices_and_context_window_backup.json"
_MAX_ROW_BYTES = 50_000
_ROW_START = re.compile(rb"\s*:\s*(?=\{)")
_LITELLM_RATES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cache_read": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}


def _read_litellm_file(name: str) -> bytes:
    """Return a data file of the litellm package, without importing the package."""
    spec = importlib.util.find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ConfigError("litellm is not installed. Install qi_core again, with its dependencies.")
    return Path(spec.origin).with_name(name).read_bytes()


@functools.cache
def litellm_providers() -> frozenset[str]:
    """Return the providers that litellm can reach."""
    return frozenset(
        loads(_read_litellm_file("provider_endpoints_support_backup.json"))["providers"]
    )


class LiteLLMTable:
    """litellm's table of models.

    It is searched as text, because parsing all 5 MB would take more memory than a turn does.
    """

    def __init__(self) -> None:
        self._data = _read_litellm_file(_MODELS_FILE)

    def row(self, key: str) -> Json:
        """Return the row with this key, or an empty one."""
        quoted = dumps(key)
        end = 0
        while (start := self._data.find(quoted, end)) >= 0:
            end = start + len(quoted)
            if row := self._row_at(end):
                return self.row(row["alias_of"]) if "alias_of" in row else row
        return {}

    def names(self, prefix: str) -> dict[str, str]:
        """Map the key of each model whose name starts with `prefix` to that name in lower case.

        A name is the part of a key after the last slash.
        """
        names = {}
        pattern = re.escape(prefix.lower().encode()) + rb'[^"/]*"(?=\s*:\s*\{)'
        for match in re.finditer(pattern, self._lower_case):
            if self._data[match.start() - 1] in b'"/':
                key = self._data[self._data.rfind(b'"', 0, match.start()) + 1 : match.end() - 1]
                names[key.decode()] = match[0][:-1].decode()
        return names

    def chat_models(self) -> Iterator[tuple[str, str, Json]]:
        """Yield the provider, name and row of each model that can call tools."""
        for key, row in loads(self._data).items():
            provider = row.get("litellm_provider")
            if provider and can_call_tools(row):
                yield provider, key.removeprefix(f"{provider}/"), row

    @functools.cached_property
    def _lower_case(self) -> bytes:
        return self._data.lower()

    def _row_at(self, key_end: int) -> Json:
        """Return the object that follows a key in the text, or an empty one if none follows."""
        start = _ROW_START.match(self._data, key_end)
        if not start:
            return {}
        text = self._data[start.end() : start.end() + _MAX_ROW_BYTES].decode(errors="replace")
        row: Json = json.JSONDecoder().raw_decode(text)[0]
        return row


def can_call_tools(row: Json) -> bool:
    """Return whether a row of litellm's table describes a chat model that can call tools."""
    return row.get("mode") in ("chat", "responses") and bool(row.get("supports_function_calling"))


def prices_from_row(row: Json) -> PriceTiers:
    """Return the prices in a row of litellm's table.

    litellm has two ways to say that a long prompt costs more: fields with a suffix such as
    `_above_200k_tokens`, and a list under `tiered_pricing`.
    """
    tiers = {0: row}
    for key in row:
        if match := re.fullmatch(r"input_cost_per_token(_above_(\d+)k_tokens)", key):
            suffix, thousands = match.groups()
            tiers[int(thousands) * 1000] = {
                field: row.get(field + suffix, row.get(field)) for field in _LITELLM_RATES.values()
            }
    for tier in as_objects(row.get("tiered_pricing")):
        if "range" in tier:
            tiers[tier["range"][0]] = tier
    rates = {}
    for threshold, tier in tiers.items():
        rates[threshold] = {
            kind: tier[field] * 1e6
            for kind, field in _LITELLM_RATES.items()
            if tier.get(field) is not None
        }
    return _as_tiers(rates)


def from_genai_prices(provider: str, name: str) -> tuple[int | None, PriceTiers]:
    """Return a model's context window and prices, as far as genai-prices has them."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, model = get_snapshot().find_provider_model(name, None, provider, None)
    except LookupError:
        return None, ()
    current_prices = model.get_prices(datetime.now(UTC))
    listed: dict[str, Any] = {}
    thresholds = {0}
    for kind in _LITELLM_RATES:
        rate = getattr(current_prices, f"{kind}_mtok", None)
        if rate is not None:
            listed[kind] = rate
            thresholds.update(tier.start for tier in getattr(rate, "tiers", ()))
    rates = {
        threshold: {kind: _rate_above(rate, threshold) for kind, rate in listed.items()}
        for threshold in thresholds
    }
    return model.context_window, _as_tiers(rates)


def _rate_above(rate: Any, tokens: int) -> float:
    """Return a rate of genai-prices, flat or tiered, for prompts of more than `tokens`."""
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= tokens]
    return float(reached[-1] if reached else getattr(rate, "base", rate))


def _as_tiers(rates: dict[int, dict[str, float]]) -> PriceTiers:
    """Turn rates by prompt size into tiers, skipping any without both an input and output rate."""
    tiers = []
    for threshold, rate in sorted(rates.items()):
        if "input" in rate and "output" in rate:
            price = Price(
                input=rate["input"],
                output=rate["output"],
                cache_read=rate.get("cache_read"),
                # A write rate of 0 means that there is no surcharge, not that the tokens are free.
                cache_write=rate.get("cache_write") or None,
            )
            tiers.append((threshold, price))
    return tuple(tiers)
