"""A chat service whose refunds wait for a person, however often the server restarts.

    pip install fastapi uvicorn
    MODEL=anthropic/claude-sonnet-5-6 uvicorn --app-dir examples/web app:app

STORE_URL is `sqlite:///chats.db` by default, or `postgresql://...`. With BASE_URL, MODEL names a
model of that OpenAI-compatible server, and API_KEY is its key.

There is no login: whoever knows a chat's id can read it and approve its refunds. Add yours in
`open_chat`. With several workers, send all the requests of a chat to one, or Stop may miss it.
"""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import attrs
from fastapi import Body, Depends, FastAPI, Query, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, PositiveFloat, StrictBool

from qi_core import Budget, Entry, QiError, Run, Runtime, Session, errors, tool
from qi_core.entries import ModelAnswer, ModelReply, ToolOutcome, UserMessage
from qi_core.extensions import coding
from qi_core.models import ChatCompletions, Model
from qi_core.stores import open_store


@tool(approval=True)
def refund(order: int, dollars: PositiveFloat) -> str:
    """Pay money back to a customer."""
    with open("refunds.log", "a") as ledger:
        ledger.write(f"{order} {dollars:.2f}\n")
    return f"Refunded ${dollars:.2f}."


model: Model | str = os.environ.get("MODEL", "anthropic/claude-sonnet-5-6")
if base_url := os.environ.get("BASE_URL"):
    model = ChatCompletions(str(model), base_url=base_url, api_key=os.environ.get("API_KEY"))

runtime = Runtime(
    model=model,
    instructions="You help the staff of a shop with refunds.",
    tools=[refund],
    extensions=[coding(prompt="", tools=["clarify"])],
    store=open_store(os.environ.get("STORE_URL", "sqlite:///chats.db")),
    budget=Budget(steps=20, seconds=300),
)
running: dict[str, Run] = {}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with runtime:
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"])


@app.exception_handler(QiError)
async def explain(request: Request, error: QiError) -> JSONResponse:
    codes = {
        errors.SessionNotFound: 404,
        errors.SessionBusy: 409,
        errors.AlreadyDecided: 409,
        errors.InvalidInput: 400,
    }
    code = next((code for kind, code in codes.items() if isinstance(error, kind)), 503)
    return JSONResponse({"detail": str(error)}, code)


async def open_chat(id: str) -> Session:
    return await runtime.sessions.open(id)


async def until_sent() -> AsyncIterator[AsyncExitStack]:
    """Yield a stack that closes when the response ends or the client leaves, aborting the turn.

    An aborted turn is stored as far as it got.
    """
    async with AsyncExitStack() as stack:
        yield stack


Chat = Annotated[Session, Depends(open_chat)]
Stack = Annotated[AsyncExitStack, Depends(until_sent)]


class Decision(BaseModel):
    allow: StrictBool
    answer: str | None = None


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.post("/chats")
async def new_chat() -> dict[str, str]:
    return {"id": (await runtime.sessions.new(id=os.urandom(16).hex())).id}


@app.get("/chats/{id}")
async def history(
    chat: Chat, before: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> dict[str, Any]:
    """Return the newest lines, or those before an entry, with the usage and the pending calls."""
    entries = chat.branch(before)[:-1] if before else chat.branch()
    shown = [entry for entry in entries if is_shown(entry)]
    return {
        "lines": [line(entry) for entry in shown[-limit:]],
        "earlier": shown[-limit].id if len(shown) > limit else None,
        "usage": attrs.asdict(chat.usage()),
        "pending": [attrs.asdict(call) for call in chat.pending],
        "unfinished": bool(shown) and not is_answer(shown[-1]),
    }


@app.post("/chats/{id}/messages")
async def send(
    chat: Chat, text: Annotated[str, Body(embed=True)], stack: Stack
) -> StreamingResponse:
    return stream(await stack.enter_async_context(runtime.stream(text, session=chat)), stack)


@app.post("/chats/{id}/calls/{call_id}", status_code=204)
async def decide(chat: Chat, call_id: str, decision: Decision) -> None:
    await chat.decide(call_id, allow=decision.allow, answer=decision.answer)


@app.post("/chats/{id}/resume")
async def resume(chat: Chat, stack: Stack) -> StreamingResponse:
    return stream(await stack.enter_async_context(runtime.stream_resume(chat)), stack)


@app.post("/chats/{id}/stop", status_code=204)
async def stop(chat: Chat) -> None:
    if run := running.get(chat.id):
        run.abort()


def stream(run: Run, stack: AsyncExitStack) -> StreamingResponse:
    """Send a run's events, one JSON object on each line."""

    async def lines() -> AsyncIterator[str]:
        with suppress(QiError):  # The page has already received a turn_failed event.
            async for event in run:
                yield event.to_json() + "\n"

    def forget() -> None:
        if running.get(run.session.id) is run:
            del running[run.session.id]

    running[run.session.id] = run
    stack.callback(forget)
    return StreamingResponse(lines(), media_type="application/x-ndjson")


def is_answer(entry: Entry) -> bool:
    return isinstance(entry.view, ModelAnswer) and not entry.view.interrupted


def is_shown(entry: Entry) -> bool:
    match entry.view:
        case UserMessage(text=text, injected_by="") | ModelReply(text=text):
            return bool(text)
    return isinstance(entry.view, ToolOutcome)


def line(entry: Entry) -> dict[str, str]:
    match entry.view:
        case ToolOutcome(name=name, text=text):
            return {"role": "tool", "text": f"{name}: {text}"}
        case UserMessage(text=text):
            return {"role": "user", "text": text}
    return {"role": "assistant", "text": entry.view.content}
