"""What a model's tokens cost."""

import math
from collections.abc import Mapping

import attrs

from qi_core.errors import ConfigError


@attrs.frozen(kw_only=True)
class Price:
    """US dollars for a million tokens. Cached tokens with no price of their own cost `input`."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise ConfigError(f"Price.{name} is {value!r}. Give a number, from 0 up.")


def charge(price: Price, tokens: Mapping[str, int]) -> tuple[float, float]:
    """Return what a call cost, and how much more it would have cost with no cache."""
    saving = 0.0
    if price.cache_read is not None:
        saving += tokens.get("cache_read_tokens", 0) * (price.input - price.cache_read)
    if price.cache_write is not None:
        saving += tokens.get("cache_write_tokens", 0) * (price.input - price.cache_write)
    prompt = tokens["prompt_tokens"]
    # Some providers leave reasoning out of the completion, but not out of the total or the bill.
    output = max(tokens.get("completion_tokens", 0), tokens.get("total_tokens", 0) - prompt)
    uncached = prompt * price.input + output * price.output
    return round((uncached - saving) / 1e6, 10), round(saving / 1e6, 10)
