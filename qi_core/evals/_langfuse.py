"""Sending a finished run to Langfuse: spans over OTLP, and datasets and scores through its API."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import attrs

from qi_core._util.json import Json, as_text
from qi_core.errors import QiError
from qi_core.evals._results import CaseResult, Report, is_attempt
from qi_core.extensions import Langfuse
from qi_core.network import certificates, proxy_for

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

_Post = Callable[[str, object], Awaitable[Json]]

_AT_ONCE = 100
_FIGURES = {
    *("id", "repeat", "mode", "difficulty", "model", "success", "score", "progress_rate"),
    *("judge_score", "error_type", "tool_execution_validity", "tool_metrics", "usage"),
    "estimated_cost_usd",
}
"""The fields of a result that have none of its text."""


async def export_to_langfuse(
    report: Report, langfuse: Langfuse, *, dataset: str | None = None, record_io: bool = False
) -> None:
    """Send a run as a trace, with an observation for each result. It needs the extra `otel`.

    Raises `QiError` unless Langfuse has taken all of it.

    Args:
        dataset: Also make each case an item of the dataset with this name, and the run an
            experiment on it, with a trace and scores for each result.
        record_io: Also send the prompts, the final outputs, and why each failure failed.
    """
    whole = attrs.evolve(langfuse, sample_rate=1, flush_at=_AT_ONCE)
    await _Export(report, whole, dataset, record_io).send()


@attrs.frozen
class _Export:
    report: Report
    langfuse: Langfuse
    dataset: str | None
    record_io: bool

    async def send(self) -> None:
        if self.dataset is None:
            await asyncio.to_thread(self._trace, None)
            return
        async with _api(self.langfuse) as post:
            made = await post("v2/datasets", {"name": self.dataset})
            for result in {it.id: it for it in self.report.results if is_attempt(it)}.values():
                await post("dataset-items", self._item(result))
            scores = await asyncio.to_thread(self._trace, str(made.get("id")))
            for start in range(0, len(scores), _AT_ONCE):
                await post("scores", scores[start : start + _AT_ONCE])

    def _item(self, result: CaseResult) -> Json:
        text = {"prompt": result.prompt} if self.record_io else {}
        return {
            "id": self._item_id(result),
            "datasetName": self.dataset,
            "input": {"case": result.id, **text},
            "metadata": result.model_dump(mode="json", include={"mode", "difficulty", "tags"}),
        }

    def _item_id(self, result: CaseResult) -> str:
        """It is the same in each run, so that an item is updated, and differs between datasets."""
        return _short_hash(self.dataset, result.id)

    def _trace(self, dataset_id: str | None) -> list[Json]:
        """Send the spans, and return the scores that go with them. It blocks."""
        exporter, summary = self.langfuse.open_exporter(), self.report.summary
        tracer, scores = exporter.provider.get_tracer("qi_core.evals"), list[Json]()
        try:
            began = round(summary.started.timestamp() * 1e9)
            run = self._start(tracer, "qi.eval.run", None, began, summary.to_dict())
            for count, result in enumerate(self.report.results, 1):
                if count % _AT_ONCE == 0 and not exporter.error:
                    exporter.provider.force_flush()  # or a long run would overflow its queue
                # An item of an experiment has a trace of its own, as Langfuse's SDK gives it.
                is_item = dataset_id is not None and is_attempt(result)
                start = round(result.started.timestamp() * 1e9)
                figures = result.model_dump(mode="json", include=_FIGURES)
                span = self._start(tracer, result.id, None if is_item else run, start, figures)
                span.set_attributes(self._outcome(result))
                if dataset_id and is_item:
                    span.set_attributes(self._membership(result, span, dataset_id))
                    scores += self._scores(result, span)
                span.end(start + result.duration_ms * 1_000_000)
            run.end(began + summary.duration_ms * 1_000_000)
        finally:
            exporter.close()
        if exporter.error:
            raise QiError(exporter.error)
        return scores

    def _start(
        self, tracer: "Tracer", name: str, parent: "Span | None", time: int, metadata: Json
    ) -> "Span":
        from opentelemetry.context import Context
        from opentelemetry.trace import set_span_in_context

        attributes = {
            **self.langfuse.span_attributes,
            "session.id": self.report.summary.id,
            "langfuse.observation.type": "evaluator",
            **{
                f"langfuse.observation.metadata.{key}": as_text(value)
                for key, value in metadata.items()
                if value is not None
            },
        }
        # An empty context, or the host's current span would adopt it.
        context = set_span_in_context(parent, Context()) if parent else Context()
        return tracer.start_span(name, context, attributes=attributes, start_time=time)

    def _outcome(self, result: CaseResult) -> Mapping[str, str]:
        fields = {"input": result.prompt, "output": result.final} if self.record_io else {}
        if not result.success:
            why = "\n".join(result.problems) if self.record_io else str(result.error_type)
            fields |= {"level": "ERROR", "status_message": why}
        return {f"langfuse.observation.{key}": value for key, value in fields.items()}

    def _membership(self, result: CaseResult, span: "Span", dataset_id: str) -> Mapping[str, str]:
        summary = self.report.summary
        fields = {
            "id": _short_hash(dataset_id, summary.id, summary.started.isoformat()),
            "name": summary.id,
            "dataset.id": dataset_id,
            "item.id": self._item_id(result),
            "item.root_observation_id": _ids(span)["observationId"],
        }
        return {f"langfuse.experiment.{key}": value for key, value in fields.items()}

    def _scores(self, result: CaseResult, span: "Span") -> Iterator[Json]:
        figures, environment = result.to_dict(), self.langfuse.environment
        place = {**_ids(span), **({"environment": environment} if environment else {})}
        for name in ("success", "score", "progressRate", "judgeScore", "toolExecutionValidity"):
            if (value := figures[name]) is not None:
                kind = "BOOLEAN" if isinstance(value, bool) else "NUMERIC"
                yield {"name": name, "value": float(value), "dataType": kind, **place}


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _ids(span: "Span") -> dict[str, str]:
    context = span.get_span_context()
    return {"traceId": f"{context.trace_id:032x}", "observationId": f"{context.span_id:016x}"}


@asynccontextmanager
async def _api(langfuse: Langfuse) -> AsyncIterator[_Post]:
    """Give a function that posts JSON, and raises QiError unless all of it was taken."""
    import aiohttp

    url = urlsplit(langfuse.base_url)
    host = url.netloc.rpartition("@")[2]

    async def post(path: str, body: object) -> Json:
        address = f"{langfuse.base_url.rstrip('/')}/api/public/{path}"
        try:
            async with client.post(address, json=body, allow_redirects=False) as response:
                if response.status in (200, 201, 202):  # and not 207, which took only a part
                    answer: Any = await response.json(content_type=None)
                    return answer if isinstance(answer, dict) else {}
                problem = f"answered {response.status}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            problem = f"failed with {type(error).__name__}"
        raise QiError(f"{host} {problem} at /api/public/{path}. Check its address and its keys.")

    timeout = aiohttp.ClientTimeout(total=langfuse.timeout)
    trusted = certificates() if url.scheme == "https" else None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=trusted or True),
        headers=langfuse.auth_headers,
        timeout=timeout,
        proxy=proxy_for(langfuse.base_url),
    ) as client:
        yield post
