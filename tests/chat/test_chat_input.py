"""What a `Chat` gives an editor: completion, the input history, images and searches."""

import pytest
from support import png, write
from support.chat import chatting

from qi_core import Attachment, Prompt
from qi_core.chat import Dialog, Option, join_prompts


async def completions(driver, text):
    """Return the text as it would be after taking each completion."""
    start, options = await driver.chat.complete(text)
    return [text[:start] + option.value for option in options]


async def test_commands_and_their_first_words_are_completed(project):
    async with chatting(project) as driver:
        assert (await completions(driver, "/mod"))[:3] == ["/mode ", "/model ", "/models "]
        assert (await completions(driver, "/hky"))[0] == "/hotkeys "
        assert await completions(driver, "/mode pl") == ["/mode plan "]
        assert await completions(driver, "/sessions ren") == ["/sessions rename "]
        assert await completions(driver, "/thinking med") == ["/thinking medium "]
        assert await completions(driver, "plain words") == []


async def test_paths_are_completed_after_an_at_sign(project):
    for path in ("main/other.py", "src/main.py", "my notes.txt", "vendor/main.c"):
        write(project / path, "")
    async with chatting(project, settings={"fileIndex": {"ignore": ["vendor"]}}) as driver:
        assert await completions(driver, "see @main") == [
            "see @src/main.py ",
            "see @main/other.py ",
        ]
        assert await completions(driver, "@image:notes") == ['@image:"my notes.txt" ']
        assert await completions(driver, "me@main") == []


async def test_the_input_history_outlives_the_chat_and_leaves_out_secrets(project):
    async with chatting(project, *"abcd") as driver:
        for text in ("first", " private", "password=hunter2", "/status", "first"):
            await driver.send(text)
        assert driver.chat.recall() == ["first", "/status"]
    async with chatting(project) as driver:
        assert driver.chat.recall() == ["first", "/status"]
        await driver.send("/history")
        assert driver.view.texts("output") == ["/status\nfirst\n/history"]
        await driver.send("/history clear")
        assert driver.chat.recall() == []


async def test_the_input_history_stays_off_after_a_reload(project):
    async with chatting(project) as driver:
        for text in ("/history off", "/reload", "/status"):
            await driver.send(text)
        assert driver.chat.recall() == ["/history off"]


async def test_a_paste_of_image_paths_becomes_attachments(project):
    (image := project / "a b.png").write_bytes(png(2))
    async with chatting(project) as driver:
        for pasted in (str(image), f"'{image}'", image.as_uri()):
            assert await driver.chat.dropped_images(pasted) == [Attachment("a b.png", png(2))]
        assert await driver.chat.dropped_images(f"see '{image}'") == []


def test_a_joined_draft_cannot_run_as_a_command_with_the_rest_as_arguments():
    assert join_prompts(Prompt("!ls")).text == "!ls"
    assert join_prompts(Prompt("!rm"), Prompt(""), Prompt("all")).text == " !rm\n\nall"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", ["fix the parser", "prepare a release"]),
        ("par", ["fix the parser", "prepare a release"]),
        ("rls", ["prepare a release"]),
        ('"the parser"', ["fix the parser"]),
        ("re:^fix", ["fix the parser"]),
        ("re:(", []),
    ],
)
def test_a_dialog_searches_its_options(query, expected):
    dialog = Dialog(title="", options=[Option("fix the parser"), Option("prepare a release")])
    assert [option.label for option in dialog.matching(query)] == expected
