"""Traces, as a loopback collector decodes them from real OTLP."""

import asyncio
import base64
import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from support import loaded, never, until, write
from support.otlp_collector import Collector
from support.plugin_settings import TRACING_BATCH_SETTINGS, TRACING_SETTINGS
from support.provider import calls, says

from qi_core import Context, Retry, Runtime, Sessions, hookimpl, load_runtime, sync, tool
from qi_core.errors import ConfigError, ModelError, ToolError
from qi_core.extensions import Langfuse, subagents, tracing
from qi_core.models import Price
from qi_core.stores import MemoryStore
from qi_core.testing import Call, Reply, ScriptedModel

USAGE = {"prompt_tokens": 100, "completion_tokens": 20}
STEPS = Reply(calls=[Call("look", {"what": "private"})]), Reply("private answer", usage=USAGE)
SECRET = "sk-lf-0123456789"
TURN, CHAT, LOOK = "invoke_agent qi", "chat scripted", "execute_tool look"


@tool(read_only=True)
def look(what: str) -> str:
    """Look."""
    if what == "fail":
        raise ToolError("private failure")
    return "private result"


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@contextmanager
def hosts_provider(collector):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{collector.url}/v1/traces")))
    try:
        yield provider
    finally:
        provider.shutdown()


def in_span(provider, name):
    return provider.get_tracer("host").start_as_current_span(name)


async def traced(plugins, *script, **options):
    model = ScriptedModel(*script, price=Price(input=1, output=5))
    async with Runtime(model=model, tools=[look], extensions=plugins, **options) as runtime:
        return await runtime.run("private prompt")


def tree(collector, parent=None):
    below = sorted(
        (span for span in collector.spans if span.parent == parent), key=lambda span: span.start
    )
    return [
        (span.name, more) if (more := tree(collector, span.id)) else span.name for span in below
    ]


def sent(collector):
    return b"".join(request.body for request in collector.requests)


def langfuse(collector, **options):
    return Langfuse(public_key="pk-lf-1", secret_key=SECRET, base_url=collector.url, **options)


async def test_spans_follow_the_conventions_under_the_hosts_span(collector):
    with hosts_provider(collector) as provider, in_span(provider, "request"):
        result = await traced([tracing(provider)], *STEPS)
    assert tree(collector) == [("request", [(TURN, [CHAT, LOOK, CHAT])])]
    [turn], [_, chat], [call] = map(collector.named, (TURN, CHAT, LOOK))
    assert turn.start <= call.start <= call.end <= chat.start <= chat.end <= turn.end
    assert (chat.kind, call.kind) == (3, 1)  # a client, and internal
    assert (
        chat.attributes.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "test",
            "gen_ai.request.model": "scripted",
            "gen_ai.conversation.id": result.session.id,
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 20,
            "gen_ai.response.finish_reasons": ["stop"],
            "qi.cost_usd": 0.0002,
        }.items()
    )
    assert "gen_ai.response.time_to_first_chunk" in chat.attributes
    assert (call.attributes["gen_ai.tool.name"], call.attributes["qi.output.chars"]) == ("look", 14)
    assert turn.attributes["qi.status"] == "completed"
    assert b"private" not in sent(collector)


async def test_text_is_sent_when_asked_for_under_names_that_the_conventions_have(collector):
    counts = {"prompt_tokens_details": {"cached_tokens": 5, "cache_write_tokens": 5}}
    counts |= {"completion_tokens_details": {"reasoning_tokens": 5}, **USAGE}
    with hosts_provider(collector) as provider:
        await traced([tracing(provider, text=True)], STEPS[0], Reply("answer", usage=counts))
    [turn], [call] = collector.named(TURN), collector.named(LOOK)
    assert json.loads(turn.attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "private prompt"}]}
    ]
    [answer] = json.loads(turn.attributes["gen_ai.output.messages"])
    assert (answer["parts"][0]["content"], answer["finish_reason"]) == ("answer", "stop")
    assert call.attributes["gen_ai.tool.call.arguments"] == '{"what":"private"}'
    assert call.attributes["gen_ai.tool.call.result"] == "private result"
    used = {key for span in collector.spans for key in span.attributes if not key.startswith("qi.")}
    assert len([key for key in used if ".usage." in key]) == 5
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


