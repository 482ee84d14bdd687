"""Run examples/tenants on a real database, with a new copy of the service after each pause."""

import json
import runpy
from contextlib import asynccontextmanager

import httpx
import pytest
from support import ROOT
from support.postgres import sql
from support.provider import calls, says

USERS = {
    "ann": {"shop": "acme", "name": "ann"},
    "other ann": {"shop": "zenith", "name": "ann"},
    "bob": {"shop": "acme", "name": "bob"},
}
OLD_CHAT = [
    {"role": "user", "content": "Where is order 41?"},
    {"role": "assistant", "content": "On its way."},
]


@pytest.fixture
def service(dsn, provider, tmp_path, monkeypatch):
    """A function that starts the service, and gives its module and a way to make requests."""
    shops = {
        name: {
            "api_key": f"key-of-{name}",
            "instructions": f"You work for {name}.",
            "dollars_a_month": cap,
        }
        for name, cap in [("acme", 1000), ("zenith", 0.000001)]
    }
    config = {"database": dsn, "base_url": provider.url, "model": "m", "shops": shops}
    config |= {"price": {"input": 1, "output": 1}, "tokens": USERS}
    (tmp_path / "shops.json").write_text(json.dumps(config))
    monkeypatch.setenv("CONFIG", str(tmp_path / "shops.json"))

    @asynccontextmanager
    async def start():
        module = runpy.run_path(str(ROOT / "examples/tenants/service.py"))
        transport = httpx.ASGITransport(module["app"])
        async with (
            module["lifespan"](module["app"]),
            httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client,
        ):

            async def ask(user, method, path, status=200, **body):
                headers = {"Authorization": f"Bearer {user}"}
                response = await client.request(method, path, headers=headers, json=body or None)
                assert response.status_code == status, response.text
                return response.json()

            yield module, ask

    return start


async def test_a_migrated_chat_pauses_twice_and_is_erased(service, provider, dsn):
    provider.will(calls("refund", order=41, cents=5000), calls("locate"), says("Sent to Oslo."))
    async with service() as (module, ask):
        for _ in range(2):
            await module["migrate"]("1", module["User"](**USERS["ann"]), OLD_CHAT)
        await module["migrate"]("1", module["User"](**USERS["bob"]), OLD_CHAT[:1])
        [id], [kept] = [
            [chat["id"] for chat in await ask(user, "GET", "/chats")] for user in ("ann", "bob")
        ]
        assert (await ask("ann", "POST", f"/chats/{id}", text="It broke."))["status"] == "paused"

    async with service() as (_, ask):
        [chat] = await ask("ann", "GET", "/chats")
        assert (chat["label"], chat["status"]) == ("Where is order 41?", "paused")
        [call] = (await ask("ann", "GET", "/waiting"))[id]
        decision = f"/chats/{id}/decisions/{call['id']}"
        for stranger in ("bob", "other ann"):
            assert await ask(stranger, "GET", "/waiting") == {}
            await ask(stranger, "GET", f"/chats/{id}", 404)
            await ask(stranger, "POST", decision, 404, allow=True)
        await ask("nobody", "GET", "/chats", 401)
        turn = await ask("ann", "POST", decision, allow=True, at_most_cents=2000)
        assert turn["messages"][0]["text"] == "Refunded 2000 cents of order 41 to ann."
        await ask("ann", "POST", decision, 409, allow=True)

    async with service() as (_, ask):
        await ask("ann", "POST", f"/chats/{id}/results/{turn['pending'][0]['id']}", city="Oslo")
        history = await ask("ann", "GET", f"/chats/{id}")
        assert [history[1]["text"], history[-1]["text"]] == ["On its way.", "Sent to Oslo."]
        assert await ask("ann", "DELETE", "/me") == [id]
        assert [chat["id"] for chat in await ask("bob", "GET", "/chats")] == [kept]
        assert "PendingCall" in (await ask("bob", "GET", "/openapi.json"))["components"]["schemas"]
    assert sql(dsn, "SELECT count(*) FROM qi_entries") == [(1,)]


async def test_each_shop_has_its_own_key_instructions_and_cap(service, provider):
    provider.will(*[says("Hello.")] * 3)
    async with service() as (_, ask):
        statuses = []
        for user in ("other ann", "other ann", "ann", "bob"):
            chat = await ask(user, "POST", "/chats")
            statuses.append((await ask(user, "POST", f"/chats/{chat}", text="Hi."))["status"])
    assert statuses == ["completed", "blocked", "completed", "completed"]
    sent = [
        (request.headers["Authorization"], request.body["messages"][0]["content"])
        for request in provider.requests
    ]
    assert sent == [
        (f"Bearer key-of-{shop}", f"You work for {shop}.") for shop in ("zenith", "acme", "acme")
    ]
