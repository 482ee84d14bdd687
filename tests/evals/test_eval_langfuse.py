"""Sending a run to Langfuse, with a loopback server in its place."""

import base64
import json
from types import SimpleNamespace

import attrs
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from support import write
from support.evals import call, report_of, scripted
from support.otlp_collector import Collector, spans_in

from qi_core import QiError
from qi_core.config import Config
from qi_core.evals import Harness, export_to_langfuse
from qi_core.extensions import Langfuse

META = "langfuse.observation.metadata."


@pytest.fixture
async def server():
    """A fake Langfuse. `posts` has the JSON bodies by path, and `status` any non-200 codes."""
    seen = SimpleNamespace(spans=[], posts={}, status={}, raw=b"")

    async def handle(request):
        assert base64.b64decode(request.headers["Authorization"].split()[1]) == b"pk:sk"
        path, body = request.match_info["path"], await request.read()
        seen.raw += body
        if path == "otel/v1/traces":
            seen.spans += spans_in(body)
            return web.Response(status=seen.status.get(path, 200))
        seen.posts.setdefault(path, []).append(json.loads(body))
        return web.json_response({"id": "set-1"}, status=seen.status.get(path, 200))

    (app := web.Application()).router.add_post("/api/public/{path:.*}", handle)
    async with TestServer(app, host="127.0.0.1") as running:
        keys = {"public_key": "pk", "secret_key": "sk", "environment": "ci", "sample_rate": 0}
        seen.langfuse = Langfuse(base_url=str(running.make_url("/")), **keys)
        yield seen


@pytest.fixture
async def report(tmp_path):
    good = scripted(call("ls"), "PRIVATE answer", id="good", prompt="PRIVATE task")
    bad = scripted(id="bad", expect={"final": {"contains": "PRIVATE"}})
    return await report_of(tmp_path, good, bad, scripted(id="left"), max_cases=2, name="nightly")


async def test_a_run_is_one_trace_with_no_text(server, report):
    await export_to_langfuse(report, server.langfuse)
    good, bad, limit, run = server.spans
    assert (run.name, run.parent, run.attributes[META + "passed"]) == ("qi.eval.run", None, "1")
    assert {(child.parent, child.trace_id) for child in (good, bad, limit)} == {
        (run.id, run.trace_id)
    }
    assert run.start <= good.start <= good.end <= run.end
    assert {recorded.attributes["langfuse.observation.type"] for recorded in server.spans} == {
        "evaluator"
    }
    assert json.loads(good.attributes[META + "toolMetrics"])["ls"]["calls"] == 1
    assert (bad.attributes[META + "score"], bad.attributes[META + "errorType"]) == ("0.0", "final")
    assert bad.attributes["langfuse.observation.level"] == "ERROR"
    assert (b"PRIVATE" in server.raw, server.posts) == (False, {})


async def test_a_dataset_gets_items_an_experiment_and_scores(server, report):
    await export_to_langfuse(report, server.langfuse, dataset="mine")
    items, [scores] = server.posts["dataset-items"], server.posts["scores"]
    assert server.posts["v2/datasets"] == [{"name": "mine"}]
    assert [(posted["datasetName"], posted["input"]["case"]) for posted in items] == [
        ("mine", "good"),
        ("mine", "bad"),
    ]
    good, bad, *_ = server.spans
    for span, item, passed in zip((good, bad), items, (1, 0), strict=True):
        keys = ("name", "dataset.id", "item.id", "item.root_observation_id")
        linked = [span.attributes[f"langfuse.experiment.{key}"] for key in keys]
        assert (linked, span.parent) == (["nightly", "set-1", item["id"], span.id], None)
        place = {"traceId": span.trace_id, "observationId": span.id, "environment": "ci"}
        assert {"name": "success", "value": passed, "dataType": "BOOLEAN", **place} in scores
        assert {"name": "score", "value": passed, "dataType": "NUMERIC", **place} in scores
    assert good.attributes["langfuse.experiment.id"] == bad.attributes["langfuse.experiment.id"]
    assert b"PRIVATE" not in server.raw

    await export_to_langfuse(report, server.langfuse, dataset="mine", record_io=True)
    assert (items[2]["id"], items[2]["input"]["prompt"]) == (items[0]["id"], "PRIVATE task")
    assert server.spans[4].attributes["langfuse.observation.output"] == "PRIVATE answer"


async def test_a_long_run_loses_nothing(server, report):
    long = attrs.evolve(report, results=report.results[:1] * 2500)
    await export_to_langfuse(long, server.langfuse)
    assert len(server.spans) == 2501


@pytest.mark.parametrize(
    ("path", "status", "why"),
    [
        ("v2/datasets", 401, "answered 401 at /api/public/v2/datasets"),
        ("otel/v1/traces", 401, "traces could not be sent"),
        ("scores", 207, "answered 207"),
    ],
)
async def test_a_refusal_is_raised(path, status, why, server, report):
    server.status[path] = status
    with pytest.raises(QiError, match=why):
        await export_to_langfuse(report, server.langfuse, dataset="mine")


async def test_the_settings_name_the_dataset(server, report, project):
    given = {"BASE_URL": server.langfuse.base_url, "PUBLIC_KEY": "pk", "SECRET_KEY": "sk"}
    variables = {f"LANGFUSE_{name}": value for name, value in given.items()}
    config = Config(project, settings={"evals": {"langfuseDataset": "ours"}}, variables=variables)
    await Harness(config).export(report, enabled=True, datasets=True)
    assert server.posts["v2/datasets"] == [{"name": "ours"}]


def test_the_command_sends_when_enabled_and_only_warns_about_a_failure(qi, project, monkeypatch):
    write(project / "evals/a.json", scripted())
    with Collector() as collector:
        variables = {"BASE_URL": collector.url, "PUBLIC_KEY": "pk", "SECRET_KEY": "sk"}
        for name, value in variables.items():
            monkeypatch.setenv(f"LANGFUSE_{name}", value)
        monkeypatch.setenv("QI_LANGFUSE_ENABLED", "true")
        assert (qi("eval", "run", "--no-langfuse").returncode, collector.requests) == (0, [])
        assert (qi("eval", "run").stderr, len(collector.spans)) == (b"", 2)
        monkeypatch.delenv("QI_LANGFUSE_ENABLED")
        collector.status = 503
        done = qi("eval", "run", "--langfuse-datasets")
    [warning] = done.stderr.splitlines()
    assert (done.returncode, b"The run was not fully sent to Langfuse" in warning) == (0, True)
