"""The `SessionStore` contract as checks, for any test runner."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence

from qi_core.testing._store_kit.rig import Rig, StoreFactory

_TIMEOUT_SECONDS = 120


def store_checks(
    *, processes: bool = True, lease_seconds: float = 0
) -> Sequence[Callable[[StoreFactory], None]]:
    """Return the checks that a store must pass. Later releases may add to them.

        @pytest.mark.parametrize("check", store_checks())
        def test_my_store(check, tmp_path):
            check(functools.partial(MyStore, tmp_path))

    A check is a plain function, which runs its own event loop, and raises `AssertionError` or
    whatever the store raised. A check takes a `StoreFactory`. Each call of the factory must return
    a store on the same storage, which is empty at first. Stores that have `aclose()` are closed.

    Args:
        processes: Whether processes can share the storage. If so, the factory is pickled and
            called in other processes, so it cannot be a lambda.
        lease_seconds: How long a lease may outlast its holder. Make it short for the test.
    """
    from qi_core.testing._store_kit import contract_checks, process_checks, user_checks

    modules = [contract_checks, user_checks, *([process_checks] if processes else [])]
    return [
        _as_plain_function(check, lease_seconds)
        for module in modules
        for name, check in vars(module).items()
        if name.startswith("check_") and inspect.iscoroutinefunction(check)
    ]


def _as_plain_function(
    check: Callable[[Rig], Awaitable[None]], lease_seconds: float
) -> Callable[[StoreFactory], None]:
    """Wrap an async check in a function that takes a factory, and runs its own event loop."""

    async def run_with_timeout(factory: StoreFactory) -> None:
        async with (
            asyncio.timeout(_TIMEOUT_SECONDS + 3 * lease_seconds),
            Rig(factory, lease_seconds) as rig,
        ):
            await check(rig)

    def run(factory: StoreFactory) -> None:
        asyncio.run(run_with_timeout(factory))

    run.__name__ = run.__qualname__ = check.__name__.removeprefix("check_")
    return run
