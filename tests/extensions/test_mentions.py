"""Files and images that go with a prompt."""

import base64
import io
import json
from functools import partial

import PIL.Image
import pytest
from support import as_on_windows, assert_valid, last_prompt, loaded, png, said, told, write
from support.provider import says
from support.restarting_host import Host

from qi_core import Attachment, Limits, Prompt, Runtime, hookimpl
from qi_core.errors import InvalidInput, LimitExceeded
from qi_core.extensions import coding, mentions, permissions
from qi_core.testing import Call, ScriptedModel

LINES = "".join(f"line {n}\n" for n in range(1, 101))


@pytest.fixture
def host(project):
    write(project / "src/a.py", LINES)
    write(project / "my notes.md", "first\nsecond\n")
    write(project / "说明.md", "中文\n")
    (project / "shot.png").write_bytes(png(4))
    return Host(project, mentions)


async def sent(host, prompt, **model_options):
    """Return what the model got for the prompt, less the prompt itself; and the notices."""
    turn = await host.run(prompt, **model_options)
    content = turn.requests[0].messages[-1]["content"]
    return content.removeprefix(prompt) if isinstance(content, str) else content, turn.notices


def images(request):
    blocks = [
        b
        for message in request.messages
        if isinstance(message["content"], list)
        for b in message["content"]
    ]
    urls = [block["image_url"]["url"] for block in blocks if block["type"] == "image_url"]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


@pytest.mark.parametrize(
    ("prompt", "name", "text"),
    [
        ("Read @src/a.py.", "src/a.py", LINES.strip()),
        ("(see @src/a.py:7)", "src/a.py:7", "line 7"),
        ("@src/a.py:99-200, twice: @src/a.py:99-200", "src/a.py:99-100", "line 99\nline 100"),
        (r"@src/a.py:#e\s10{2}", "src/a.py:95-100", LINES[LINES.index("line 95") :].strip()),
        ('@"my notes.md":2?', "my notes.md:2", "second"),
        ("@“my notes.md”:2", "my notes.md:2", "second"),
        ("@src/a.py#L2-L3", "src/a.py:2-3", "line 2\nline 3"),
        ("@src/a.py:2:5", "src/a.py:2", "line 2"),
        ("请看@说明.md，好吗", "说明.md", "中文"),
        ("@src/a.py:3里有什么", "src/a.py:3", "line 3"),
    ],
)
async def test_each_form_of_mention_attaches_what_it_selects(host, prompt, name, text):
    assert await sent(host, prompt) == (
        f'\n\n<attachment name="{name}">\n{text}\n</attachment>',
        [],
    )
    assert said(await host.session())[0] == prompt


@pytest.mark.parametrize(
    "prompt",
    [
        "Write to me@src/a.py or ann@example.com",
        "@property\ndef x(): ...\n@app.route('/a')\n@pytest.mark.slow",
        "Thanks @ann, use `@src/a.py` or @types/node",
        "```\n@src/a.py\n```",
        "@ @@ a @ b",
    ],
)
async def test_other_uses_of_the_at_sign_stay_text(host, prompt):
    assert await sent(host, prompt) == ("", [])


@pytest.mark.parametrize(
    ("prompt", "why"),
    [
        ("@src/absent.py", "absent.py"),
        ("@../outside.txt", "outside"),
        ("@link.txt", "outside"),
        ("@data.bin", "binary"),
        ("@src/", "folder"),
        ("@src/a.py:3-", "a.py:3-"),
        ("@src/a.py:101", "it has 100"),
        ("@src/a.py:5-2", "no such lines"),
        ("@src/a.py:#absent", "no match"),
        ("@src/a.py:#[", "cannot be searched"),
    ],
)
async def test_what_cannot_be_attached_is_named(host, project, prompt, why):
    (project / "link.txt").symlink_to(write(project.parent / "outside.txt", "secret"))
    (project / "data.bin").write_bytes(b"\0\1")
    text, [notice] = await sent(host, prompt)
    assert (text, why in notice) == ("", True), notice


@pytest.mark.parametrize("between", ["和", "、", "，然后", ","])
async def test_mentions_need_no_space_between_them(host, between):
    text, notices = await sent(host, f"对比@说明.md{between}@src/a.py:2")
    assert ("中文" in text, "line 2" in text, notices) == (True, True, [])