async def test_a_subagent_is_under_the_call_that_waits_for_it(collector):
    script = Call("agent", {"prompt": "private", "description": "private"}), *STEPS, "done"
    with hosts_provider(collector) as provider:
        await traced([tracing(provider), subagents()], *script)
    child = ("invoke_agent subagent", [CHAT, LOOK, CHAT])
    assert tree(collector) == [(TURN, [CHAT, ("execute_tool agent", [child]), CHAT])]
    assert b"private" not in sent(collector)


async def test_a_background_subagent_is_under_the_turn(collector):
    start = Call("agent", {"prompt": "p", "description": "d", "run_in_background": True})
    with hosts_provider(collector) as provider:
        plugins, model = [tracing(provider), subagents()], ScriptedModel(start, *["done"] * 3)
        async with Runtime(model=model, extensions=plugins) as runtime:
            await runtime.run("go", wait_for_subagents=True)
    [(_, below)] = tree(collector)
    assert ("invoke_agent subagent", [CHAT]) in below


async def test_a_subagent_that_starts_after_the_turn_stays_in_its_trace(collector):
    class Late:
        @hookimpl
        async def qi_subagent_start(self):
            await ended.wait()

    start = Call("agent", {"prompt": "p", "description": "d", "run_in_background": True})
    ended, model = asyncio.Event(), ScriptedModel(start, "done", "done")
    with hosts_provider(collector) as provider:
        async with Runtime(
            model=model, extensions=[tracing(provider), subagents(), Late()]
        ) as runtime:
            helpers = runtime.subagents((await runtime.run("go")).session)
            ended.set()
            await helpers.wait((await helpers.list())[0].id)
    [(_, below)] = tree(collector)
    assert below[-1] == ("invoke_agent subagent", [CHAT])


async def test_closing_does_not_wait_out_a_silent_collector(collector, caplog):
    collector.status = None
    await traced([tracing(langfuse(collector, timeout=200))], "a")
    await until(lambda: collector.requests)
    collector.status = 401
    collector.hang_up()
    await until(lambda: caplog.messages)


async def test_failures_mark_spans_as_errors_without_their_messages(collector):
    script = Call("look", {"what": "fail"}), ModelError("private", retryable=True)
    with hosts_provider(collector) as provider, pytest.raises(ModelError):
        await traced(
            [tracing(provider)], *script, ModelError("private"), retry=Retry(base_delay=0.001)
        )
    errors = [(span.name, span.attributes["error.type"]) for span in collector.spans if span.failed]
    assert errors == [(LOOK, "tool_error"), (CHAT, "ModelError"), (TURN, "ModelError")]
    assert [name for name, _ in collector.named(CHAT)[1].events] == ["retry"]
    assert b"private" not in sent(collector)


async def test_an_abort_ends_every_span(collector):
    with hosts_provider(collector) as provider:
        async with (
            Runtime(model=ScriptedModel(never), extensions=[tracing(provider)]) as runtime,
            runtime.stream("go") as run,
        ):
            async for event in run:
                if event.kind == "step_start":
                    break
    assert tree(collector) == [(TURN, [CHAT, CHAT])]  # the step, and its estimated usage
    assert {span.attributes.get("qi.purpose") for span in collector.named(CHAT)} == {
        None,
        "broken_reply",
    }
    assert collector.named(TURN)[0].attributes["qi.status"] == "aborted"


async def test_a_plugins_question_and_its_events_are_traced(collector):
    class Asker:
        @hookimpl
        async def qi_turn_end(self, ctx: Context):
            ctx.emit("review.done", {"files": ["key"], "ok": True}, text=await ctx.ask("private"))

    with hosts_provider(collector) as provider:
        await traced(
            [tracing(provider, mask=lambda text: text.replace("key", "a")), Asker()],
            "a",
            Reply("private", usage=USAGE),
        )
    assert tree(collector) == [(TURN, [CHAT, CHAT])]
    assert collector.named(CHAT)[1].attributes["qi.purpose"] == "plugin"
    assert collector.named(TURN)[0].events == [("review.done", {"files": '["a"]', "ok": True})]
    assert b"private" not in sent(collector)


