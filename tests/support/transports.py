"""The parameters, the tool and the runtime that the tests of the transports share."""

import pytest

from qi_core import Retry, Runtime, ToolError, ToolResult, tool
from support import png
from support.provider import piece
from support.strict_providers import CHAT, CLAUDE, GEMINI, GPT

A, B = '{"path": "a"}', '{"path": "b"}'
# The ways in which servers split two calls, with the arguments A and B, into pieces.
each_cut = pytest.mark.parametrize(
    "pieces",
    [
        [piece("read", A, index=0, id="x"), piece("read", B, index=0, id="y")],
        [piece("read", A[:4], id="x"), piece(None, A[4:]), piece("read", B, id="y")],
        [piece("read", A, index=0), piece("read", B, index=1)],
        [piece("read", A), piece("read", B)],
        [piece("read", A, index=0, id="x"), piece("read", B, index=1, id="x")],
        [
            piece("read", A[:4], index=0, id="x"),
            piece("read", B[:4], index=1, id="y"),
            piece(None, A[4:], index=0),
            piece("read", B[4:], index=1),
        ],
    ],
    ids=["both-at-index-0", "no-index", "no-id", "neither", "same-id", "interleaved"],
)


each_maker = pytest.mark.parametrize("name", [CLAUDE, GPT, GEMINI])
each_transport = pytest.mark.parametrize("name", [CLAUDE, GPT, GEMINI, CHAT])


@tool(read_only=True)
async def read(path: str = "a"):
    """Read a file."""
    if path == "missing":
        raise ToolError("No such file.")
    return ToolResult("A picture.", images=[png(4)]) if path == "png" else f"text of {path}"


def agent(model, tools=(read,), **options):
    return Runtime(
        model=model, tools=tools, instructions="Be brief.", retry=Retry(base_delay=0), **options
    )
