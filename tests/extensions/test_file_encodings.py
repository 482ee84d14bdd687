"""The file tools keep a file's encoding, BOM and line ends, or refuse to change it."""

import random

import pytest
from support import use
from support.restarting_host import Host

from qi_core.extensions import coding
from qi_core.testing import Call

WORDS = {
    "utf-8": "café 中文 🙂",
    "cp1252": "café €5 naïve",
    "cp1251": "привет мир",
    "gb18030": "中文 编码 丂",
    "shift_jis": "表示 ソフト",
    "utf-16-le": "café 中文 🙂",
    "utf-16-be": "café 中文 🙂",
    "utf-32-le": "café 🙂",
}


@pytest.mark.parametrize("codec", WORDS)
@pytest.mark.parametrize("tool", ["edit", "write"])
async def test_bytes_outside_the_change_are_the_same_or_the_file_is_untouched(project, codec, tool):
    chance, words = random.Random(f"{codec} {tool}"), WORDS[codec].split()
    for _ in range(15):
        bom = "\ufeff" * (codec.startswith("utf") and chance.random() < 0.5)
        kinds = chance.choice([["\n"], ["\r\n"], ["\n", "\r\n"]])
        lines = [f"{chance.choice(words)} <{number}>" for number in range(chance.randint(1, 4))]
        for _ in range(chance.randrange(4)):
            lines.insert(chance.randint(0, len(lines)), chance.choice(["", "}", "a\rb"]))
        text = "".join(line + chance.choice(kinds) for line in [WORDS[codec], *lines])
        before = (text := bom + text + chance.choice(["", "no end"])).encode(codec)
        (file := project / "f").write_bytes(before)

        is_named = chance.random() < 0.6
        options = {"path": "f", "encoding": codec} if is_named else {"path": "f"}
        host, new = Host(project, coding), chance.choice(["<plain>", *words])
        shown = (await host.call("read", **options)).partition("\n\n[This file is not")[0]
        if tool == "edit":
            answer = await host.call("edit", **options, old_text="<0>", new_text=new)
        else:
            answer = await host.call("write", **options, content=shown.replace("<0>", new))

        is_done = answer.startswith(("Edited", "Wrote"))
        assert is_done or not (is_named or codec == "utf-8"), answer
        assert file.read_bytes() == (text.replace("<0>", new).encode(codec) if is_done else before)


@pytest.mark.parametrize(
    ("before", "content", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\n", "a\nnew\nb\n", b"\xef\xbb\xbfa\r\nnew\r\nb\r\n"),
        (b"\xef\xbb\xbfa\r\n", "\ufeffb\r\nc", b"\xef\xbb\xbfb\r\nc\r\n"),
        (b"a\r\nb\nc\r\nd\ne\r\n", "0\na\nb\nC\nd\nE\nf", b"0\r\na\r\nb\nC\r\nd\nE\r\nf\r\n"),
        (b"a\r\r\nb\r\n", "a\r\nc", b"a\r\r\nc\r\n"),
        (b"a\r\n", "", b""),
    ],
)
async def test_write_keeps_what_read_hid(project, before, content, after):
    (project / "f").write_bytes(before)
    calls = Call("read", {"path": "f"}), Call("write", {"path": "f", "content": content})
    await Host(project, coding).calls(*calls)
    assert (project / "f").read_bytes() == after


async def test_read_says_that_a_file_is_not_utf8(project):
    (project / "f").write_bytes("plain\ncafé".encode("cp1252"))
    assert "not UTF-8" in (await use(project, "read", path="f", end_line=1))["seen"]
    assert (await use(project, "read", path="f", encoding="Windows-1252"))["seen"] == "plain\ncafé"


@pytest.mark.parametrize(
    ("before", "encoding", "new", "says"),
    [
        ("é x".encode("cp1252"), "utf-8", "è", "is not UTF-8"),
        ("é x".encode("cp1252"), "cp1252", "中", "cannot hold '中'"),
        ("é x".encode(), "cp1252", "è", "is UTF-8"),
        ("x".encode("utf-8-sig"), "cp1252", "è", "BOM of utf-8"),
        ("x".encode("utf-16"), "latin-1", "y", "BOM of utf-16"),
        ("x".encode("utf-16-le"), "utf-8", "y", "binary or UTF-16"),
        ("x".encode("utf-16-le"), "utf-16", "y", "no BOM"),
        ("中文 x".encode("gb18030"), "gb18030", "\ufffd", "over characters"),
        (b"\x95x", "utf-8", "y", "is not UTF-8"),  # one character in Shift JIS
        (b"\xed\x40 \x87\x90 x", "cp932", "y", "would change"),  # cp932 has two codes for each
        (b"x", "hex", "y", "not an encoding"),
        (b"x", "klingon", "y", "not an encoding"),
    ],
)
async def test_change_that_would_damage_the_file_is_refused(project, before, encoding, new, says):
    (project / "f").write_bytes(before)
    edit = await use(project, "edit", path="f", old_text="x", new_text=new, encoding=encoding)
    write = await use(project, "write", path="f", content=new, encoding=encoding)
    assert (says in edit["seen"], says in write["seen"]) == (True, True)
    assert (project / "f").read_bytes() == before


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16"])
async def test_new_file_gets_the_encoding_that_is_named(project, encoding):
    await use(project, "write", path="f", content="café", encoding=encoding)
    await use(project, "edit", path="f", old_text="caf", new_text="th", encoding=encoding)
    assert (project / "f").read_bytes() == "thé".encode(encoding)
