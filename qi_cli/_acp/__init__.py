"""`qi acp`: the Agent Client Protocol, on standard input and output.

`server` owns the process and its pipes, and `agent` implements the protocol's methods. Each open
session has a `conversation`, which keeps its `mode` in step with the client and sends `updates`.
`content` converts prompts and tool calls.
"""

import asyncio
from argparse import Namespace
from importlib.util import find_spec

from qi_core.errors import ConfigError


def run(arguments: Namespace) -> int:
    """Serve until the client disconnects, and return the exit code."""
    if not find_spec("acp"):
        raise ConfigError("qi acp needs the extra acp. In a clone: pip install '.[acp]'")
    from qi_cli._acp.server import serve

    return asyncio.run(serve(arguments))
