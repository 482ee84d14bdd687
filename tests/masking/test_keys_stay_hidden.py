"""No key reaches a session, a request, an event or a log."""

import asyncio
import base64
import json
import random
import string
import textwrap
from unittest.mock import create_autospec

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import loaded, need, results, told, write

import qi_core
from qi_core import Runtime, ToolResult, extensions, load_runtime, tool
from qi_core.chat import Chat, View
from qi_core.config import Config
from qi_core.testing import Call, RecordingModel, ScriptedModel

pytestmark = pytest.mark.anyio

KEY = "tok-9fQ2xLm7Vb4Rz8Kd1Ws6"
NOTE = "(Keys are shown as [redacted] here. The original has the real ones.)"


def bash(command, **arguments):
    return Call("bash", {"command": command, **arguments})


async def outputs(project, *calls, **options):
    turn = await loaded(project, *calls, "done", **options)
    return results(turn.result.session)


def invent_key(rng):
    if rng.random() < 0.2:
        body = textwrap.fill(base64.b64encode(rng.randbytes(rng.randint(100, 1200))).decode(), 64)
        return f"-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----"
    alphabet = rng.choice(
        [
            string.ascii_lowercase,
            string.digits + "abcdef",
            string.ascii_letters + string.digits + "+/",
            string.ascii_letters + string.punctuation + "   ",
            string.ascii_letters + "\n\n",
            "äßéñжшπλ鍵密🔑" + string.digits,
        ]
    )
    middle = "".join(rng.choices(alphabet, k=rng.randint(14, 200)))
    return rng.choice(["", "/", "$", "~", "sk-"]) + middle.strip()


def secret_parts(key):
    """Return every part of 12 characters, but for those of PEM's first and last lines."""
    key = key.removeprefix("-----BEGIN PRIVATE KEY-----").removesuffix("-----END PRIVATE KEY-----")
    parts = {key[start : start + 12] for start in range(len(key) - 11)}
    return parts | {json.dumps(part, ensure_ascii=False)[1:-1] for part in parts}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
