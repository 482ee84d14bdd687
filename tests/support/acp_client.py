"""An ACP client on the official Python SDK, which starts `qi acp` and notes all that it sends."""

import asyncio
import sys
from contextlib import asynccontextmanager

import acp
from acp import schema


class Editor:
    """`choices` are its answers to the requests for permission: an option's kind, or a function."""

    def __init__(self, project):
        self.project, self.choices, self.asked = project, [], []
        self.traffic = []
        """Each message on the wire, with whether it came from the agent."""

    async def session_update(self, **_):
        """`updates` reads them from the traffic, where they are in order with the responses."""

    async def request_permission(self, tool_call, options, **_):
        self.asked.append(tool_call.model_dump(by_alias=True, exclude_none=True))
        choice = self.choices.pop(0)
        if not (kind := await choice() if callable(choice) else choice):
            return schema.RequestPermissionResponse(
                outcome=schema.DeniedOutcome(outcome="cancelled")
            )
        [id] = [it.option_id for it in options if it.kind == kind]
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id=id))

    def updates(self, kind=None, session=None):
        sent = [it["params"] for _, it in self.traffic if it.get("method") == "session/update"]
        found = [it["update"] for it in sent if session in (None, it["sessionId"])]
        return [it for it in found if kind in (None, it["sessionUpdate"])]

    def text(self, kind="agent_message", session=None):
        return "".join(it["content"]["text"] for it in self.updates(f"{kind}_chunk", session))

    def calls(self):
        """Return each tool call as it stands after its updates."""
        merged = {}
        for it in self.updates():
            if it["sessionUpdate"] == "tool_call":
                assert it["toolCallId"] not in merged
                merged[it["toolCallId"]] = it
            elif it["sessionUpdate"] == "tool_call_update":
                merged[it["toolCallId"]] = merged[it["toolCallId"]] | it
        return [*merged.values()]

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.01)

    async def new(self, cwd=None, servers=(), **more):
        cwd = str(cwd or self.project)
        return (await self.agent.new_session(cwd=cwd, mcp_servers=[*servers], **more)).session_id

    async def load(self, id):
        return await self.agent.load_session(session_id=id, cwd=str(self.project), mcp_servers=[])

    async def say(self, id, *parts):
        blocks = [schema.TextContentBlock(text=it) if isinstance(it, str) else it for it in parts]
        return (await self.agent.prompt(session_id=id, prompt=blocks)).stop_reason


@asynccontextmanager
async def editor(project, *flags, **capabilities):
    client, pipe = Editor(project), asyncio.subprocess.PIPE
    client.process = process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "qi_cli", "acp", *map(str, flags)),
        cwd=project.parent,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
    )
    errors = asyncio.create_task(process.stderr.read())

    def note(event):
        client.traffic.append((event.direction == "incoming", event.message))

    client.agent = acp.connect_to_agent(client, process.stdin, process.stdout, observers=[note])
    try:
        client.hello = await client.agent.initialize(
            protocol_version=1, client_capabilities=schema.ClientCapabilities(**capabilities)
        )
        yield client
    finally:
        process.stdin.close()
        client.errors = (await asyncio.wait_for(errors, 60)).decode()
        await process.wait()
        await client.agent.close()
    assert "Traceback" not in client.errors, client.errors
