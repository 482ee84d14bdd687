"""The checks that start other processes, and kill them."""

import asyncio
import itertools
import math
import multiprocessing
import os
import pickle
import random
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from typing import Any

from qi_core._store import SessionStore
from qi_core.errors import Conflict, SessionBusy
from qi_core.testing._store_kit.rig import Factory, Rig, entry, header, is_leased, require

Tell = Callable[[Any], None]
Job = Callable[[SessionStore, Tell, int], Awaitable[None]]

_RACERS = 8
_KILLS = 8


class _Child:
    """A process that does a job until it is killed. `heard` is what it has told us."""

    def __init__(self, rig: Rig, job: Job, number: int = 0) -> None:
        try:
            pickle.dumps(rig.factory)
        except Exception as error:
            raise TypeError(
                "The factory must go to other processes, but cannot be pickled. Use "
                "functools.partial(YourStore, ...), or store_checks(processes=False)."
            ) from error
        self.number = number
        self.heard: list[Any] = []
        self._killed = False
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe(duplex=False)
        self._process = spawn.Process(target=_work, args=(rig.factory, job, theirs, number))
        self._process.start()
        theirs.close()
        rig.callback(self._pipe.close)
        rig.callback(self._end)

    def listen(self) -> int:
        """Take in what has been told, and return how much that is in all."""
        with suppress(EOFError):
            while self._pipe.poll():
                self.heard.append(self._pipe.recv())
                if isinstance(self.heard[-1], AssertionError):
                    raise self.heard[-1]
        if not self._killed and (code := self._process.exitcode):
            raise AssertionError(f"Another process ended with code {code}. See its output.")
        return len(self.heard)

    def kill(self) -> None:
        self._end()
        self.listen()

    def _end(self) -> None:
        self._killed = True
        self._process.kill()
        self._process.join()


def _work(factory: Factory, job: Job, pipe: Connection, number: int) -> None:
    async def work() -> None:
        try:
            await job(factory(), pipe.send, number)
        except Exception:
            pipe.send(AssertionError(f"In another process:\n{traceback.format_exc()}"))

    asyncio.run(work())


async def _until_heard(count: int, *children: _Child) -> None:
    while sum(child.listen() for child in children) < count:
        await asyncio.sleep(0.002)


async def _hold(store: SessionStore, tell: Tell, _: int) -> None:
    async with store.lease("a"):
        digest = await store.put_blob("a", b"bytes")
        await store.append("a", [entry(0)], expect=0, summary={})
        await _idle(tell, digest)


async def _idle(tell: Tell, news: object) -> None:
    while True:
        tell(news)  # which fails, and so ends this process, if the check's has gone
        await asyncio.sleep(0.1)


async def check_killed_lease_holder(rig: Rig) -> None:
    await rig.create("a")
    holder = _Child(rig, _hold)
    await _until_heard(1, holder)
    require("A lease keeps out another process", await is_leased(rig.store, "a"))
    await asyncio.sleep(1.5 * rig.lease_seconds)
    require("A holder keeps its lease while it lives", await is_leased(rig.store, "a"))
    holder.kill()
    await asyncio.sleep(1.1 * rig.lease_seconds + 0.1)
    require("A holder's death frees its lease in time", await is_leased(rig.store, "a"), False)
    require("An append survives a kill", await rig.entries("a"), [entry(0)])
    require("A blob survives a kill", await rig.store.get_blob("a", holder.heard[0]), b"bytes")
    async with rig.store.lease("a"):
        await rig.store.append("a", [entry(1)], expect=1, summary={})


async def _hold_and_fork(store: SessionStore, tell: Tell, _: int) -> None:
    """Fork a child that does nothing, as the worker of a process pool may, and outlives us."""
    async with store.lease("a"):
        if (child := os.fork()) == 0:
            try:
                while True:
                    tell(None)  # which fails, and so ends this process, once the check is over
                    time.sleep(0.1)
            finally:
                os._exit(0)
        await _idle(tell, child)


