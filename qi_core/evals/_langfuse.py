"""Sending a finished run to Langfuse: spans over OTLP, and datasets and scores through its API."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from datetime import datetime
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import attrs

from qi_core._shared_features.trace_export import (
    langfuse_headers,
    langfuse_labels,
    open_langfuse_exporter,
)
from qi_core._util.text_and_json import Json, as_object, as_text
from qi_core.errors import QiError
from qi_core.evals._results import CaseResult, Report, is_attempt
from qi_core.extensions import Langfuse
from qi_core.network import certificates, proxy_for

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

_Post = Callable[[str, object], Awaitable[Json]]
"""A function that posts JSON to a path of Langfuse's API, and returns the answer."""

_BATCH_SIZE = 100
_NANOSECONDS_PER_MS = 1_000_000
_METADATA_FIELDS = {
    "id",
    "repeat",
    "mode",
    "difficulty",
    "model",
    "success",
    "score",
    "progress_rate",
    "judge_score",
    "error_type",
    "tool_execution_validity",
    "tool_metrics",
    "usage",
    "estimated_cost_usd",
}
"""The fields of a result that are always sent, because they hold no prompt and no output."""
_SCORE_NAMES = ("success", "score", "progressRate", "judgeScore", "toolExecutionValidity")


async def export_to_langfuse(
    report: Report, langfuse: Langfuse, *, dataset: str | None = None, record_io: bool = False
) -> None:
    """Send a run to Langfuse as a trace, with an observation for each result.

    This needs the extra `otel`. Raises `QiError` unless Langfuse accepts the whole run.

    Args:
        dataset: Also make each case an item of the dataset with this name, and make the run an
            experiment on that dataset. Each result then has its own trace and scores.
        record_io: Also send the prompts, the final outputs, and the reasons for failures.
    """
    unsampled = attrs.evolve(langfuse, sample_rate=1, flush_at=_BATCH_SIZE)
    await _RunExporter(report, unsampled, dataset, record_io).send()


