"""The `Workspace` contract as checks, for any test runner."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence

from qi_core.testing._workspace_kit.rig import Rig, WorkspaceFactory

_TIMEOUT_SECONDS = 120


def workspace_checks(*, patience: float = 20) -> Sequence[Callable[[WorkspaceFactory], None]]:
    """Return the checks that a workspace must pass. Later releases may add to them.

        @pytest.mark.parametrize("check", workspace_checks())
        def test_my_workspace(check, tmp_path):
            check(functools.partial(MyWorkspace, tmp_path))

    A check is a plain function, which runs its own event loop, and raises `AssertionError` or
    whatever the workspace raised. A check takes a `WorkspaceFactory`. Each call of the factory must
    return a workspace on the same root, which is writable and empty at first. Workspaces that have
    `aclose()` are closed.

    The checks act only through the workspace, so it may be anywhere. They run `sh` and POSIX
    utilities in it, and try to reach a few paths next to its root.

    Args:
        patience: How many seconds to wait for what must happen soon, such as a process's end.
    """
    from qi_core.testing._workspace_kit import file_checks, run_checks

    return [
        _as_plain_function(check, patience)
        for module in (file_checks, run_checks)
        for name, check in vars(module).items()
        if name.startswith("check_") and inspect.iscoroutinefunction(check)
    ]


def _as_plain_function(
    check: Callable[[Rig], Awaitable[None]], patience: float
) -> Callable[[WorkspaceFactory], None]:
    """Wrap an async check in a function that takes a factory, and runs its own event loop."""

    async def run_with_timeout(factory: WorkspaceFactory) -> None:
        async with asyncio.timeout(_TIMEOUT_SECONDS + 3 * patience), Rig(factory, patience) as rig:
            await check(rig)

    def run(factory: WorkspaceFactory) -> None:
        asyncio.run(run_with_timeout(factory))

    run.__name__ = run.__qualname__ = check.__name__.removeprefix("check_")
    return run