async def check_killed_holder_that_had_forked(rig: Rig) -> None:
    if not hasattr(os, "fork"):
        return
    holder = _Child(rig, _hold_and_fork)
    while None not in holder.heard:
        await _until_heard(holder.listen() + 1, holder)
    require("A fork does not free a lease", await is_leased(rig.store, "a"))
    holder.kill()
    await asyncio.sleep(1.1 * rig.lease_seconds + 0.1)
    rule = "A holder's death frees its lease, though a child that it forked lives on"
    require(rule, await is_leased(rig.store, "a"), False)


async def _stall(store: SessionStore, tell: Tell, seconds: int) -> None:
    async with store.lease("a"):
        tell("stalling")
        time.sleep(seconds)
        try:
            await store.confirm_lease("a")  # type: ignore[attr-defined]
        except Conflict:
            tell("refused")
        else:
            tell("confirmed")


async def check_stalled_lease_holder(rig: Rig) -> None:
    if not (rig.lease_seconds and hasattr(rig.store, "confirm_lease")):
        return
    await rig.create("a")
    holder = _Child(rig, _stall, math.ceil(1.5 * rig.lease_seconds) + 1)
    await _until_heard(1, holder)
    await asyncio.sleep(1.1 * rig.lease_seconds)
    with suppress(SessionBusy):  # a stalled holder may well keep its lease
        async with rig.store.lease("a"):
            if holder.listen() == 1:  # else it woke before we came, on a busy machine
                await _until_heard(2, holder)
                require(
                    "confirm_lease raises Conflict after a takeover", holder.heard[1], "refused"
                )


async def _create_many(store: SessionStore, tell: Tell, number: int) -> None:
    entries = [entry(n, "x" * 500) for n in range(200)]
    for count in itertools.count():
        await store.create(header(f"s{number}-{count}"), entries, summary={})
        tell(f"s{number}-{count}")


async def check_killed_creator(rig: Rig) -> None:
    created = set()
    for number in range(3):
        creator = _Child(rig, _create_many, number)
        await _until_heard(2, creator)
        await asyncio.sleep(0.003 * number)
        creator.kill()
        created.update(creator.heard)
    listed = await rig.listed(limit=10_000)
    require("A created session survives a kill", created - set(listed), set())
    for id in listed:
        require(
            "A kill leaves a new session whole, or absent", (await rig.store.read(id)).revision, 200
        )


async def _race(store: SessionStore, tell: Tell, number: int) -> None:
    """Append, under the lease or not, and now and then update. Tell of each that succeeds."""
    chance, revision = random.Random(number), 0
    for count in itertools.count():
        with suppress(SessionBusy, Conflict):
            async with store.lease("a") if chance.random() < 0.5 else nullcontext():
                revision = (await store.read("a", after=revision)).revision
                marks = [f"{number}.{count}.{n}" for n in range(chance.randint(1, 3))]
                batch = [entry(place, mark) for place, mark in enumerate(marks, revision)]
                await store.append("a", batch, expect=revision, summary={})
                tell(batch)
        if chance.random() < 0.1:
            await store.update("a", {f"k{number}.{count}": 1})
            tell(f"k{number}.{count}")
        await asyncio.sleep(chance.random() * 0.02)


async def check_competing_processes(rig: Rig) -> None:
    await rig.create("a")
    chance = random.Random(0)
    everyone = [_Child(rig, _race, number) for number in range(_RACERS)]
    alive = list(everyone)
    for racer in alive:
        await _until_heard(1, racer)
    for number in range(_RACERS, _RACERS + _KILLS):
        so_far = sum(racer.listen() for racer in everyone)
        await _until_heard(so_far + chance.randint(10, 40), *everyone)
        alive.pop(chance.randrange(_RACERS)).kill()
        everyone.append(_Child(rig, _race, number))
        alive.append(everyone[-1])
        await _until_heard(1, alive[-1])
    for racer in alive:
        racer.kill()

    read = await rig.another().read("a")
    told = [news for racer in everyone for news in racer.heard]
    stored = [(it["id"], it["content"]) for it in read.entries]
    appended = {(it["id"], it["content"]) for news in told if isinstance(news, list) for it in news}
    require("No append that returned is lost", appended - set(stored), set())
    places = [f"e{place}" for place in range(read.revision)]
    require("Each entry is there once, where it expected", [id for id, _ in stored], places)
    updated = {news for news in told if isinstance(news, str)}
    require("No update that returned is lost", updated - read.header.keys(), set())
