"""The two transports, and the protocol for a model of your own."""

from qi_core._model import Model
from qi_core._price import Price
from qi_core.models._chat import ChatCompletions
from qi_core.models._litellm import LiteLLM

__all__ = ["ChatCompletions", "LiteLLM", "Model", "Price"]
