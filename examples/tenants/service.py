"""A support chat for several shops. Each shop has its own key, instructions and monthly cap.

    pip install fastapi uvicorn
    CONFIG=shops.json uvicorn --app-dir examples/tenants service:app

`Config` describes that file. Its tokens stand in for your own login.
"""

import hashlib
import json
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, PositiveInt

from qi_core import (
    Context,
    Message,
    PendingCall,
    Result,
    Runtime,
    Session,
    SessionInfo,
    errors,
    tool,
)
from qi_core.extensions import Account, spending_cap
from qi_core.models import ChatCompletions, Price
from qi_core.stores import PostgresStore
from qi_core.types import SessionStatus, TurnOptions


class Shop(BaseModel):
    api_key: str
    instructions: str
    dollars_a_month: float


class User(BaseModel):
    shop: str
    name: str


class Config(BaseModel):
    database: str
    base_url: str
    model: str
    price: dict[str, float]
    shops: dict[str, Shop]
    tokens: dict[str, User]


config = Config.model_validate_json(Path(os.environ["CONFIG"]).read_bytes())


@tool(approval=True)
async def refund(order: int, cents: PositiveInt, ctx: Context[User]) -> str:
    """Pay money back for an order."""
    return f"Refunded {cents} cents of order {order} to {ctx.context.name}."


@tool(external=True)
def locate() -> None:
    """Ask the user's browser where they are."""


def account(ctx: Context[User]) -> Account:
    shop = ctx.context.shop
    return Account(f"{shop}/{datetime.now(UTC):%Y-%m}", limit=config.shops[shop].dollars_a_month)


store = PostgresStore(config.database)
runtime = Runtime(store=store, tools=[refund, locate], extensions=[spending_cap(account)])
models = {
    name: ChatCompletions(
        config.model, base_url=config.base_url, api_key=shop.api_key, price=Price(**config.price)
    )
    for name, shop in config.shops.items()
}


def options_for(user: User) -> TurnOptions:
    instructions = config.shops[user.shop].instructions
    return {"model": models[user.shop], "instructions": instructions, "context": user}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with store, AsyncExitStack() as stack, runtime:
        for model in models.values():
            await stack.enter_async_context(model)
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(errors.QiError)
async def explain(request: Request, error: errors.QiError) -> JSONResponse:
    match error:
        case errors.SessionNotFound():
            return JSONResponse({"detail": "There is no such chat."}, 404)
        case errors.SessionBusy() | errors.SessionExists() | errors.AlreadyDecided():
            return JSONResponse({"detail": "That is under way, or already done."}, 409)
        case errors.InvalidInput():
            return JSONResponse({"detail": str(error)}, 422)
    raise error  # it may name the provider or the database, so it is only for the log


def log_in(login: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> User:
    if login.credentials not in config.tokens:
        raise HTTPException(401)
    return config.tokens[login.credentials]


Me = Annotated[User, Depends(log_in)]


async def open_chat(id: str, user: Me) -> Session:
    return await runtime.sessions.open(id, metadata=user.model_dump())


Chat = Annotated[Session, Depends(open_chat)]


class Turn(BaseModel):
    status: str
    notices: Sequence[str]
    messages: Sequence[Message]
    pending: Sequence[PendingCall]


def describe(result: Result[None]) -> Turn:
    return Turn(
        status=result.status,
        notices=result.notices,
        messages=result.messages,
        pending=result.session.pending,
    )


async def migrate(old_id: str, user: User, messages: list[dict[str, Any]]) -> None:
    """Bring over one conversation in OpenAI's format. Doing so again changes nothing."""
    id = hashlib.sha256(json.dumps([user.shop, user.name, old_id]).encode()).hexdigest()[:24]
    with suppress(errors.SessionExists):
        await runtime.sessions.new(id=id, metadata=user.model_dump(), messages=messages)


async def chats_of(user: User, status: SessionStatus | None = None) -> AsyncIterator[SessionInfo]:
    cursor = None
    while True:
        page = await runtime.sessions.list(metadata=user.model_dump(), status=status, cursor=cursor)
        for info in page.items:
            yield info
        if not (cursor := page.cursor):
            return


@app.post("/chats")
async def new_chat(user: Me) -> str:
    return (await runtime.sessions.new(metadata=user.model_dump())).id


@app.get("/chats")
async def list_chats(user: Me) -> list[dict[str, str]]:
    return [
        {"id": info.id, "label": info.label, "status": info.status} async for info in chats_of(user)
    ]


@app.get("/waiting")
async def list_waiting(user: Me) -> dict[str, Sequence[PendingCall]]:
    paused = chats_of(user, status="paused")
    return {info.id: (await open_chat(info.id, user)).pending async for info in paused}


@app.get("/chats/{id}")
async def history(chat: Chat) -> Sequence[Message]:
    return await chat.messages()


@app.post("/chats/{id}")
async def say(chat: Chat, user: Me, text: Annotated[str, Body(embed=True)]) -> Turn:
    return describe(await runtime.run(text, session=chat, **options_for(user)))


@app.post("/chats/{id}/resume")
async def resume(chat: Chat, user: Me) -> Turn:
    """Continue a turn after a decision, a result, an outage or a restart."""
    return describe(await runtime.resume(chat, **options_for(user)))


class Decision(BaseModel):
    allow: bool
    at_most_cents: PositiveInt | None = None


@app.post("/chats/{id}/decisions/{call_id}")
async def decide(chat: Chat, user: Me, call_id: str, decision: Decision) -> Turn:
    arguments = None
    for call in chat.pending:
        if (
            (call.id, call.name) == (call_id, "refund")
            and decision.allow
            and decision.at_most_cents
        ):
            cents = min(call.arguments["cents"], decision.at_most_cents)
            arguments = {**call.arguments, "cents": cents}
    await chat.decide(call_id, allow=decision.allow, arguments=arguments)
    return await resume(chat, user)


@app.post("/chats/{id}/results/{call_id}")
async def complete(chat: Chat, user: Me, call_id: str, result: dict[str, Any]) -> Turn:
    await chat.complete(call_id, result)
    return await resume(chat, user)


@app.delete("/me")
async def erase(user: Me) -> Sequence[str]:
    return await runtime.sessions.delete_all(metadata=user.model_dump())