@attrs.frozen
class _RunExporter:
    """Sends one run. Its fields are the arguments of `export_to_langfuse`."""

    report: Report
    langfuse: Langfuse
    dataset: str | None
    record_io: bool

    async def send(self) -> None:
        if self.dataset is None:
            await asyncio.to_thread(self._send_spans, None)
            return
        result_by_case = {result.id: result for result in self.report.results if is_attempt(result)}
        async with _open_api(self.langfuse) as post:
            dataset = await post("v2/datasets", {"name": self.dataset})
            for result in result_by_case.values():
                await post("dataset-items", self._dataset_item(result))
            scores = await asyncio.to_thread(self._send_spans, str(dataset.get("id")))
            for start in range(0, len(scores), _BATCH_SIZE):
                await post("scores", scores[start : start + _BATCH_SIZE])

    def _dataset_item(self, result: CaseResult) -> Json:
        item_input = {"case": result.id}
        if self.record_io:
            item_input["prompt"] = result.prompt
        return {
            "id": self._item_id(result),
            "datasetName": self.dataset,
            "input": item_input,
            "metadata": result.model_dump(mode="json", include={"mode", "difficulty", "tags"}),
        }

    def _item_id(self, result: CaseResult) -> str:
        """Return the id of a case's item in the dataset.

        The id is the same in every run, so that the item is updated. It differs between datasets.
        """
        return _short_hash(self.dataset, result.id)

    def _send_spans(self, dataset_id: str | None) -> list[Json]:
        """Send the spans, and return the scores that belong to them. This blocks."""
        summary = self.report.summary
        failures: list[str] = []
        exporter = open_langfuse_exporter(self.langfuse, failures.append)
        tracer = exporter.provider.get_tracer("qi_core.evals")
        scores: list[Json] = []
        try:
            run_start = _nanoseconds(summary.started)
            run_span = self._start_span(tracer, "qi.eval.run", None, run_start, summary.to_dict())
            for count, result in enumerate(self.report.results, 1):
                if count % _BATCH_SIZE == 0 and not failures:
                    exporter.provider.force_flush()  # A long run would overflow the queue of spans.
                # An item of an experiment has its own trace, as it does with Langfuse's SDK.
                is_item = dataset_id is not None and is_attempt(result)
                parent = None if is_item else run_span
                start = _nanoseconds(result.started)
                metadata = result.model_dump(mode="json", include=_METADATA_FIELDS)
                span = self._start_span(tracer, result.id, parent, start, metadata)
                span.set_attributes(self._outcome_attributes(result))
                if dataset_id and is_item:
                    span.set_attributes(self._experiment_attributes(result, span, dataset_id))
                    scores += self._scores(result, span)
                span.end(start + result.duration_ms * _NANOSECONDS_PER_MS)
            run_span.end(run_start + summary.duration_ms * _NANOSECONDS_PER_MS)
        finally:
            exporter.close()
        if failures:
            raise QiError(failures[0])
        return scores

    def _start_span(
        self, tracer: "Tracer", name: str, parent: "Span | None", start_time: int, metadata: Json
    ) -> "Span":
        from opentelemetry.context import Context
        from opentelemetry.trace import set_span_in_context

        attributes = {
            **langfuse_labels(self.langfuse),
            "session.id": self.report.summary.id,
            "langfuse.observation.type": "evaluator",
        }
        for key, value in metadata.items():
            if value is not None:
                attributes[f"langfuse.observation.metadata.{key}"] = as_text(value)
        # The context starts empty, so that the host's current span does not become the parent.
        context = set_span_in_context(parent, Context()) if parent else Context()
        return tracer.start_span(name, context, attributes=attributes, start_time=start_time)

    def _outcome_attributes(self, result: CaseResult) -> Mapping[str, str]:
        fields = {"input": result.prompt, "output": result.final} if self.record_io else {}
        if not result.success:
            reason = "\n".join(result.problems) if self.record_io else str(result.error_type)
            fields |= {"level": "ERROR", "status_message": reason}
        return {f"langfuse.observation.{key}": value for key, value in fields.items()}

    def _experiment_attributes(
        self, result: CaseResult, span: "Span", dataset_id: str
    ) -> Mapping[str, str]:
        """Return the attributes that link a span to its experiment and to its dataset item."""
        summary = self.report.summary
        fields = {
            "id": _short_hash(dataset_id, summary.id, summary.started.isoformat()),
            "name": summary.id,
            "dataset.id": dataset_id,
            "item.id": self._item_id(result),
            "item.root_observation_id": _span_ids(span)["observationId"],
        }
        return {f"langfuse.experiment.{key}": value for key, value in fields.items()}

    def _scores(self, result: CaseResult, span: "Span") -> Iterator[Json]:
        """Yield the result's scores, in the form that Langfuse's API takes."""
        target = _span_ids(span)
        if self.langfuse.environment:
            target["environment"] = self.langfuse.environment
        fields = result.to_dict()
        for name in _SCORE_NAMES:
            value = fields[name]
            if value is not None:
                data_type = "BOOLEAN" if isinstance(value, bool) else "NUMERIC"
                yield {"name": name, "value": float(value), "dataType": data_type, **target}


def _nanoseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e9)


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _span_ids(span: "Span") -> dict[str, str]:
    context = span.get_span_context()
    return {"traceId": f"{context.trace_id:032x}", "observationId": f"{context.span_id:016x}"}


@asynccontextmanager
async def _open_api(langfuse: Langfuse) -> AsyncIterator[_Post]:
    """Yield a function that posts JSON, and raises QiError unless Langfuse accepts all of it."""
    import aiohttp

    url = urlsplit(langfuse.base_url)
    host = url.netloc.rpartition("@")[2]  # An error must not show a password from the URL.

    async def post(path: str, body: object) -> Json:
        address = f"{langfuse.base_url.rstrip('/')}/api/public/{path}"
        try:
            async with client.post(address, json=body, allow_redirects=False) as response:
                # 207 is not a success here. It means that only a part was accepted.
                if response.status in (200, 201, 202):
                    return as_object(await response.json(content_type=None))
                problem = f"answered {response.status}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            problem = f"failed with {type(error).__name__}"
        raise QiError(f"{host} {problem} at /api/public/{path}. Check its address and its keys.")

    ssl_context = certificates() if url.scheme == "https" else None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=ssl_context or True),
        headers=langfuse_headers(langfuse),
        timeout=aiohttp.ClientTimeout(total=langfuse.timeout),
        proxy=proxy_for(langfuse.base_url),
    ) as client:
        yield post
