"""An ACP client on the official Python SDK, which starts `qi acp` and records all traffic."""

import asyncio
import sys
from contextlib import asynccontextmanager

import acp
from acp import schema

from support import write
from support.provider import Response, calls, chunk, openai, says

USAGE = {"prompt_tokens": 1000, "completion_tokens": 10}


class Editor:
    """The client's side of a connection to `qi acp`.

    `choices` holds the answers to permission requests, in order. Each is an option's kind, None to
    cancel, or an async function that returns one of those.
    """

    def __init__(self, project):
        self.project = project
        self.choices = []
        self.asked = []
        self.traffic = []
        """Each message on the wire, with whether it came from the agent."""

    async def session_update(self, **_):
        """Do nothing. `updates` reads the traffic, which keeps updates and responses in order."""

    async def request_permission(self, tool_call, options, **_):
        self.asked.append(tool_call.model_dump(by_alias=True, exclude_none=True))
        choice = self.choices.pop(0)
        kind = await choice() if callable(choice) else choice
        if not kind:
            return schema.RequestPermissionResponse(
                outcome=schema.DeniedOutcome(outcome="cancelled")
            )
        [id] = [option.option_id for option in options if option.kind == kind]
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id=id))

    def updates(self, kind=None, session=None):
        """Return the session updates so far, optionally only those of one kind or session."""
        updates = []
        for _, message in self.traffic:
            if message.get("method") == "session/update":
                params = message["params"]
                if session in (None, params["sessionId"]):
                    updates.append(params["update"])
        return [update for update in updates if kind in (None, update["sessionUpdate"])]

    def text(self, kind="agent_message", session=None):
        return "".join(
            update["content"]["text"] for update in self.updates(f"{kind}_chunk", session)
        )

    def calls(self):
        """Return each tool call as it stands after its updates."""
        merged = {}
        for update in self.updates():
            if update["sessionUpdate"] == "tool_call":
                assert update["toolCallId"] not in merged
                merged[update["toolCallId"]] = update
            elif update["sessionUpdate"] == "tool_call_update":
                merged[update["toolCallId"]] = merged[update["toolCallId"]] | update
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
        blocks = [
            schema.TextContentBlock(text=part) if isinstance(part, str) else part for part in parts
        ]
        return (await self.agent.prompt(session_id=id, prompt=blocks)).stop_reason


@asynccontextmanager
async def editor(project, *flags, **capabilities):
    """Start `qi acp`, and yield an initialised `Editor`. The agent must print no traceback."""
    client = Editor(project)
    pipe = asyncio.subprocess.PIPE
    client.process = process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "qi_cli", "acp", *map(str, flags)),
        cwd=project.parent,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
    )
    errors = asyncio.create_task(process.stderr.read())

    def record(event):
        client.traffic.append((event.direction == "incoming", event.message))

    client.agent = acp.connect_to_agent(client, process.stdin, process.stdout, observers=[record])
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


async def run_busy_turn(client, acme):
    """Have the agent send each kind of update that a turn has, and return the session's id."""
    write(client.project / "a.txt", "old\n")
    acme.titles.append(says("A title", usage=USAGE))
    steps = [
        calls("write", path="a.txt", content="new\n"),
        calls("edit", path="a.txt", old_text="new", new_text="newer"),
        calls("task_create", subject="Dig", description="."),
        calls("bash", command="echo '```'"),
    ]
    usage = says("", usage=USAGE).parts[-2:]
    acme.will(*(Response([chunk(content="Step."), *step.parts[:-1], *usage]) for step in steps))
    acme.will(
        openai(
            chunk(reasoning_content="Hm."),
            chunk(content="All "),
            chunk(content="done."),
            usage=USAGE,
        )
    )
    client.choices = ["allow_once"]
    id = await client.new()
    assert await client.say(id, "Go") == "end_turn"
    return id
