"""Two MCP servers. `sdk [http|sse]` is the SDK's own; `raw` speaks the older protocol by hand."""

import asyncio
import io
import json
import os
import socket
import sys


def sdk(transport="stdio"):
    import PIL.Image
    import uvicorn
    from mcp.server.mcpserver import Context, Image, MCPServer
    from mcp.types import EmbeddedResource

    server = MCPServer("test", log_level="ERROR")

    @server.tool()
    async def echo(text: str, ctx: Context) -> str:
        """Say the text back."""
        await ctx.report_progress(1, 2, "half way")
        return text

    @server.tool(structured_output=False)
    def large() -> str:
        return "x" * 2_000_000

    @server.tool()
    def picture() -> Image:
        PIL.Image.new("RGB", (4, 4), "red").save(file := io.BytesIO(), "PNG")
        return Image(data=file.getvalue(), format="png")

    @server.tool()
    async def grow(ctx: Context) -> str:
        server.add_tool(lambda: "sprouted", name="sprout")
        await ctx.notify_tools_changed()
        return "grown"

    @server.tool()
    async def sleep() -> str:
        await asyncio.Event().wait()

    if "FILES" in os.environ:

        @server.tool(structured_output=False)
        def files():
            blobs = [
                {"uri": "file:///a", "mime_type": media_type, "blob": blob}
                for media_type, blob in json.loads(os.environ["FILES"])
            ]
            return [EmbeddedResource(type="resource", resource=blob) for blob in blobs]

    if transport == "stdio":
        return server.run()
    app = server.sse_app() if transport == "sse" else server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"authorization", b"Bearer sesame-123") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401, "headers": []})
        return await send({"type": "http.response.body", "body": b""})

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    return uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([listener])


def raw():
    """Serve two tools to a page, including those in $TOOLS, and log each call to the file $LOG."""
    plain = ["pid", "die", "grow", "fail", "variable"]
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in plain]
    tools += json.loads(os.environ.get("TOOLS", "[]"))

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

    def call(name):
        with open(os.environ.get("LOG", os.devnull), "a") as log:
            print(name, file=log)
        if name == "die":
            os._exit(1)
        if name == "grow":
            tools.append({"name": "sprout", "inputSchema": {"type": "object"}})
            send(method="notifications/tools/list_changed")
        text = {"pid": str(os.getpid()), "variable": json.dumps({**os.environ})}.get(name, name)
        return {"content": [{"type": "text", "text": text}], "isError": name == "fail"}

    for request in map(json.loads, sys.stdin):
        params = request.get("params") or {}
        if request.get("method") == "initialize":
            info, abilities = {"name": "raw", "version": "1"}, {"tools": {"listChanged": True}}
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": abilities,
                "serverInfo": info,
            }
        elif request.get("method") == "tools/list":
            end = int(params.get("cursor") or 0) + 2
            result = {"tools": tools[end - 2 : end]} | (
                {"nextCursor": str(end)} if tools[end:] else {}
            )
        elif request.get("method") == "tools/call":
            result = call(params["name"])
        else:
            if "id" in request:
                send(id=request["id"], error={"code": -32601, "message": "No such method"})
            continue
        send(id=request["id"], result=result)


if __name__ == "__main__":
    {"sdk": sdk, "raw": raw}[sys.argv[1]](*sys.argv[2:])
