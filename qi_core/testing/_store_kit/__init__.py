"""The `SessionStore` contract as checks, for any test runner."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence

from qi_core.testing._store_kit.rig import Factory, Rig

_SECONDS = 120


def store_checks(
    *, processes: bool = True, lease_seconds: float = 0
) -> Sequence[Callable[[Factory], None]]:
    """Return the checks that a store must pass. Later releases may add to them.

        @pytest.mark.parametrize("check", store_checks())
        def test_my_store(check, tmp_path):
            check(functools.partial(MyStore, tmp_path))

    A check is a plain function, which runs its own event loop, and raises `AssertionError` or
    whatever the store raised. It takes a factory. Each call of that must return a store on the
    same storage, which is empty at first. Stores that have `aclose()` are closed.

    Args:
        processes: Whether processes can share the storage. The factory is then pickled, to be
            called in others, so it cannot be a lambda.
        lease_seconds: How long a lease may outlast its holder. Make it short for the test.
    """
    from qi_core.testing._store_kit import contract, optional
    from qi_core.testing._store_kit import processes as _processes

    modules = [contract, optional, _processes] if processes else [contract, optional]
    return [
        _runnable(check, lease_seconds)
        for module in modules
        for name, check in vars(module).items()
        if name.startswith("check_") and inspect.iscoroutinefunction(check)
    ]


def _runnable(
    check: Callable[[Rig], Awaitable[None]], lease_seconds: float
) -> Callable[[Factory], None]:
    async def in_time(factory: Factory) -> None:
        async with (
            asyncio.timeout(_SECONDS + 3 * lease_seconds),
            Rig(factory, lease_seconds) as rig,
        ):
            await check(rig)

    def run(factory: Factory) -> None:
        asyncio.run(in_time(factory))

    run.__name__ = run.__qualname__ = check.__name__.removeprefix("check_")
    return run
