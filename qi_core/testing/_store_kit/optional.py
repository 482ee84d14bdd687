"""The checks of a store's optional members. A store that lacks one passes its check."""

from pathlib import Path

from qi_core.testing._store_kit.rig import Rig, entry, is_leased, require


async def check_make_durable(rig: Rig) -> None:
    if not (make_durable := getattr(rig.store, "make_durable", None)):
        return
    async with rig.store.lease("a"):
        await rig.create("a")
        for number in range(2):
            await make_durable("a")
            require("make_durable keeps the lease", await is_leased(rig.another(), "a"))
            await rig.store.append("a", [entry(number)], expect=number, summary={})
    require("make_durable changes no entry", await rig.entries("a"), [entry(0), entry(1)])


async def check_confirm_lease(rig: Rig) -> None:
    if not (confirm_lease := getattr(rig.store, "confirm_lease", None)):
        return
    async with rig.store.lease("a"):
        await confirm_lease("a")  # the session need not exist yet
        await rig.create("a")
        await confirm_lease("a")
        require("confirm_lease keeps the lease", await is_leased(rig.another(), "a"))


async def check_location(rig: Rig) -> None:
    if (location := getattr(rig.store, "location", None)) is None:
        return
    require("location is an absolute Path", isinstance(location, Path) and location.is_absolute())
    await rig.create("a")
    require("location exists once a session is stored", location.exists())
    other = getattr(rig.another(), "location", None)
    require("Stores on the same storage have the same location", other, location)
