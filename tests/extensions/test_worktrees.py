"""Subagents in worktrees, with real git."""

import shutil
from pathlib import Path

import pytest
from support import need, results, told, write
from support.subagents import (
    WRITE,
    AsksToWrite,
    Cast,
    Latch,
    agent,
    background,
    git,
    make_repository,
    only_child,
    runtime_for,
)

from qi_core import Runtime, Sessions, hookimpl
from qi_core.errors import ConfigError, WorkspaceError
from qi_core.extensions import coding, permissions, plan_mode, rewind, subagents
from qi_core.testing import Call, Reply
from qi_core.workspaces import SandboxWorkspace

pytestmark = pytest.mark.anyio

APART = agent("work", isolation="worktree")
COMMIT = "git -c user.name=a -c user.email=a@example.com commit -qam Work"


@pytest.fixture
def repository(project):
    write(project / ".gitignore", "*.log\n__pycache__/\n")
    return make_repository(project)


async def work(folder, *calls, plugins=()):
    """Return the parent's result, and what the child's tools answered."""
    model = Cast(APART, "done", work=[*calls, "Finished."])
    async with runtime_for(model, folder, *plugins) as runtime:
        result = await runtime.run("go")
    return result, results((await only_child(result.session)).session)


def worktrees(folder):
    return [path for path in (folder / ".qi-worktrees").iterdir() if path.is_dir()]


async def test_every_tool_acts_in_the_worktree_and_the_changes_are_kept_and_reported(repository):
    (repository / "a.txt").write_text("uncommitted\n")
    outside = {"path": str(repository / "a.txt")}
    result, seen = await work(
        repository,
        Call("edit", {"path": "a.txt", "old_text": "one", "new_text": "two"}),
        Call("grep", {"pattern": "two|uncommitted"}),
        Call("find", {"pattern": "*.txt"}),
        Call("bash", {"command": "pwd"}),
        Call("read", outside),
        Call("write", {**outside, "content": "x"}),
        Call("write", {"path": "../../b.txt", "content": "x"}),
    )
    [tree] = worktrees(repository)
    assert ("a.txt\n1:" in seen[1], "uncommitted" in seen[1], seen[2]) == (True, False, "a.txt")
    assert seen[3].strip() == str(tree)
    assert all("leads outside your worktree" in text for text in seen[4:])
    assert [(folder / "a.txt").read_text() for folder in (tree, repository)] == [
        "two\n",
        "uncommitted\n",
    ]
    assert (
        f"{tree}, on the branch {git(tree, 'branch', '--show-current')}."
        in results(result.session)[0]
    )
    assert git(repository, "status", "--porcelain") == "M a.txt"


async def test_a_clean_worktree_is_removed_with_its_branch(repository):
    cache = Call("bash", {"command": "mkdir __pycache__; touch __pycache__/a.pyc"})
    result, _ = await work(repository, cache)
    assert (worktrees(repository), git(repository, "branch")) == ([], "* main")
    assert "worktree" not in results(result.session)[0]


@pytest.mark.parametrize(
    "command",
    [
        "echo new > new.txt",
        "echo ignored > run.log",
        "git config status.showUntrackedFiles no; echo new > new.txt",
        f"echo two > a.txt; {COMMIT}",
        f"echo two > a.txt; {COMMIT}; git reset -q --hard HEAD~",
        f"git checkout -q --detach; echo two > a.txt; {COMMIT}",
        "git update-index --assume-unchanged a.txt; echo two > a.txt",
        "rm .git",
    ],
)
async def test_work_is_never_deleted(repository, command):
    result, [seen] = await work(repository, Call("bash", {"command": command}))
    [tree] = worktrees(repository)
    assert "exit" not in seen
    assert str(tree) in results(result.session)[0]


@pytest.mark.parametrize("commits", [False, True])
async def test_with_no_repository_or_no_commit_isolation_falls_back_with_a_warning(
    project, commits
):
    if commits:
        git(project, "init", "-q")
    result, _ = await work(project, WRITE)
    assert (project / "made.txt").exists()
    assert "There is no worktree" in result.notices[0]
    assert "shared folder" in results(result.session)[0]
    assert not (project / ".qi-worktrees").exists()


