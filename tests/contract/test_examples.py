"""Every example runs, as a user would run it."""

import subprocess
import sys

import pytest
from support import ROOT, need
from support.provider import anthropic, anthropic_text, calls, says

pytestmark = pytest.mark.slow

# For each example: the provider's replies, text in the last request, and the expected output.
CASES = {
    "01_offline": (
        [],
        "",
        "I wrote answer.sh, and it printed 42.\ncompleted: 3 steps, 2 tool calls",
    ),
    "02_real_model": ([anthropic(anthropic_text("Nothing yet."))], "grep", "Nothing yet."),
    "03_streaming": ([calls("ls"), says("Empty.")], "empty folder", "[ls]\nEmpty.\n[completed]"),
    "04_tools": ([calls("ticket", number=41), says("Rows.")], "drops the last row", "Rows."),
    "05_sessions": ([], "", "So far: soup, cake\nSo far: soup, fruit\nBoth are kept: 2 branches."),
    "06_plugin": (
        [],
        "",
        "write: Denied: setup.py is not under docs/.\nwrite: Wrote 8 bytes to docs/intro.md.",
    ),
    "07_store": ([], "", "DocumentStore keeps the contract."),
    "08_long_run": ([], "", "Room was made by: clear, summary.\n100 results are in the session."),
    "09_approval": (
        [],
        "",
        "paused: refund, clarify\nRefunding $20.00 on order 41.\n"
        "completed: The refund is on its way.",
    ),
    "10_policy": (
        [],
        "",
        "asked about: echo hello && touch notes\nhello\nDenied: Leave the files alone.\n"
        "Denied: the rule bash(rm) forbids this. Do not work around it.",
    ),
    "11_crash": (
        [],
        "",
        "Deploying.\nI was told: This call was interrupted, outcome unknown: it may have run in "
        "part or in full. Check before you repeat it.",
    ),
    "21_chat": (
        [],
        "",
        "User: Paint the shed.\nThe model asks: Which colour?\nclarify: Blue.\n"
        "Assistant: Blue it is.",
    ),
    "12_steering": (
        [],
        "",
        "You said: No, use spaces.\nYou said: Now add a test.\nNot sent: Then publish it.",
    ),
    "13_budget": (
        [],
        "",
        "limit at $0.06: The turn has used up its budget of $0.05. Raise that to go on.\n"
        "completed at $0.18: All read.",
    ),
    "14_typed_output": ([], "", "reject ['There are no tests.']\nNone"),
    "15_sync": ([], "", "[2, 3, 5]\nSeven comes next."),
    "18_mcp": ([], "", "A marathon is 26.2 miles."),
    "19_plan_and_rewind": (
        [],
        "",
        "paused: Write a greeting to hello.txt.\nHello.\nUndone: hello.txt",
    ),
    "16_replay": (
        [calls("ls"), says("Yes.")],
        "empty folder",
        "Yes.\nYes.\n-Is it empty?\n+Is it full?",
    ),
    "20_team": (
        [],
        "",
        "api has api.txt and note.txt: Hi from docs.\nui has note.txt and ui.txt: Hi from api.\n"
        "docs has docs.txt and note.txt: Hi from ui.",
    ),
    "22_workers": ([], "", "paused\nOrder 41 of Acme is refunded.\nDone."),
    "23_evals": (
        [],
        "",
        'looks-it-up passed\nnames-the-feature failed: final.contains: it lacks "export"',
    ),
    "17_sandbox": ([], "", "touch notes.txt: done\ntouch ../notes.txt: refused"),
}


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.stem)
def test_example_prints_what_is_expected(file, endpoint, project, monkeypatch, request):
    replies, sent, printed = CASES[file.stem]
    if "sandbox" in file.stem:
        need("bwrap")
    if "workers" in file.stem:
        monkeypatch.setenv("QI_SESSION_STORE", request.getfixturevalue("dsn"))
    endpoint.will(*replies)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key")
    monkeypatch.setenv("ANTHROPIC_API_BASE", endpoint.url)
    done = subprocess.run([sys.executable, file], cwd=project, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, printed + "\n", "")
    assert len(endpoint.requests) == len(replies)
    assert not replies or sent in str(endpoint.last.body)
