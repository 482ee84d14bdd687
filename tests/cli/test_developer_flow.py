"""From a plan to a rewind, with each command in a new process."""

import json
import shlex
import sys

from support import write
from support.provider import calls, says

BROKEN = "def add(a, b):\r\n    return a - b\r\n"
TEST = "from calc import add\n\ndef test_add():\n    assert add(1, 2) == 3\n"
PYTEST = f"{shlex.quote(sys.executable)} -B -m pytest -q -p no:cacheprovider"


def test_plan_approve_edit_test_and_rewind(qi, endpoint, project):
    calc = write(project / "calc.py", BROKEN)
    write(project / "test_calc.py", TEST)
    fix = calls("edit", path="calc.py", old_text="a - b", new_text="a + b")

    endpoint.will(
        fix,
        calls("code_search", query="adding"),
        calls("plan_write", content="Add, where it subtracts."),
        calls("exit_plan_mode"),
    )
    planned = qi("-p", "--plan", "Why does @test_calc.py fail?")
    assert (planned.returncode, planned.stdout) == (3, b"Add, where it subtracts.\n")
    assert "add(1, 2) == 3" in str(endpoint.requests[0].body)
    assert calc.read_bytes() == BROKEN.encode()

    endpoint.will(
        calls("task_create", subject="Fix add"),
        calls("task_create", subject="Run the tests"),
        calls("task_update", id=2, addBlockedBy=[1]),
        fix,
        calls("write", path="docs/changes.md", content="add adds."),
        calls("task_update", id=1, status="completed"),
        calls("bash", command=PYTEST, background=True),
        calls("job_status", id=1, wait=120),
        calls("task_update", id=2, status="completed"),
        says("Fixed."),
    )
    assert qi("-c", "-p", "/approve-plan").stdout == b"Fixed.\n"
    seen = [
        message["content"]
        for message in endpoint.last.body["messages"]
        if message["role"] == "tool"
    ]
    assert "Now ready: #2" in seen[-4]
    assert ("completed, exit=0" in seen[-2], "1 passed" in seen[-2]) == (True, True)
    tasks = json.loads(qi("-c", "--mode", "json", "/tasks").stdout)["data"]
    assert [task["status"] for task in tasks] == ["completed"] * 2

    assert b"+++ b/docs/changes.md\n" in qi("-c", "-p", "/diff").stdout
    assert qi("-c", "-p", "/rewind").stdout.decode().splitlines() == [
        "Put back calc.py",
        "Removed docs/changes.md",
        "Not recorded: what background jobs changed.",
    ]
    assert calc.read_bytes() == BROKEN.encode()
    assert sorted(path.name for path in project.iterdir()) == ["calc.py", "test_calc.py"]
