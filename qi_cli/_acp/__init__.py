"""`qi acp`: the Agent Client Protocol, on standard input and output."""

import asyncio
from argparse import Namespace
from importlib.util import find_spec

from qi_core.errors import ConfigError


def run(arguments: Namespace) -> int:
    """Serve until the client goes, and return the exit code."""
    if not find_spec("acp"):
        raise ConfigError("qi acp needs the extra acp. In a clone: pip install '.[acp]'")
    from qi_cli._acp.serving import serve

    return asyncio.run(serve(arguments))