@pytest.mark.parametrize("fault", ["config", "filter", "link"])
async def test_any_other_failure_fails_the_child(repository, fault):
    if fault == "config":
        write(repository / ".git/config", "[broken")
    elif fault == "filter":
        write(repository / ".git/info/attributes", "*.txt filter=secret")
        git(repository, "config", "filter.secret.smudge", "touch ran; cat")
    else:
        (repository / ".qi-worktrees").symlink_to(repository.parent)
    result, seen = await work(repository, WRITE)
    why = {"config": "git failed", "filter": "A worktree's checkout", "link": ".qi-worktrees"}
    assert (seen, f"It failed: {why[fault]}" in results(result.session)[0]) == ([], True)


async def test_a_subagents_jobs_end_before_its_worktree_is_checked(repository):
    result, _ = await work(repository, Call("bash", {"command": "sleep 600", "background": True}))
    assert "Its jobs end with it:\nJob 1 " in results(result.session)[0]


async def test_a_resume_from_another_folder_leaves_the_worktree_alone(repository):
    (repository / "other").mkdir()
    model = Cast(background("work", isolation="worktree"), "Started.", work=[stuck := Latch()])
    async with runtime_for(model, repository) as runtime:
        session = (await runtime.run("go")).session
        await stuck.reached.wait()
    async with runtime_for(Cast(), repository / "other") as runtime:
        with pytest.raises(ConfigError, match="Resume from that folder"):
            await runtime.resume(session, wait_for_subagents=True)
    async with runtime_for(Cast("Good.", work=["Finished."]), repository) as runtime:
        assert (await runtime.resume(session)).text == "Good."


async def test_a_subagent_started_in_a_subfolder_works_in_the_same_subfolder(repository):
    write(repository / "pkg/b.txt", "needle")
    git(repository, "add", ".")
    git(repository, "commit", "-qm", "Second")
    _, seen = await work(repository / "pkg", Call("grep", {"pattern": "needle"}), WRITE)
    [tree] = worktrees(repository / "pkg")
    assert (seen[0].startswith("b.txt\n1:"), (tree / "pkg/made.txt").exists()) == (True, True)


async def test_no_program_that_the_repository_names_is_run(repository):
    mark = repository.parent / "ran"
    for hook in ("post-checkout", "reference-transaction"):
        write(repository / ".git/hooks" / hook, f"#!/bin/sh\ntouch {mark}").chmod(0o755)
    git(repository, "config", "filter.unused.smudge", f"touch {mark}; cat")
    _, seen = await work(repository, Call("read", {"path": "a.txt"}))
    assert ("one" in seen[0], mark.exists()) == (True, False)


@pytest.mark.parametrize("start", [".", "pkg"])
@pytest.mark.parametrize("rule", ["read(/key.txt)", "read({}/key.txt)"])
async def test_a_rule_on_a_path_holds_for_its_copy(repository, rule, start):
    write(repository / start / "key.txt", "secret")
    git(repository, "add", ".")
    git(repository, "commit", "-qm", "Second")
    repository /= start
    policy = permissions(deny=[rule.format(repository)])
    _, seen = await work(repository, Call("read", {"path": "key.txt"}), WRITE, plugins=[policy])
    [tree] = worktrees(repository)
    model = Cast(Call("read", {"path": str(tree / start / "key.txt")}), "done")
    async with runtime_for(model, repository, policy) as runtime:
        seen[1:] = results((await runtime.run("go")).session)
    assert [text[:7] for text in seen] == ["Denied:"] * 2


async def test_the_sandbox_confines_a_worktree_too(repository):
    need("bwrap")
    command = f"touch {repository.parent}/escaped; echo two > a.txt; git status --short"
    model = Cast(APART, "done", work=[Call("bash", {"command": command}), "Finished."])
    plugins, workspace = [coding(), subagents()], SandboxWorkspace(repository)
    async with Runtime(model=model, workspace=workspace, extensions=plugins) as runtime:
        await runtime.run("go")
    assert "M a.txt" in told(model["work"][1])
    assert not (repository.parent / "escaped").exists()
    assert [(tree / "a.txt").read_text() for tree in worktrees(repository)] == ["two\n"]