async def test_tenants_with_one_session_id_keep_their_own_traces(collector):
    async def serve(runtime, name):
        session = await Sessions(MemoryStore()).new(id="same")
        with in_span(provider, name):
            await runtime.run("go", session=session, model=ScriptedModel(*STEPS))

    with hosts_provider(collector) as provider:
        async with Runtime(tools=[look], extensions=[tracing(provider)]) as runtime:
            await asyncio.gather(serve(runtime, "a"), serve(runtime, "b"))
    assert tree(collector) == [(name, [(TURN, [CHAT, LOOK, CHAT])]) for name in "ab"]


def test_a_blocking_call_keeps_the_hosts_span(collector):
    with hosts_provider(collector) as provider, in_span(provider, "request"):
        sync(traced([tracing(provider)], "a"))
    assert tree(collector) == [("request", [(TURN, [CHAT])])]


GLOBAL = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
from qi_core import Runtime, sync
from qi_core.extensions import tracing
from qi_core.testing import ScriptedModel

runtime = Runtime(model=ScriptedModel("a"), extensions=[tracing()])
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
sync(runtime.run("go"))
"""


def test_the_global_provider_is_the_default_even_if_set_later(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    subprocess.run([sys.executable, "-c", GLOBAL], check=True)
    assert tree(collector) == [(TURN, [CHAT])]


async def test_langfuse_gets_its_path_keys_and_attributes_and_no_others(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=anothers-key,authorization=other")
    plugin = tracing(langfuse(collector, environment="prod"))
    await traced([plugin], "a")
    result = await traced([plugin], *STEPS)  # the plugin outlives its first runtime
    request, pair = collector.requests[-1], base64.b64encode(f"pk-lf-1:{SECRET}".encode())
    assert request.path == "/api/public/otel/v1/traces"
    assert request.headers["Authorization"] == f"Basic {pair.decode()}"
    assert not request.headers["x-team"]
    own = [span.attributes for span in collector.spans[2:]]
    kinds = [attributes["langfuse.observation.type"] for attributes in own]
    assert kinds == ["generation", "tool", "generation", "agent"]
    assert {
        (attributes["session.id"], attributes["langfuse.environment"]) for attributes in own
    } == {(result.session.id, "prod")}
    assert json.loads(own[2]["langfuse.observation.cost_details"]) == {"total": 0.0002}
    assert b"private" not in sent(collector)
    assert SECRET not in repr(langfuse(collector))


@pytest.mark.parametrize("status", [401, None])
async def test_a_bad_collector_gives_one_warning_and_holds_up_no_turn(collector, status, caplog):
    collector.status = status
    plugin = tracing(langfuse(collector, flush_at=1, timeout=0.3))
    async with Runtime(model=ScriptedModel(*"abc"), extensions=[plugin]) as runtime:
        results = [await runtime.run("go")]
        await until(lambda: collector.requests[1:])  # so the first export has failed
        results += [await runtime.run("go") for _ in "bc"]
    assert [result.text for result in results] == [*"abc"]
    [warning] = [text for result in results for text in result.notices]
    assert collector.url.removeprefix("http://") in warning
    await until(
        lambda: all(thread.daemon for thread in threading.enumerate() if "_close" in thread.name)
    )
    assert caplog.records == []


def test_the_command_warns_once_of_a_dead_collector(qi, endpoint, monkeypatch, configure):
    configure(settings={"langfuse": {"enabled": True, "timeoutSeconds": 0.5}})
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        monkeypatch.setenv("LANGFUSE_BASE_URL", f"http://127.0.0.1:{nobody.getsockname()[1]}")
        monkeypatch.setenv("LANGFUSE_PUBLIC_KEY", "pk")
        monkeypatch.setenv("LANGFUSE_SECRET_KEY", SECRET)
        endpoint.will(calls("ls"), says("done"))
        done = qi("-p", "go", "--no-session")
    assert (done.returncode, done.stdout) == (0, b"done\n")
    [warning] = done.stderr.splitlines()
    assert warning.startswith(b"qi: Some traces could not be sent to 127.0.0.1")


def test_the_command_takes_the_standard_variables(qi, endpoint, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=mine")
    endpoint.will(says("a"), says("b"))
    qi("-p", "go", "--no-session")
    assert collector.requests == []  # another program's variables turn nothing on
    monkeypatch.setenv("QI_OTEL_ENABLED", "true")
    assert qi("-p", "go", "--no-session").stderr == b""
    assert tree(collector) == [(TURN, ["chat small"])]
    assert collector.spans[0].resource["service.name"] == "mine"


async def test_keys_stay_out_even_with_text(project, collector):
    given = {"enabled": True, "recordIo": True, "baseUrl": collector.url}
    settings = {"langfuse": {**given, "publicKey": "pk", "secretKey": SECRET}}
    await loaded(project, Call("ls", {"path": SECRET}), f"It is {SECRET}.", settings=settings)
    [turn] = collector.named(TURN)
    assert turn.attributes["langfuse.observation.output"] == "It is [redacted]."
    assert SECRET.encode() not in sent(collector)


async def test_a_project_that_is_not_trusted_sends_nothing(project, collector):
    write(project / ".qi/settings.json", {"otel": {"enabled": True, "endpoint": collector.url}})
    await loaded(project)
    assert collector.requests == []
    await loaded(project, trust=True)
    assert [request.path for request in collector.requests] == ["/v1/traces"]


def settings_with(collector, changes):
    keys = {"publicKey": "pk", "secretKey": SECRET, "flushIntervalSeconds": 600}
    settings = {"otel": {"endpoint": "URL"}, "langfuse": {"baseUrl": "URL", **keys}}
    for key, value in changes.items():
        section, name = key.split(".")
        settings[section] = {"enabled": True, **settings[section], name: value}
    return json.loads(json.dumps(settings).replace("URL", collector.url))


@pytest.mark.parametrize("key", TRACING_SETTINGS)
async def test_each_setting_has_an_effect(project, collector, key):
    async def observe(changes):
        collector.spans, collector.requests = [], []
        await loaded(project, settings=settings_with(collector, changes))
        heads = [
            (request.path, request.headers["Authorization"], request.headers["x-key"])
            for request in collector.requests
        ]
        return heads, [sorted(span.attributes) for span in collector.spans]

    on = {f"{key.partition('.')[0]}.enabled": True}
    assert await observe(on) == await observe(on) != await observe({key: TRACING_SETTINGS[key]})


@pytest.mark.parametrize("key", TRACING_BATCH_SETTINGS)
async def test_spans_leave_while_the_runtime_is_open(project, collector, key):
    settings = settings_with(collector, {key: TRACING_BATCH_SETTINGS[key]})
    async with load_runtime(
        cwd=project, model=ScriptedModel("a", "b"), settings=settings
    ) as runtime:
        await runtime.run("go")
        await until(lambda: collector.spans)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"langfuse": {"enabled": True}}, "LANGFUSE_SECRET_KEY"),
        ({"langfuse": {"sampleRate": 2}}, "langfuse.sampleRate"),
        (
            {"otel": {"enabled": True, "endpoint": "localhost:4318"}},
            "otel.endpoint is not a valid URL",
        ),
    ],
)
def test_bad_settings_name_the_remedy(project, settings, said):
    with pytest.raises(ConfigError, match=said):
        load_runtime(cwd=project, settings=settings)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[otel\]'"):
        tracing()


async def test_the_settings_win_over_an_env_file(project, collector, monkeypatch):
    given = {"enabled": True, "baseUrl": collector.url, "publicKey": "pk", "secretKey": SECRET}
    with Collector() as other:
        await loaded(
            project, settings={"langfuse": given}, variables={"LANGFUSE_BASE_URL": other.url}
        )
        write(project / ".env", f"LANGFUSE_BASE_URL={other.url}")
        await loaded(project, settings={"langfuse": given}, trust=True)
        assert (len(collector.named(TURN)), len(other.named(TURN))) == (1, 1)
        monkeypatch.setenv("LANGFUSE_BASE_URL", other.url)
        await loaded(project, settings={"langfuse": given}, trust=True)
        assert (len(collector.named(TURN)), len(other.named(TURN))) == (1, 2)
