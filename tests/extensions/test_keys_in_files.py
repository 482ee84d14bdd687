"""The file tools mask keys before they cut text, and never store the mark over a key."""

import pytest
from support import everything, need, write
from support.restarting_host import Host

from qi_core import hookimpl
from qi_core.extensions import coding, memory, rewind
from qi_core.testing import Call

KEY = "sk-0123456789abcdefghijklmnop"
BLOCK = "-----BEGIN KEY-----\nQUJDREVGR0hJSktMTU5P\n-----END KEY-----"


class WholeKeys:
    """Recognises a key only if it is whole."""

    mark = "[redacted]"

    @hookimpl
    def qi_mask(self, text):
        return text.replace(KEY, self.mark).replace(BLOCK, f"{self.mark}\n\n")


@pytest.fixture
def host(project, tmp_path):
    return Host(project, coding, rewind, WholeKeys, lambda: memory(tmp_path / "notes"))


async def test_read_of_some_lines_of_a_key(host, project):
    write(project / "f", f"first\n{BLOCK}\nlast\n")
    seen = await host.call("read", path="f", start_line=3)
    assert seen == "\n\nlast\n\n[Lines 3-5 of 5.]"


@pytest.mark.parametrize("ripgrep", [True, False])
async def test_grep_at_either_edge_of_its_window(host, project, monkeypatch, ripgrep):
    need("rg") if ripgrep else monkeypatch.setenv("PATH", str(project))
    gaps = [f"{KEY}{'.' * gap}target" for gap in (80, 90)]
    gaps += [f"target{'.' * gap}{KEY}" for gap in (370, 380, 480)]
    write(project / "f", "".join(f"{'.' * pad}{text}\n" for pad in (0, 2080) for text in gaps))
    seen = await host.call("grep", pattern="target")
    assert (seen.count("target"), KEY[:8] in seen, KEY[-8:] in seen) == (10, False, False)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("mark", ["[redacted]", "***"])
async def test_mark_is_not_stored_over_a_key(host, project, monkeypatch, encoding, mark):
    monkeypatch.setattr(WholeKeys, "mark", mark)
    (project / "f").write_bytes(before := f"é=1\nkey={KEY}\n".encode(encoding))
    options = {"path": "f", "encoding": encoding}
    shown = (await host.call("read", **options)).partition("\n(Keys are shown")[0]
    assert shown == f"é=1\nkey={mark}"
    assert "over a key" in await host.call("write", **options, content=shown.replace("1", "2"))
    assert "over a key" in await host.call("edit", **options, old_text=KEY, new_text=mark)
    assert (project / "f").read_bytes() == before
    await host.call("edit", **options, old_text="é=1", new_text="é=2")
    assert (project / "f").read_bytes() == f"é=2\nkey={KEY}\n".encode(encoding)


@pytest.mark.parametrize(("text", "encoding"), [(BLOCK, "utf-8"), (f"QUJ {KEY}", "utf-16")])
async def test_rewind_stores_no_part_of_a_key(host, project, text, encoding):
    (project / "f").write_bytes(text.encode(encoding))
    changed = text.replace("QUJ", "x", 1)
    await host.call("edit", path="f", old_text=text, new_text=changed, encoding=encoding)
    assert (await everything(host.sessions.store, host.id))["blobs"] == []
    assert "held a key" in (await host.command("/rewind")).text


async def test_note_is_masked_before_it_is_cut_and_its_key_is_not_written_over(host, tmp_path):
    note = write(tmp_path / "notes/deploy.md", f"{'.' * 280}{KEY}\n\n{'.' * 3670}{KEY}")
    turn = await host.run("How do I deploy?")
    assert KEY[:8] not in str(turn.requests[0].messages)
    fields = {"name": "deploy", "description": "How", "type": "user", "content": "[redacted]"}
    assert "over a key" in (await host.calls(Call("memory_write", fields)))[0]
    assert note.read_text().count(KEY) == 2