async def test_no_part_of_a_key_in_long_output_gets_out(
    seed, project, home, configure, monkeypatch, caplog
):
    rng = random.Random(seed)
    keys = [invent_key(rng) for _ in range(6)]
    for number, key in enumerate(keys):
        monkeypatch.setenv(f"SERVICE{number}_KEY", key)
    # So dense that most cuts fall inside a key.
    gaps = ("." * rng.randint(1, 30) + "\n" * (rng.random() < 0.1 * seed) for _ in range(500))
    text = "".join(rng.choice(keys) + gap for gap in gaps)
    write(project / "long.txt", text)
    configure(
        settings={
            "limits": {"resultChars": rng.randint(2000, 9000)},
            "audit": {"enabled": True, "pii": "full"},
        }
    )

    @tool(max_result_chars=rng.randint(500, 3000))
    def careless(start: int, end: int) -> ToolResult:
        """Cut text without masking it."""
        return ToolResult(text[start:end], details={"text": text[start : start + 300]})

    def offset():
        return rng.randrange(len(text) // 2)

    model = ScriptedModel(
        bash("cat long.txt"),
        Call("job_tail", {"id": 1, "offset": offset(), "max_bytes": rng.randint(50, 500)}),
        bash(f"dd if=long.txt bs={rng.randint(5, 50)} count=2000"),
        bash(f"tail -c +{offset()} long.txt | head -c {rng.randint(100, 900)}; echo; env"),
        Call("read", {"path": "long.txt"}),
        Call("grep", {"pattern": "[.]"}),
        Call("code_search", {"query": "private key long"}),
        Call("careless", {"start": offset(), "end": len(text) - offset()}),
        "done",
    )
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    options = {"tools": [careless], "extensions": [extensions.tracing(provider, text=True)]}
    caplog.set_level("DEBUG", logger="qi_core")
    async with (
        load_runtime(cwd=project, model=model, auto_title=False, **options) as runtime,
        runtime.stream("Look at @long.txt") as run,
    ):
        events = [event async for event in run]

    files = [file for file in home.rglob("*") if file.is_file()]
    assert {"sessions", "jobs", "logs"} <= {file.relative_to(home).parts[0] for file in files}
    places = {
        **{str(file): file.read_text(errors="replace") for file in files},
        "requests": "".join(map(told, model.requests)),
        "events": repr(events),
        "progress": "".join(event.text for event in events if event.kind == "tool_progress"),
        "traces": repr([dict(span.attributes) for span in spans.get_finished_spans()]),
        "log": caplog.text,
    }
    parts = {part for key in keys for part in secret_parts(key)}
    sizes = {*map(len, parts)}
    for place, content in places.items():
        lines = {*content.split("[redacted]")}
        found = {line[n : n + size] for line in lines for n in range(len(line)) for size in sizes}
        assert (place, found & parts) == (place, set())
    assert all("[redacted]" in places[place] for place in ("requests", "progress", "traces"))


async def test_pem_block_in_a_variable_is_masked(project, monkeypatch):
    monkeypatch.setenv("TLS_KEY", f"-----BEGIN PRIVATE KEY-----\n{KEY}\n-----END PRIVATE KEY-----")
    assert await outputs(project, bash('echo "$TLS_KEY"')) == ["[redacted]\n" * 3 + f"\n{NOTE}"]


async def test_key_is_masked_when_a_command_pauses_inside_it(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", KEY)
    command = (
        "printf 'key: %s' ${MY_TOKEN:0:6}; until [ -e seen ]; do sleep 0.02; done; "
        "printf %s ${MY_TOKEN:6:9}; sleep 0.3; echo ${MY_TOKEN:15} end"
    )
    model, progress = ScriptedModel(bash(command), "done"), ""
    async with (
        load_runtime(cwd=project, model=model, auto_title=False) as runtime,
        runtime.stream("go") as run,
    ):
        async for event in run:
            if event.kind == "tool_progress":
                progress += event.text
                if progress.endswith(KEY[:6]):  # so an unfinished line is not held back
                    (project / "seen").touch()
        assert results((await run.result()).session) == [f"key: [redacted] end\n\n{NOTE}"]
    assert progress == f"key: {KEY[:6]}[redacted] end\n"


async def test_mark_that_a_file_really_has_gets_no_note(project):
    write(project / "notes.txt", "[redacted]")
    assert await outputs(project, bash("cat notes.txt")) == ["[redacted]"]


@pytest.mark.parametrize("name", [".env", ".env.local", "services/api/.env", "deploy/prod.env"])
async def test_env_file_of_an_untrusted_project_is_masked_but_not_applied(project, name):
    lines = [f"PAY_KEY={KEY}", f"# OLD_KEY='{KEY[::-1]}'", "COLOUR=mauve"]
    write(project / name, "\n".join(lines))
    search, read = bash("grep -rh . . | cut -d= -f2; echo ${COLOUR-unset}"), {"path": name}
    found, shown = await outputs(project, search, Call("read", read), trust=False)
    assert found == f"[redacted]\n'[redacted]'\nmauve\nunset\n\n{NOTE}"
    assert (KEY in shown, "COLOUR=mauve" in shown, shown.endswith(NOTE)) == (False, True, True)


async def test_env_file_value_that_the_shell_overrides_is_masked(project, monkeypatch):
    monkeypatch.setenv("PAY_KEY", "another-key-1234")
    write(project / ".env", f"PAY_KEY={KEY}")
    assert await outputs(project, bash("cat .env"), trust=True) == [f"PAY_KEY=[redacted]\n{NOTE}"]


async def test_env_file_that_the_settings_name_is_masked_when_overridden(
    project, home, configure, monkeypatch
):
    monkeypatch.setenv("PAY_KEY", "another-key-1234")
    configure(settings={"envFile": str(write(home / "variables", f"PAY_KEY={KEY}"))})
    assert Config(project).mask(KEY) == "[redacted]"


async def test_env_file_is_masked_in_the_command_that_writes_it(project):
    command = "mkdir app; echo NEW_KEY=k$RANDOM-$RANDOM-9fQ2xLm7 > app/.env; cat app/.env"
    assert await outputs(project, bash(command)) == [f"NEW_KEY=[redacted]\n\n{NOTE}"]


async def test_env_file_in_a_folder_that_is_not_searched_is_masked_once_named(project):
    write(project / ".deploy/.env", f"PAY_KEY={KEY}")
    assert await outputs(project, bash("cut -d= -f2 .deploy/.env")) == [f"[redacted]\n\n{NOTE}"]


async def test_sample_env_file_stays_readable(project):
    write(project / ".env.example", "PAY_KEY=pk_sample_0000")
    assert await outputs(project, bash("cat .env.example")) == ["PAY_KEY=pk_sample_0000"]


@pytest.mark.parametrize("passed_on", [[], ["OPENAI_API_KEY"]])
async def test_commands_get_a_models_key_only_if_a_setting_passes_it_on(
    project, configure, monkeypatch, passed_on
):
    names = ["OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AZURE_API_KEY", "RELAY", "COPY", "NPM_KEY"]
    for name in names:
        monkeypatch.setenv(name, f"{name}-{KEY}")
    relay = {"baseUrl": "http://127.0.0.1:9/v1", "apiKey": "$RELAY"}
    configure(
        settings={"shell": {"passEnv": passed_on}},
        models={"providers": {"relay": relay}},
        auth={"groq": {"type": "api_key", "key": f"COPY-{KEY}"}},
    )
    command = f"for name in {' '.join(names)}; do [ ${{!name}} ] && echo $name; done"
    job = bash(f"{command} > names", background=True), Call("job_status", {"id": 1, "wait": 60})
    await outputs(project, bash(f"{command} > direct"), *job)
    for file in ("direct", "names"):
        assert (project / file).read_text().split() == [*passed_on, "NPM_KEY"]


class Wrapped(ScriptedModel):
    secrets = (KEY,)


async def test_secrets_of_a_third_party_model_are_not_recorded(tmp_path):
    model = RecordingModel(Wrapped(f"It is {KEY}."), file := tmp_path / "recording.jsonl")
    async with Runtime(model=model) as runtime:
        await runtime.run("go")
    assert "It is [redacted]." in file.read_text()


async def test_bare_runtime_masks_the_hosts_keys_and_the_models(project):
    write(project / "keys", f"{KEY} host-key-4321")
    plugins = [extensions.coding(), extensions.masking(qi_core.masking.Masker(["host-key-4321"]))]
    model = Wrapped(bash("cat keys"), "done")
    async with Runtime(model=model, cwd=project, extensions=plugins) as runtime:
        assert results((await runtime.run("go")).session) == [f"[redacted] [redacted]\n{NOTE}"]


async def test_key_in_an_instruction_file_is_not_sent(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", KEY)
    write(project / "AGENTS.md", f"Deploy with {KEY}.")
    assert "Deploy with [redacted]." in told((await loaded(project)).requests[0])


async def test_sandboxed_command_cannot_confirm_a_part_of_a_key_that_it_cannot_read(
    project, tmp_path, monkeypatch
):
    need("bwrap")
    monkeypatch.setenv("MY_TOKEN", KEY)
    (project / ".env.local").symlink_to(write(tmp_path / "private", f"HOST_KEY={KEY[::-1]}"))
    write(project / ".env", f"PAY_KEY={KEY.swapcase()}")
    guesses = f"{KEY[:15]} {KEY[::-1][:15]}"
    command = f"echo {guesses} {KEY}; head -c 25 .env"
    [seen] = await outputs(project, bash(command), sandbox="workspace-write")
    assert seen == f"{guesses} [redacted]\nPAY_KEY=[redacted]\n{NOTE}"


async def test_users_own_command_is_masked_and_lacks_the_models_key(project, home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    write(project / "key", KEY)
    view, model = create_autospec(View, instance=True), ScriptedModel("done")
    chat = Chat(view, options={"cwd": project, "model": model, "auto_title": False})
    running = asyncio.create_task(chat.run())
    for text in ("!echo ${OPENAI_API_KEY-unset}; head -c 20 key", "What did it print?", "/quit"):
        chat.submit(text)
        await chat.idle()
    await running
    assert "unset\n[redacted]" in told(model.requests[0])
    assert KEY[:12] not in repr(view.mock_calls) + next(home.glob("sessions/*.jsonl")).read_text()


@pytest.mark.parametrize("ends_with_qi", [True, False])
async def test_output_of_a_job_is_masked_before_it_is_kept(
    project, home, monkeypatch, ends_with_qi
):
    monkeypatch.setenv("MY_TOKEN", KEY)
    command = "echo $MY_TOKEN; echo NEW_KEY=k$RANDOM-9fQ2x > .env; cat .env; printf end"
    calls = bash(command, background=True), Call("job_status", {"id": 1, "wait": 60})
    settings = {"shell": {"killBackgroundOnExit": ends_with_qi}}
    _, status = await outputs(project, *calls, settings=settings)
    [output] = home.glob("jobs/*/output")
    assert output.read_text() == "[redacted]\nNEW_KEY=[redacted]\nend"
    assert status.endswith(NOTE)


async def test_a_mark_that_was_shown_for_a_key_is_written_to_no_other_file(project):
    write(project / ".env", f"PAY_KEY={KEY}\n")
    write(project / "a.py", f'PAY = "{KEY}"\n')
    literal = Call("write", {"path": "mark.py", "content": 'MARK = "[redacted]"'})
    copy = Call("write", {"path": "b.py", "content": 'PAY = "[redacted]"'})
    seen = await outputs(project, literal, Call("read", {"path": "a.py"}), copy)
    assert "stands for a key" in seen[2]
    assert [(project / name).exists() for name in ("mark.py", "b.py")] == [True, False]


async def test_a_stale_write_is_refused_even_if_the_path_has_a_key_in_it(project, monkeypatch):
    monkeypatch.setenv("PAY_KEY", KEY)
    file = write(project / KEY / "m.py", "one\n")
    path, save = f"{KEY}/m.py", bash(f"echo two >> {KEY}/m.py")
    calls = Call("read", {"path": path}), save, Call("write", {"path": path, "content": "new"})
    assert "has changed since" in (await outputs(project, *calls))[2]
    assert file.read_text() == "one\ntwo\n"


@pytest.mark.parametrize(
    ("provider", "kept"),
    [
        ("groq", "HEROKU_API_KEY AWS_SECRET_ACCESS_KEY"),
        ("heroku", "AWS_SECRET_ACCESS_KEY"),
        ("bedrock", "HEROKU_API_KEY"),
    ],
)
async def test_a_key_with_other_uses_is_withheld_only_for_the_models_provider(
    project, monkeypatch, provider, kept
):
    for name in (names := ["HEROKU_API_KEY", "AWS_SECRET_ACCESS_KEY"]):
        monkeypatch.setenv(name, f"{name}-{KEY}")
    printed = bytearray()
    async with load_runtime(cwd=project, model=f"{provider}/some-model") as runtime:
        await runtime.workspace.run(["env"], output=printed.extend)
    assert [name for name in names if f"{name}=" in printed.decode()] == kept.split()