async def test_mention_may_hold_an_at_sign_or_have_text_after_its_quote(host, project):
    write(project / "图标@2x.txt", "icon")
    text, _ = await sent(host, '@图标@2x.txt @"my notes.md"#intro @"说明.md"(@src/a.py:2)')
    assert all(fragment in text for fragment in ("icon", "second", "中文", "line 2"))


async def test_file_in_another_encoding_gets_a_notice(host, project):
    (project / "old.txt").write_bytes("中文".encode("gbk"))
    assert "not all UTF-8" in (await sent(host, "@old.txt"))[1][0]


async def test_absolute_path_outside_the_workspace_needs_allow_absolute(host, project):
    outside = write(project.parent / "outside.txt", "secret")
    assert "line 1" in (await sent(host, f"@{project}/src/a.py:1"))[0]
    assert (await sent(host, f"@{outside}"))[0] == ""
    host = Host(project, partial(mentions, allow_absolute=True))
    assert "secret" in (await sent(host, f"@{outside}"))[0]
    assert (await sent(host, "@../outside.txt"))[0] == ""


async def test_attachments_are_cut_at_the_byte_limits(project):
    for name in "abcde":
        write(project / f"{name}.txt", "汉" * 20_000)
    text, notices = await sent(Host(project, mentions), "@a.txt @b.txt @c.txt @d.txt @e.txt")
    assert 199_000 < text.count("汉") * 3 <= 200_000
    assert "50,000 bytes for a mention" in notices[0]
    assert "e.txt is left out, at the limit of 200,000" in notices[-1]


async def test_file_saved_on_windows_gives_the_same(host, project):
    clean = await sent(host, "@src/a.py:1-2")
    as_on_windows(project / "src/a.py")
    assert await sent(host, "@src/a.py:1-2") == clean


async def test_rewrite_by_a_hook_comes_first(host, project):
    class Rewrite:
        @hookimpl(trylast=True)
        def qi_input(self):
            return "@说明.md"

    text, _ = await sent(Host(project, mentions, Rewrite), "@src/a.py")
    assert ("中文" in text, "line 1" in text) == (True, False)


async def test_steering_message_has_mentions_too(host, project):
    model = ScriptedModel("a", "b")
    async with Runtime(model=model, cwd=project, extensions=[mentions()]).stream("go") as run:
        run.steer(Prompt("and @说明.md", attachments=[Attachment("given", "SPEC")]))
        await run.result()
    assert ("中文" in told(model.requests[-1]), "SPEC" in told(model.requests[-1])) == (True, True)


async def test_summariser_reads_what_was_attached(host):
    await host.run("@src/a.py")
    await host.run("more")
    assert "line 100" in await host.compact()


@pytest.mark.parametrize(
    "policy", [{"ask": ["read(src/**)"]}, {"default": "deny"}, {"allow": ["read(docs/**)"]}]
)
async def test_file_that_read_could_not_show_without_approval_is_left_out(host, project, policy):
    text, [notice] = await sent(
        Host(project, mentions, partial(permissions, **policy)), "@src/a.py"
    )
    assert (text, "is not attached" in notice) == ("", True)


async def test_policy_and_masking_apply(host, project, monkeypatch):
    denying = Host(project, mentions, partial(permissions, deny=["read(src/**)"]))
    text, [notice] = await sent(denying, "@./src/../src/a.py")
    assert (text, "read(src/**) forbids" in notice) == ("", True)
    monkeypatch.setenv("SOME_TOKEN", key := "tok-1234567890abcdef")
    write(project / "keys.txt", f"use {key}")
    assert "use [redacted]" in told((await loaded(project, prompt="@keys.txt")).requests[0])
    write(project / "keys.txt", f"{'.' * 49_982}{key}")  # the limit falls inside the key
    assert key[:8] not in told((await loaded(project, prompt="@keys.txt")).requests[0])


async def test_what_was_sent_stays_after_a_change_a_restart_and_a_fork(host, project, store):
    host = Host(project, mentions, store=store)
    prompt = Prompt("@说明.md @image:shot.png", attachments=[Attachment("given", png(5))])
    [first] = (await host.run(prompt, vision=True)).requests
    assert images(first) == [png(5), png(4)]
    write(project / "说明.md", "changed")
    (project / "shot.png").unlink()
    [later] = (await (host := await host.fork()).run("more", vision=True)).requests
    assert later.messages[: len(first.messages)] == first.messages
    stored = json.dumps((await store.read(host.id)).entries)
    assert base64.b64encode(png(4)).decode()[:30] not in stored


