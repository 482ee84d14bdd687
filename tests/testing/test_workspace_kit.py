"""Each check of the workspace kit fails for a workspace that breaks its rule."""

import asyncio
import os
import pty
import shutil
import signal
import subprocess
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import attrs
import pytest

from qi_core.errors import WorkspaceError
from qi_core.testing import workspace_checks
from qi_core.workspaces import LocalWorkspace

CHECKS = {check.__name__: check for check in workspace_checks(patience=2)}


class RelativeRoot(LocalWorkspace):
    root = "project"


class DropsCarriageReturns(LocalWorkspace):
    async def write(self, path, data):
        await super().write(path, data.replace(b"\r\n", b"\n"))


class ExpandsPaths(LocalWorkspace):
    async def write(self, path, data):
        await super().write(os.path.expandvars(path), data)

    async def read(self, path, *, limit):
        return await super().read(os.path.expandvars(path), limit=limit)


class ReplacesBadBytes(LocalWorkspace):
    async def list(self, path):
        return [
            attrs.evolve(item, name=os.fsencode(item.name).decode(errors="replace"))
            for item in await super().list(path)
        ]


class CutsAtTheLimit(LocalWorkspace):
    async def read(self, path, *, limit):
        return (await super().read(path, limit=10**9))[:limit]


class MissingIsEmpty(LocalWorkspace):
    async def read(self, path, *, limit):
        with suppress(WorkspaceError):
            return await super().read(path, limit=limit)
        return b""


class IgnoresLinks(LocalWorkspace):
    async def resolve(self, path):
        return os.path.relpath(Path(self.root, path), self.root)


class WritesThroughAnyLink(LocalWorkspace):
    async def write(self, path, data):
        if not Path(self.root, path).is_symlink():
            return await super().write(path, data)
        return Path(self.root, path).write_bytes(data)


class ReplacesFiles(LocalWorkspace):
    async def write(self, path, data):
        await super().write("new", data)
        os.replace(Path(self.root, "new"), Path(self.root, path))


class WritesInTwoSteps(LocalWorkspace):
    async def write(self, path, data):
        Path(self.root, path).write_bytes(data[:10])
        await asyncio.sleep(0.01)
        Path(self.root, path).write_bytes(data)


class RemovesFullFolders(LocalWorkspace):
    async def remove(self, path):
        if path == "full":
            return shutil.rmtree(Path(self.root, path))
        return await super().remove(path)


class ListsBackwards(LocalWorkspace):
    async def list(self, path):
        return (await super().list(path))[::-1]


class LocksNothing(LocalWorkspace):
    def lock_file(self, path):
        return nullcontext()


class ResolvesDifferently(LocksNothing):
    async def resolve(self, path):
        return f"{id(self)}/{path}"


class OneWord(LocalWorkspace):
    confinement = "sandbox"


class NegativeSignals(LocalWorkspace):
    async def run(self, command, **options):
        code = await super().run(command, **options)
        return 128 - code if 128 < code < 160 else code


class DropsEmptyArguments(LocalWorkspace):
    async def run(self, command, **options):
        return await super().run([word for word in command if word], **options)


def ignoring(option):
    class IgnoresAnOption(LocalWorkspace):
        async def run(self, command, **options):
            options.pop(option, None)
            return await super().run(command, **options)

    return IgnoresAnOption


class HoldsOutputBack(LocalWorkspace):
    async def run(self, command, *, output, **options):
        printed = []
        code = await super().run(command, output=printed.append, **options)
        output(b"".join(printed))
        return code


class GivesATerminal(LocalWorkspace):
    async def run(self, command, *, output):
        ends = pty.openpty()
        output(subprocess.check_output(command, stdin=ends[1]))
        for end in ends:
            os.close(end)
        return 0


class EndsOnlyTheProgram(LocalWorkspace):
    """Leaves a program's children running until `aclose`."""

    async def run(self, command, *, output):
        self.process = subprocess.Popen(
            command, cwd=self.root, stdout=subprocess.PIPE, start_new_session=True
        )
        with self.process:
            try:
                output(await asyncio.to_thread(self.process.stdout.readline))
                while self.process.poll() is None:
                    await asyncio.sleep(0.01)
            finally:
                self.process.kill()
        return self.process.returncode

    async def aclose(self):
        os.killpg(self.process.pid, signal.SIGKILL)


QUICK = {
    "root": (RelativeRoot, "absolute path"),
    "what_is_written_comes_back": (DropsCarriageReturns, "Any bytes come back"),
    "paths_stay_text": (ExpandsPaths, "touch ran"),
    "names_that_are_not_utf8": (ReplacesBadBytes, "No such file"),
    "read_limit": (CutsAtTheLimit, "A larger file is an error"),
    "failures_are_workspace_errors": (MissingIsEmpty, "Only a regular file"),
    "resolve": (IgnoresLinks, "with its links followed"),
    "paths_cannot_lead_outside": (WritesThroughAnyLink, "out cannot be written"),
    "write_keeps_the_mode": (ReplacesFiles, "keeps the mode"),
    "write_keeps_links": (ReplacesFiles, "cat a missing"),
    "interrupted_write_leaves_no_mixture": (WritesInTwoSteps, "the old or the new"),
    "remove": (RemovesFullFolders, "A folder with files"),
    "list": (ListsBackwards, "sorted by name"),
    "locked_changes_are_not_lost": (ResolvesDifferently, "all count"),
    "optional_lock_file": (LocksNothing, "one holder at a time"),
    "optional_confinement": (OneWord, "list of words"),
    "exit_codes": (NegativeSignals, "128 plus"),
    "arguments_stay_text": (DropsEmptyArguments, "arrive as they are"),
    "input": (ignoring("input"), "pass through a program"),
    "output_and_errors": (ignoring("errors"), "two streams are apart"),
    "no_terminal": (GivesATerminal, "No stream is a terminal"),
    "cwd": (ignoring("cwd"), "cat file"),
    "env": (ignoring("env"), "adds and removes"),
}
SLOW = {
    "output_arrives_while_the_program_runs": (HoldsOutputBack, "as it arrives"),
    "processes_end_when_the_program_exits": (EndsOnlyTheProgram, "ends with it"),
    "processes_end_on_cancellation": (EndsOnlyTheProgram, "ends all that it started"),
    "processes_end_when_output_raises": (EndsOnlyTheProgram, "ends all that it started"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CHECKS]
)
def test_check_fails_for_a_broken_workspace(name, project):
    broken, rule = (QUICK | SLOW)[name]
    with pytest.raises((AssertionError, WorkspaceError), match=rule):
        CHECKS[name](partial(broken, project))
