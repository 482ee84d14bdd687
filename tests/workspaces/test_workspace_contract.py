"""Every built-in workspace passes the kit."""

from functools import partial

import pytest
from support import need
from support.far_sides import only_busybox, only_posix

from qi_core.testing import workspace_checks
from qi_core.workspaces import CommandWorkspace, LocalWorkspace, SandboxWorkspace

QUICK_KINDS = ("local", "sandbox", "ssh", "dash")
SLOW_KINDS = ("busybox", "bash")


def cases():
    for kind in (*QUICK_KINDS, *SLOW_KINDS):
        for check in workspace_checks():
            waits = check.__name__.startswith(("processes_end", "output_arrives"))
            marks = [pytest.mark.slow] if waits or kind in SLOW_KINDS else []
            yield pytest.param(kind, check, id=f"{kind}-{check.__name__}", marks=marks)


@pytest.mark.parametrize(("kind", "check"), list(cases()))
def test_built_in_workspace_passes_the_checks(kind, check, project, tmp_path, request):
    if kind == "local":
        return check(partial(LocalWorkspace, project))
    if kind == "sandbox":
        need("bwrap")
        return check(partial(SandboxWorkspace, project))
    if kind == "ssh":
        prefix = request.getfixturevalue("ssh")
    elif kind == "busybox":
        prefix = only_busybox(tmp_path / "bin")
    else:
        prefix = only_posix(tmp_path / "bin", kind)
    return check(partial(CommandWorkspace, prefix, root=project))