async def test_a_subagent_resumes_in_the_same_sandbox_and_in_no_weaker_one(repository):
    need("bwrap")

    def runtime(model, **place):
        return Runtime(model=model, extensions=[coding(), subagents(), AsksToWrite()], **place)

    async with runtime(Cast(APART, work=[WRITE]), workspace=SandboxWorkspace(repository)) as first:
        session = (await first.run("go")).session
    await session.decide(session.pending[0].id, allow=True)
    async with runtime(Cast(), cwd=repository) as unconfined:
        with pytest.raises(ConfigError, match="started in a restricted workspace"):
            await unconfined.resume(session)
    async with runtime(Cast("done", work=["ok"]), workspace=SandboxWorkspace(repository)) as same:
        assert (await same.resume(session)).text == "done"
    assert (worktrees(repository)[0] / "made.txt").exists()


async def test_a_paused_subagent_resumes_in_its_worktree_and_a_fork_does_not(repository):
    first = Cast(APART, work=[Call("bash", {"command": "touch first"}), WRITE])
    async with runtime_for(first, repository, AsksToWrite(), rewind()) as runtime:
        session = (await runtime.run("go")).session
    fork = await Sessions(session.store).fork(session)
    for branch, script, names in [(fork, [], {"first"}), (session, ["ok"], {"first", "made.txt"})]:
        await branch.decide(branch.pending[0].id, allow=True)
        async with runtime_for(Cast("done", work=script), repository, rewind()) as runtime:
            await runtime.resume(branch)
            await runtime.command("/rewind", session=branch)
        [tree] = worktrees(repository)
        assert {file.name for file in tree.iterdir()} - {".git", ".gitignore", "a.txt"} == names
    assert "that this is a copy of" in results(fork)[0]


@pytest.mark.parametrize("lost", [False, True])
async def test_an_interrupted_subagent_reports_where_its_work_is(repository, lost):
    stuck = Latch()
    model = Cast(background("work", isolation="worktree"), "Started.", work=[WRITE, stuck])
    async with runtime_for(model, repository) as runtime:
        session = (await runtime.run("go")).session
        await stuck.reached.wait()
    [tree] = worktrees(repository)
    async with runtime_for(model := Cast(Reply("Pity.")), repository) as runtime:
        if lost:
            shutil.rmtree(tree)
            await runtime.resume(session, wait_for_subagents=True)
        else:
            await runtime.run("news?", session=session)
    assert str(tree) in told(model["lead"][0])
    assert Path(tree, "made.txt").exists() != lost
    assert not (repository / "made.txt").exists()


async def test_plan_mode_creates_no_worktree(repository):
    model = Cast(APART, "done", work=[Call("read", {"path": "a.txt"}), WRITE, "Finished."])
    async with runtime_for(model, repository, plan_mode()) as runtime:
        session = (await runtime.run("Plan first.")).session
    assert results((await only_child(session)).session)[0] == "one"
    assert {path.name for path in repository.iterdir()} == {".git", ".gitignore", "a.txt"}


async def test_removing_a_link_is_judged_by_its_location_and_not_its_target(repository):
    class Tidy:
        @hookimpl
        async def qi_turn_end(self, ctx):
            if ctx.assignment:
                (repository / "in").symlink_to(Path(ctx.workspace.root, "a.txt"))
                Path(ctx.workspace.root, "out").symlink_to(repository / "a.txt")
                await ctx.workspace.remove("out")
                with pytest.raises(WorkspaceError, match="outside your worktree"):
                    await ctx.workspace.remove("../../in")

    result, _ = await work(repository, plugins=[Tidy()])
    assert ("Finished." in results(result.session)[0], worktrees(repository)) == (True, [])
    assert ((repository / "in").is_symlink(), (repository / "a.txt").exists()) == (True, True)
