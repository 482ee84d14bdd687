"""The built-in tools take other coding agents' argument names, and their schemas stay small."""

import json

import pytest
from support import tool_entries, use, write

from qi_core import hookimpl, load_runtime
from qi_core.extensions import coding, permissions, tasks
from qi_core.testing import Call, ScriptedModel

READ = {"path": "f", "start_line": 2, "end_line": 3}
EDIT = {"path": "f", "old_text": "two", "new_text": "2"}
ALL = {**EDIT, "replace_all": True}


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("read", {"file_path": "f", "offset": 2, "limit": 2}, READ),
        ("read", {"filePath": "f", "offset": "2", "limit": 2.0}, READ),
        ("read", {"path": "f", "start_line": 2, "limit": 2, "offset": None}, READ),
        ("read", {"path": "f", "offset": 0, "file_path": "f"}, {"path": "f", "start_line": 1}),
        ("read", {"path": "f", "limit": 1}, {"path": "f", "end_line": 1}),
        ("write", {"file_path": "g", "content": ""}, {"path": "g", "content": ""}),
        ("edit", {"file_path": "f", "old_string": "two", "new_string": "2"}, EDIT),
        ("edit", {"filePath": "f", "oldString": "two", "newString": "2", "replaceAll": True}, ALL),
        ("edit", {"path": "f", "edits": [{"oldText": "two", "newText": "2"}]}, EDIT),
        ("edit", {"path": "f", "edits": '[{"oldText": "two", "newText": "2"}]'}, EDIT),
        ("ls", {"dir_path": ".", "limit": 9}, {"path": "."}),
        ("find", {"pattern": "*", "limit": 9}, {"pattern": "*"}),
        (
            "grep",
            {"pattern": "t", "-i": True, "-n": True, "-A": 1, "-B": 2, "-C": 3, "head_limit": 4},
            {
                "pattern": "t",
                "ignore_case": True,
                "after": 1,
                "before": 2,
                "context": 3,
                "max_count": 4,
            },
        ),
        (
            "grep",
            {"pattern": "t", "output_mode": "files_with_matches", "type": "py", "multiline": False},
            {"pattern": "t", "files_only": True, "glob": "*.{py,pyi}"},
        ),
        (
            "grep",
            {"pattern": "t", "include": "f", "ignoreCase": True, "limit": 1},
            {"pattern": "t", "glob": "f", "ignore_case": True, "max_count": 1},
        ),
        (
            "bash",
            {
                "command": "true",
                "description": "Try",
                "timeout": 60_000,
                "run_in_background": False,
            },
            {"command": "true", "timeout": 60, "background": False},
        ),
        ("bash", {"command": "true", "timeout": 3600}, {"command": "true", "timeout": 3600}),
        (
            "bash",
            {"command": ["bash", "-lc", "echo a | cat"], "workdir": ".", "timeout_ms": 9500},
            {"command": "echo a | cat", "cwd": ".", "timeout": 9.5},
        ),
        ("bash", {"cmd": ["echo", "$a b"], "yield_time_ms": 9}, {"command": "echo '$a b'"}),
        ("bash", {"command": '["a"] || true'}, {"command": '["a"] || true'}),
    ],
)
async def test_hooks_guards_and_the_log_see_our_names(project, name, theirs, ours):
    seen = []

    class Watcher:
        @hookimpl
        def qi_tool_arguments(self, call):
            seen.append(call.arguments)

        @hookimpl
        def qi_check_tool(self, call):
            seen.append(call.arguments)

    write(project / "f", "one\ntwo\nthree\nfour\n")
    [entry] = await tool_entries(Call(name, theirs), cwd=project, extensions=[coding(), Watcher()])
    assert (entry["error"], entry["args"], seen) == (None, ours, [ours, ours])


@pytest.mark.parametrize(
    ("name", "arguments", "says"),
    [
        ("write", {"path": "a", "file_path": "b", "content": ""}, "path is given twice"),
        ("read", {"path": "f", "limit": -1}, "limit must be a whole number"),
        ("read", {"file": "f"}, "read takes: path (required), start_line, end_line"),
        ("edit", {"path": "f", "edits": []}, "edits must be a list of objects"),
        ("grep", {"pattern": "a", "multiline": True}, "multiline: Unexpected"),
        ("grep", {"pattern": "a", "output_mode": "count"}, "To count, use a command"),
    ],
)
async def test_what_cannot_be_translated_is_refused_with_the_reason(project, name, arguments, says):
    entry = await use(project, name, **arguments)
    assert (entry["error"], says in entry["seen"]) == ("invalid_arguments", True)


@pytest.mark.parametrize(
    ("last", "says", "after"),
    [
        ("3", "Edited f at line 2, line 4.", "one\n2\nand\n3\n"),
        ("secret", "Denied: the rule edit.new_text(*secret*)", "one\ntwo\nthree\n"),
        ("three", "Edit 2 failed, so none was made.", "one\ntwo\nthree\n"),
    ],
)
async def test_a_list_of_edits_is_all_or_nothing_and_each_is_guarded(project, last, says, after):
    write(project / "f", "one\ntwo\nthree\n")
    edits = [
        {"oldText": "one\ntwo", "newText": "one\n2\nand"},
        {"oldText": "three", "newText": last},
    ]
    plugins = [coding(), permissions(deny=["edit.new_text(*secret*)"])]
    call = Call("edit", {"path": "f", "edits": edits})
    [entry] = await tool_entries(call, cwd=project, extensions=plugins)
    assert (entry["seen"][: len(says)], (project / "f").read_text()) == (says, after)


async def test_another_name_is_no_way_around_a_rule(project):
    calls = Call("write", {"filePath": ".env", "content": ""}), Call("bash", {"cmd": ["rm", "a"]})
    plugins = [coding(), permissions(deny=["write(.env)", "bash(rm)"])]
    entries = await tool_entries(*calls, cwd=project, extensions=plugins)
    assert [entry["error"] for entry in entries] == ["denied", "denied"]


async def test_tasks_and_jobs_take_the_other_names_of_their_ids(project):
    entries = await tool_entries(
        Call("task_create", {"subject": "Test"}),
        Call("task_update", {"taskId": "1", "status": "in_progress"}),
        Call("bash", {"command": "sleep 60", "run_in_background": True}),
        Call("job_tail", {"job_id": 1, "lines": 3}),
        Call("job_kill", {"task_id": "1"}),
        cwd=project,
        extensions=[coding(), tasks()],
    )
    assert [entry["error"] for entry in entries] == [None] * 5


@pytest.mark.parametrize("name", ["claude-sonnet-5-6", "gpt-5"])
async def test_the_default_tools_are_no_larger_than_those_of_the_first_release(project, name):
    model = ScriptedModel("hi", name=name)
    async with load_runtime(cwd=project, model=model, auto_title=False) as runtime:
        await runtime.run("go")
    schemas = json.dumps(model.requests[0].tools, separators=(",", ":"))
    assert len(schemas) <= 9164 + 24
    assert not [
        noise
        for noise in ('"null"', ":null", "file_path", "more_edits", "$defs")
        if noise in schemas
    ]
