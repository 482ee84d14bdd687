"""An MCP server's tools, which the model finds with tool_search. It needs the extra `mcp`."""

import asyncio
import sys

from qi_core import Runtime
from qi_core.extensions import mcp_servers
from qi_core.testing import Call, ScriptedModel

SERVER = '''
from mcp.server.mcpserver import MCPServer

server = MCPServer("units")

@server.tool()
def to_miles(kilometres: float) -> str:
    """Convert a distance."""
    return f"{kilometres / 1.609344:.1f} miles"

server.run()
'''

model = ScriptedModel(
    Call("tool_search", {"query": "convert distance"}),
    Call("mcp__units__to_miles", {"kilometres": 42.195}),
    lambda request: f"A marathon is {request.messages[-1]['content']}.",
)


async def main() -> None:
    servers = mcp_servers({"units": {"command": sys.executable, "args": ["-c", SERVER]}})
    async with Runtime(model=model, extensions=[servers]) as runtime:
        print((await runtime.run("How long is a marathon in miles?")).text)


asyncio.run(main())
