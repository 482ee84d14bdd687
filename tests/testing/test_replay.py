"""A recorded run replays offline, and says how a request has come to differ."""

import json

import pytest
from support import png, said
from support.provider import calls, chunk, openai, refusal, says

from qi_core import Attachment, Prompt, Retry, Runtime, hookimpl, tool
from qi_core.errors import ConfigError, ModelError
from qi_core.extensions import coding, environment, subagents
from qi_core.models import ChatCompletions, Price
from qi_core.testing import Call, RecordingModel, ReplayModel, ScriptedModel

KEY = "sk-0123456789abcdefghijklmn"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "recordings" / "run.jsonl"


async def run(model, project, prompt="go", extensions=(), **options):
    plugins = [coding(), environment(), *extensions]
    retry = Retry(base_delay=0.001)
    async with Runtime(
        model=model, cwd=project, extensions=plugins, retry=retry, **options
    ) as runtime:
        return await runtime.run(prompt)


@pytest.fixture
def record(provider, project, file):
    async def record(*replies, **options):
        provider.will(*replies)
        price = Price(input=1, output=2)
        real = ChatCompletions("m", base_url=provider.url, api_key=KEY, price=price)
        model = RecordingModel(real, file, placeholders={"cwd": project})
        try:
            return await run(model, project, **options)
        finally:
            await model.aclose()

    return record


@pytest.fixture
def replay(file, tmp_path):
    """Replay the recording in another folder."""
    (tmp_path / "other").mkdir()

    async def replay(ignore=(), **options):
        model = ReplayModel(file, placeholders={"cwd": tmp_path / "other"}, ignore=ignore)
        result = await run(model, tmp_path / "other", **options)
        assert model.unused == 0
        return result

    return replay


async def test_a_replay_runs_the_tools_and_gives_the_same_result(record, replay, project, tmp_path):
    answer = says("Wrote 看.", usage={"prompt_tokens": 30, "completion_tokens": 4})
    write = calls("write", path=f"{project}/a.txt", content="hello")
    recorded = await record(refusal(503, "Busy."), write, calls("bash", command="pwd"), answer)
    replayed = await replay()
    assert (replayed.text, replayed.usage) == (recorded.text, recorded.usage)
    assert said(replayed.session) == said(recorded.session)
    assert (tmp_path / "other" / "a.txt").read_text() == "hello"


async def test_no_key_is_recorded(record, replay, file, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", token := "tok-9876543210zyxwvutsrqp")
    prompt = f"Is {token} the token?"
    await record(openai(chunk(content=f"No, {KEY[:9]}"), chunk(content=KEY[9:])), prompt=prompt)
    assert [secret for secret in (KEY[9:], token, "127.0.0.1") if secret in file.read_text()] == []
    monkeypatch.delenv("DEPLOY_TOKEN")
    assert (await replay(prompt=prompt)).text == "No, [redacted]"


@pytest.mark.parametrize(
    ("change", "lines"),
    [
        ({"prompt": "stop"}, ["-go", "+stop"]),
        ({"instructions": "Be brief."}, ["+Be brief."]),
        ({"exclude_tools": ["grep"]}, ['- "name": "grep",']),
        ({"thinking": "high"}, ["+[thinking] high"]),
    ],
)
async def test_a_request_that_differs_gets_a_diff(record, replay, change, lines):
    await record(says("ok"))
    with pytest.raises(ModelError, match="differs from number 1") as caught:
        await replay(**change)
    assert set(lines) <= set(str(caught.value).splitlines())


async def test_the_diff_shows_the_change_in_a_long_line_and_beside_a_key(record, replay):
    await record(says("ok"), prompt=f"{KEY}\n{'word ' * 999}old")
    with pytest.raises(ModelError) as caught:
        await replay(prompt=f"{KEY}\n{'word ' * 999}new")
    changed = [line for line in str(caught.value).splitlines()[3:] if line[0] in "+-"]
    assert [line[0] + line[-3:] for line in changed] == ["-old", "+new"]


async def test_the_date_and_what_is_ignored_may_differ(record, replay, file):
    await record(says("ok"), prompt="Run 17")
    header, exchange = map(json.loads, file.read_text().splitlines())
    [facts] = [
        message
        for message in exchange["request"]["messages"]
        if 'name="date"' in message["content"]
    ]
    facts["content"] = facts["content"].replace("20", "19", 1)
    file.write_text(f"\ufeff{json.dumps(header)}\r\n\r\n{json.dumps(exchange)}\r\n", newline="")
    assert (await replay(prompt="Run 18", ignore=[r"Run \d+"])).text == "ok"


async def test_a_request_too_many_is_an_error(record, replay):
    class More:
        @hookimpl
        def qi_turn_end(self):
            return "More."

    await record(says("ok"))
    with pytest.raises(ModelError, match="has been used"):
        await replay(extensions=[More()])


async def test_a_failure_replays_as_itself(record, replay):
    with pytest.raises(ModelError) as recorded:
        await record(refusal(401, f"Bad key {KEY}."))
    with pytest.raises(ModelError) as replayed:
        await replay()
    assert (type(replayed.value), replayed.value.status) == (type(recorded.value), 401)


@pytest.mark.parametrize("content", [None, "", "[]", '{"type": "session"}', "\udcff"])
def test_a_file_that_is_not_a_recording_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "file").write_text(content, errors="surrogateescape")
    with pytest.raises(ConfigError, match="Record it"):
        ReplayModel(tmp_path / "file")


async def test_prompt_with_an_image_is_replayed(file, project):
    prompt = Prompt("What is this?", attachments=[Attachment("shot", png(4))])
    await run(RecordingModel(ScriptedModel("Red.", vision=True), file), project, prompt)
    assert (await run(ReplayModel(file), project, prompt)).text == "Red."
    with pytest.raises(ModelError):
        await run(ReplayModel(file), project, Prompt(prompt.text))


@pytest.mark.parametrize("report", ["Found it.", "word " * 2000], ids=["whole", "previewed"])
async def test_the_report_of_a_subagent_is_replayed(file, project, report):
    dig = Call("agent", {"prompt": "Dig", "description": "dig"})
    recorder = RecordingModel(ScriptedModel(dig, report, "Done."), file)
    await run(recorder, project, extensions=[subagents()])
    assert (await run(ReplayModel(file), project, extensions=[subagents()])).text == "Done."


async def test_a_recording_whose_schemas_spell_out_null_still_replays(record, project, file):
    @tool
    def search(limit: int | None = None): ...

    await record(says("Found."), tools=[search])
    plain = '"limit":{"type":"integer"}'
    spelt_out = '"limit":{"anyOf":[{"type":"integer"},{"type":"null"}],"default":null}'
    assert plain in file.read_text()
    file.write_text(file.read_text().replace(plain, spelt_out))
    assert (
        await run(ReplayModel(file, placeholders={"cwd": project}), project, tools=[search])
    ).text == "Found."
