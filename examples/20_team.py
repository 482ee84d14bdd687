"""Three teammates edit in worktrees of their own, and pass a note round. It needs git, and no key.

Give it a repository and a folder for sessions, kill it, and run it again: the team resumes.
"""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

from qi_core import Request, Runtime, SessionStore
from qi_core.errors import SessionNotFound
from qi_core.extensions import Team, coding, subagents
from qi_core.stores import JsonlStore
from qi_core.testing import Call, ScriptedModel

NEXT = {"api": "ui", "ui": "docs", "docs": "api"}


def play(request: Request) -> Call | str:
    """Stand in for a model: make the first call of the role that has not worked yet."""
    heard = "\n".join(str(message["content"]) for message in request.messages)
    if me := next((name for name in NEXT if f"You are {name}," in heard), None):
        calls = {f"to {me}.txt": Call("write", {"path": f"{me}.txt", "content": "Mine."})}
        if "All are here." in heard:
            calls["Sent to"] = Call("send_message", {"to": NEXT[me], "message": f"Hi from {me}."})
        if "Hi from" in heard:
            note = heard[heard.index("Hi from") :].partition("\n")[0]
            calls["to note.txt"] = Call("write", {"path": "note.txt", "content": note})
    else:
        # After a kill, the team may be there although its result was never stored.
        formed = "site is active" if "site is active" in heard else "You lead"
        calls = {formed: Call("team_create", {"team_name": "site"})}
        for name in NEXT:
            task = {"prompt": f"Write {name}.txt.", "description": name, "isolation": "worktree"}
            member = {"name": name, "team_name": "site", "run_in_background": True}
            calls[f"{name} is at work"] = Call("agent", task | member)
        calls["Sent to"] = Call("send_message", {"to": "*", "message": "All are here."})
    return next((call for proof, call in calls.items() if proof not in heard), "Done for now.")


async def main(repository: str, store: SessionStore) -> None:
    plugins, model = [coding(), subagents(teams=True)], ScriptedModel(*[play] * 200)
    async with Runtime(model=model, cwd=repository, extensions=plugins, store=store) as runtime:
        try:
            session = await runtime.sessions.open("lead")
        except SessionNotFound:
            session = runtime.sessions.reserve(id="lead")
            await runtime.run("Build the site.", session=session, wait_for_subagents=True)
        else:
            await runtime.resume(session, wait_for_subagents=True)
        for name, member in (await Team(runtime.subagents(session)).members()).items():
            folder = Path(member.session.state("qi_core.worktree")["path"])
            files = sorted(file.name for file in folder.glob("*.txt"))
            print(f"{name} has {' and '.join(files)}: {(folder / 'note.txt').read_text()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        repository, sessions = sys.argv[1:] or (f"{scratch}/site", f"{scratch}/sessions")
        if not sys.argv[1:]:
            git = ["git", "-C", repository, "-c", "user.name=qi", "-c", "user.email=qi@example.com"]
            subprocess.run(["git", "init", "-q", repository], check=True)
            subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
        asyncio.run(main(repository, JsonlStore(sessions)))
