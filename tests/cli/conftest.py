"""Fixtures for the tests of the command."""

import pytest


@pytest.fixture
def acme(provider, configure):
    """The provider of a model with a window and a price. Calls to `bash` need approval."""
    model = {
        "id": "m",
        "contextWindow": 100_000,
        "input": ["text", "image"],
        "cost": {"input": 1, "output": 0},
    }
    settings = {
        "defaultModel": "acme/m",
        "permissions": {"ask": ["bash"]},
        "retry": {"baseDelayMs": 1},
    }
    configure(
        models={"providers": {"acme": {"baseUrl": provider.url, "models": [model]}}},
        settings=settings,
    )
    return provider