async def test_model_without_vision_gets_a_note_and_a_later_one_the_image(host):
    text, [notice] = await sent(host, "@shot.png")
    assert ("cannot see" in text, "cannot see" in notice) == (True, True)
    assert images((await host.run("and now?", vision=True)).requests[0]) == [png(4)]


async def test_read_shows_an_image(host, project):
    turn = await Host(project, coding).run(
        "go", Call("read", {"path": "shot.png"}), "", vision=True
    )
    assert images(turn.requests[1]) == [png(4)]


async def read_with_vision(project, name, data):
    """Return the request that follows the reading of such a file."""
    (project / name).write_bytes(data)
    turn = await Host(project, coding).run("go", Call("read", {"path": name}), "", vision=True)
    return turn.requests[1]


def encoded(format, size=(4, 4), mode="RGB"):
    PIL.Image.new(mode, size).save(file := io.BytesIO(), format)
    return file.getvalue()


async def test_image_is_sent_as_what_its_bytes_are(project):
    request = await read_with_vision(project, "a.png", jpeg := encoded("JPEG"))
    assert (images(request), "data:image/jpeg;" in told(request)) == ([jpeg], True)


@pytest.mark.parametrize(
    ("name", "make", "why"),
    [
        ("text.png", lambda: b"plain text", "not a whole PNG"),
        ("cut.png", lambda: png(100)[:60], "not a whole PNG"),
        ("heavy.png", lambda: png(4) + bytes(10_000_000), "10,000,000 bytes"),
        ("vast.png", lambda: encoded("PNG", (8000, 7000), "1"), "50,000,000 pixels"),
        ("image.txt", lambda: png(4), "binary"),
    ],
)
async def test_image_that_is_misnamed_cut_off_or_too_large_is_not_sent(project, name, make, why):
    request = await read_with_vision(project, name, make())
    assert_valid(request.messages)
    assert (images(request), why in told(request)) == ([], True)


@pytest.mark.parametrize("lost", [1, 12, 14, 18, 20])
async def test_png_cut_off_near_its_end_is_not_sent_as_it_is(project, lost):
    [data] = images(await read_with_vision(project, "a.png", png(100)[:-lost]))
    assert PIL.Image.open(io.BytesIO(data)).format == "JPEG"


async def test_bad_or_surplus_image_is_left_out(host, project):
    (project / "cut.png").write_bytes(png(100)[:60])
    for number in range(5):
        (project / f"{number}.png").write_bytes(png(number + 1))
    turn = await host.run("@cut.png @0.png @1.png @2.png @3.png @4.png", vision=True)
    assert len(images(turn.requests[0])) == 4
    assert ("not a whole PNG" in turn.notices[0], "at most 4" in turn.notices[1]) == (True, True)


async def test_bad_attachment_of_the_host_is_an_error_and_stores_nothing(project):
    host = Host(project, limits=Limits(prompt_bytes=100))
    with pytest.raises(InvalidInput, match="The image x cannot be sent"):
        await host.run(Prompt("go", attachments=[Attachment("x", b"no image")]))
    with pytest.raises(InvalidInput, match="list of Attachment"):
        await host.run(Prompt("go", attachments=[png(4)]))
    with pytest.raises(LimitExceeded, match="prompt_bytes"):
        await host.run(Prompt("go", attachments=[Attachment("x", "x" * 100)]))
    assert said(await host.session()) == []


def test_qi_command_attaches_mentioned_files(host, qi, provider, configure):
    acme = {"baseUrl": provider.url, "models": [{"id": "m", "input": ["text", "image"]}]}
    configure(models={"providers": {"acme": acme}})
    provider.will(says("ok"))
    done = qi("-p", "--model", "acme/m", "@src/a.py:2 @shot.png @absent.py")
    text, image = last_prompt(provider)
    assert ("line 2" in text["text"], image["type"]) == (True, "image_url")
    assert b"@absent.py is not attached" in done.stderr


def test_piped_text_attaches_files_only_if_it_is_the_whole_prompt(host, qi, endpoint):
    endpoint.answer = lambda body: says("ok")
    done = qi(
        "-p", "Compare screenshot.png with @src/a.py:2", input=b"see @src/a.py:2 and @shot.png"
    )
    assert ("line 2" in str(endpoint.last.body), b"only the piped" in done.stderr) == (True, True)
    assert 'name="shot.png"' not in str(endpoint.last.body)
    qi("-p", input=b"Explain @src/a.py:3")
    assert "line 3" in str(endpoint.last.body)
