"""Plays Anthropic, OpenAI, Google and a strict chat server, and refuses what they would refuse.

A reply is a list of `Think`, `Say` and `Use` parts, which each protocol streams in its own way.
"""

import base64
import hashlib
import io
import itertools
import json
import re
from typing import NamedTuple

from qi_core.models import AnthropicMessages, ChatCompletions, Gemini, OpenAIResponses
from support import sdk_types
from support.provider import Response, anthropic, anthropic_text, chunk, openai, piece, refusal
from support.sdk_types import Invalid
from support.strict_schemas import (
    check_claude_format,
    check_gemini_format,
    check_openai_format,
    require,
)

KEY = "sk-not-a-real-key"
CLAUDE, GPT, GEMINI, CHAT = "claude-sonnet-5-6", "gpt-6.2-sol", "gemini-4-neon", "devstral"
STAND_IN = "skip_thought_signature_validator"

ALWAYS_THINKS = ("claude-sonnet-5-6", "claude-opus-5-5", "claude-sonnet-7", "claude-sonnet-5-5")
CAN_STOP = {"claude-sonnet-5": "disabled", "claude-sonnet-5-5": "between_tools"}
TAKES_BUDGET = ("claude-haiku-4-5", "claude-sonnet-4-5")
CLAUDE_EFFORTS = {"claude-sonnet-4-6": ("low", "medium", "high", "max")}
GPT_EFFORTS = {
    "gpt-6.2-sol": ("low", "medium", "high", "xhigh", "max"),
    "gpt-7": ("low", "medium", "high", "xhigh", "max"),
    "gpt-5.4": ("none", "low", "medium", "high", "xhigh"),
}
GEMINI_LEVELS = {
    "gemini-4-neon": ("LOW", "MEDIUM", "HIGH", "XHIGH"),
    "gemini-3.8-flash": ("LOW", "MEDIUM", "HIGH"),
    "gemini-3.5-flash": ("MINIMAL", "LOW", "MEDIUM", "HIGH"),
}


class Think(NamedTuple):
    text: str


class Say(NamedTuple):
    text: str


class Use(NamedTuple):
    name: str
    arguments: dict


def digest(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


class Makers:
    """Makes a `Provider` act as the real APIs do. `refused` has the reason for each refusal."""

    def __init__(self, provider):
        self.provider, self.replies, self.refused = provider, [], []
        self.otherwise = lambda body: [Say("ok")]
        self.account = "first"
        """Signatures hold only for the account that they were made for."""
        self.lenient = False
        """Whether to skip the checks, for litellm, whose bodies are valid in other ways."""
        self._numbers = itertools.count(1)
        self._issued = {}
        provider.answer = self._answer

    def will(self, *replies):
        self.replies += replies

    def model(self, name, **arguments):
        kinds = {"claude": AnthropicMessages, "gpt": OpenAIResponses, "gemini": Gemini}
        kind = kinds.get(name.partition("-")[0], ChatCompletions)
        return kind(name, **{"base_url": self.provider.url, "api_key": KEY, **arguments})

    def _answer(self, body):
        path = self.provider.last.path
        if not body:
            return refusal(404, "There is no list of models.")
        check, stream = {
            "messages": (self._check_claude, self._claude),
            "responses": (self._check_gpt, self._gpt),
            "streamGenerateContent?alt=sse": (self._check_gemini, self._gemini),
            "completions": (check_chat, self._chat),
        }[re.split("[/:]", path)[-1]]
        body = {"model": re.split("[/:]", path)[-2], **body} if "contents" in body else body
        try:
            if not self.lenient:
                check(body)
        except Invalid as problem:
            self.refused.append(str(problem))
            return refusal(400, str(problem))
        return stream(body, self.replies.pop(0) if self.replies else self.otherwise(body))

    def _new_id(self, prefix):
        return f"{prefix}_{next(self._numbers)}"

    def _check_claude(self, body):
        # The SDK has dropped the sampling settings, which only the older models take.
        sampling = body.keys() & {"temperature", "top_p", "top_k"}
        sdk_types.check_anthropic({key: body[key] for key in body.keys() - sampling})
        takes_sampling = body["model"] in TAKES_BUDGET and "thinking" not in body
        require(not sampling or takes_sampling, f"{sorted(sampling)} cannot be set.")
        check_claude_format(body)
        check_pdfs(body, max_pages=100 if body["model"] in TAKES_BUDGET else 600)
        require(json.dumps(body).count('"cache_control"') <= 4, "At most 4 cache marks.")
        check_claude_thinking(body)
        messages, waiting, used = body["messages"], [], set()
        require(messages[0]["role"] == messages[-1]["role"] == "user", "Prefill is not supported.")
        for index, message in enumerate(messages):
            blocks = message["content"]
            require(blocks, f"messages.{index} is empty.")
            results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            first = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
            require(results == first == waiting, "Results must come first, one for each call.")
            waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
            for call_id in waiting:
                require(re.fullmatch(r"[\w-]{1,64}", call_id) and call_id not in used, "Bad id.")
                used.add(call_id)
            for place, block in enumerate(blocks):
                require(block["type"] != "text" or block["text"].strip(), "Text is blank.")
                if block["type"] == "thinking":
                    before = [*messages[:index], {**message, "content": blocks[:place]}]
                    require(
                        block["signature"] == self._sign(body, before, block["thinking"]),
                        f"messages.{index}.content.{place}: Invalid `signature` in `thinking` "
                        "block. The block is bound to a different conversation.",
                    )

    def _sign(self, body, before, thinking):
        """Sign a thinking block. Current models also sign all that precedes it, bar cache marks."""
        prefix = [body.get("system"), body.get("tools"), before]
        bound = unmarked(prefix) if body["model"] in ALWAYS_THINKS else None
        return digest(self.account, body["model"], thinking, bound)

    def _claude(self, body, parts):
        kind = body.get("thinking", {}).get("type")
        thinks = kind in ("adaptive", "enabled") or (not kind and body["model"] in ALWAYS_THINKS)
        streamed, whole = [], []
        for part in parts:
            if isinstance(part, Say):
                whole.append({"type": "text", "text": part.text})
                streamed.append(anthropic_text(part.text))
            elif isinstance(part, Use):
                call = {"type": "tool_use", "id": self._new_id("toolu"), "name": part.name}
                whole.append({**call, "input": part.arguments})
                text = json.dumps(part.arguments) if part.arguments else ""
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in halves(text)]
                streamed.append([{**call, "input": {}}, *deltas])
            elif thinks:
                before = [*body["messages"], {"role": "assistant", "content": [*whole]}]
                signature = self._sign(body, before, part.text)
                whole.append({"type": "thinking", "thinking": part.text, "signature": signature})
                deltas = [{"type": "thinking_delta", "thinking": p} for p in halves(part.text)]
                deltas.append({"type": "signature_delta", "signature": signature})
                streamed.append([{"type": "thinking", "thinking": "", "signature": ""}, *deltas])
        return anthropic(*streamed, stop="tool_use" if has_calls(parts) else "end_turn")

    def _check_gpt(self, body):
        sdk_types.check_responses(body)
        check_openai_format(body.get("text", {}).get("format"))
        check_pdfs(body)
        require(body.get("store") is False, "This test account forbids storing.")
        require("instructions" not in body, "Instructions would never be cached.")
        require(all(tool["strict"] is False for tool in body.get("tools", ())), "Strict schema.")
        require(len(body.get("prompt_cache_key", "")) <= 64, "The cache key is too long.")
        require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens is too low.")
        efforts = GPT_EFFORTS.get(body["model"])
        require(efforts or not body.keys() & {"reasoning", "include"}, "It does not reason.")
        require(body.get("reasoning", {}).get("effort") in (None, *(efforts or ())), "Bad effort.")
        items = body["input"]
        calls, results = (
            [item["call_id"] for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        require(calls == results and len({*calls}) == len(calls), "Calls and outputs must pair.")
        for index, item in enumerate(items):
            require(item.get("type") != "function_call" or "status" in item, "It is altered.")
            if "id" in item:
                owner, output, place = self._issued.get(item["id"], (None, [], 0))
                require(owner == (self.account, body["model"]), "invalid_encrypted_content")
                replayed = items[index - place :][: len(output)]
                require(
                    [*map(comparable, replayed)] == [*map(comparable, output)],
                    f"Item '{item['id']}' of type 'reasoning' was provided without its required "
                    "following item.",
                )

    def _gpt(self, body, parts):
        items = []
        for part in parts:
            if isinstance(part, Say):
                phase = "commentary" if has_calls(parts) else "final_answer"
                items.append(message_item(self._new_id("msg"), part.text, phase))
            elif isinstance(part, Use):
                items.append(call_item(self._new_id("fc"), part.name, part.arguments))
            elif body["model"] in GPT_EFFORTS:
                items.append(reasoning_item(self._new_id("rs"), part.text))
        for place, item in enumerate(items):
            self._issued[item["id"]] = (self.account, body["model"]), items, place
        return responses_stream(*items)

    def _check_gemini(self, body):
        model = body["model"]
        sdk_types.check_gemini({key: body[key] for key in body if key != "model"})
        check_gemini_format(body)
        check_pdfs(body)
        thinking = body["generationConfig"].get("thinkingConfig", {})
        levels = GEMINI_LEVELS.get(model, ())
        require(thinking.get("thinkingLevel") in (None, *levels), "Bad thinking level.")
        require(thinking.get("thinkingBudget") != 0 or "pro" not in model, "Budget 0 is invalid.")
        for function in (f for tool in body.get("tools", ()) for f in tool["functionDeclarations"]):
            require(re.fullmatch(r"[A-Za-z_][\w.:-]{0,127}", function["name"]), "Bad name.")
        waiting, last_role = [], None
        for content in body["contents"]:
            parts, role = content["parts"], content["role"]
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            require(parts and [*map(identity, results)] == waiting, "Results must match calls.")
            require(len(results) in (0, len(parts)), "Results need a turn of their own.")
            require(all(r["response"].keys() <= {"output", "error"} for r in results), "Bad key.")
            calls = [part for part in parts if "functionCall" in part]
            require(not calls or last_role == "user", "A call must follow a user turn.")
            if calls and levels:
                require("thoughtSignature" in calls[0], "A call is missing a thought_signature.")
            for part in (part for part in parts if "thoughtSignature" in part):
                valid = (self._sign_part(model, part), STAND_IN if "functionCall" in part else "")
                require(part["thoughtSignature"] in valid, "Corrupted thought signature.")
            waiting, last_role = [identity(part["functionCall"]) for part in calls], role
        require(last_role == "user", "The last turn must be the user's.")

    def _sign_part(self, model, part):
        content = {key: part[key] for key in part if key != "thoughtSignature"}
        return base64.b64encode(digest(self.account, model, content).encode()).decode()

    def _gemini(self, body, parts):
        streamed = []
        for part in parts:
            if isinstance(part, Use):
                call = {"name": part.name, "args": part.arguments, "id": self._new_id("g")}
                streamed.append({"functionCall": call})
            else:
                flag = {"thought": True} if isinstance(part, Think) else {}
                streamed += [{"text": text, **flag} for text in halves(part.text)]
        # The first call is signed, or else an empty text at the end.
        calls = [part for part in streamed if "functionCall" in part]
        streamed += [] if calls else [{"text": ""}]
        signed = calls[0] if calls else streamed[-1]
        signed["thoughtSignature"] = self._sign_part(body["model"], signed)
        return gemini_stream(*streamed)

    def _chat(self, body, parts):
        chunks = [
            chunk(content=part.text)
            if isinstance(part, Say)
            else piece(part.name, json.dumps(part.arguments), index=index, id=self._new_id("call"))
            for index, part in enumerate(parts)
            if not isinstance(part, Think)
        ]
        return openai(*chunks, finish="tool_calls" if has_calls(parts) else "stop")


def check_claude_thinking(body):
    model, thinking = body["model"], body.get("thinking", {})
    allowed = ["enabled"] if model in TAKES_BUDGET else ["adaptive", CAN_STOP.get(model)]
    require(thinking.get("type") in (None, *allowed), f"{model} refuses {thinking}.")
    effort = body.get("output_config", {}).get("effort")
    require(effort is None or effort in CLAUDE_EFFORTS.get(model, [effort]), "Bad effort.")
    if thinking.get("type") == "enabled":
        require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "Bad budget.")
        replies = [m["content"] for m in reversed(body["messages"]) if m["role"] == "assistant"]
        run = [*itertools.takewhile(lambda blocks: blocks[-1]["type"] == "tool_use", replies)]
        require(not run or run[-1][0]["type"] == "thinking", "It must start with a thinking block.")


def check_chat(body):
    """Enforce Mistral's template: user and assistant alternate, not counting calls and results."""
    sdk_types.check_chat(body)
    check_openai_format(body.get("response_format", {}).get("json_schema"))
    check_pdfs(body)
    messages = [message for message in body["messages"] if message["role"] != "system"]
    roles = [m["role"] for m in messages if m["role"] != "tool" and "tool_calls" not in m]
    require(
        roles == [*itertools.islice(itertools.cycle(["user", "assistant"]), len(roles))],
        "After the optional system message, conversation roles must alternate.",
    )


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = [*value.values()]
    for item in value if isinstance(value, list) else ():
        yield from objects_in(item)


def pdfs_in(body):
    """Return the bytes of each PDF in a request of any protocol."""
    found = []
    for part in objects_in(body):
        if "file_data" in part:
            require(re.fullmatch(r"[^/\\]+\.pdf", part.get("filename", "")), "Bad file name.")
            found.append(part["file_data"].removeprefix("data:application/pdf;base64,"))
        elif "application/pdf" in map(part.get, ("media_type", "mimeType", "mime_type")):
            found.append(part["data"])
    return [base64.b64decode(data, validate=True) for data in found]


def check_pdfs(body, max_pages=1000):
    """Refuse PDFs as Anthropic does, which counts the pages of the whole request."""
    pages = 0
    for data in pdfs_in(body):
        import pypdf

        reader = pypdf.PdfReader(io.BytesIO(data))
        require(not reader.is_encrypted, "The PDF specified is password protected.")
        pages += len(reader.pages)
    require(pages <= max_pages, f"A maximum of {max_pages} PDF pages may be provided.")


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [*map(unmarked, value)] if isinstance(value, list) else value


def comparable(item):
    return {**item, "arguments": json.loads(item.get("arguments", "{}"))}


def identity(call):
    return call["name"], call.get("id")


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def has_calls(parts):
    return any(isinstance(part, Use) for part in parts)


def reasoning_item(id, text):
    summary = [{"type": "summary_text", "text": text}]
    return {"type": "reasoning", "id": id, "summary": summary, "encrypted_content": f"whole-{id}"}


def message_item(id, text, phase="final_answer"):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    said = {"role": "assistant", "status": "completed", "phase": phase, "content": content}
    return {"type": "message", "id": id, **said}


def call_item(id, name, arguments):
    call = {"call_id": f"call_{id}", "name": name, "arguments": json.dumps(arguments)}
    return {"type": "function_call", "id": id, "status": "completed", **call}


def responses_stream(*items, status="completed", **ending):
    """Stream items as OpenAI does. The opening copy of a reasoning item is only partial."""
    response = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []}
    events = [{"type": "response.created", "response": response}]
    for index, item in enumerate(items):
        blank = {"encrypted_content": "partial", "summary": [], "content": [], "arguments": ""}
        opening = {key: blank.get(key, value) for key, value in item.items()}
        kind, text, more = {
            "reasoning": lambda i: ("reasoning_summary_text", i["summary"][0]["text"], "summary"),
            "message": lambda i: ("output_text", i["content"][0]["text"], "content"),
            "function_call": lambda i: ("function_call_arguments", i["arguments"], "content"),
        }[item["type"]](item)
        place = {"output_index": index, "item_id": item["id"], f"{more}_index": 0}
        events += [
            {"type": "response.output_item.added", "output_index": index, "item": opening},
            *({"type": f"response.{kind}.delta", **place, "delta": p} for p in halves(text)),
            {"type": "response.output_item.done", "output_index": index, "item": item},
        ]
    details = {"cached_tokens": 40, "cache_write_tokens": 10}
    usage = {"input_tokens": 150, "output_tokens": 7, "input_tokens_details": details}
    usage |= {"total_tokens": 157, "output_tokens_details": {"reasoning_tokens": 3}}
    final = {**response, "status": status, "output": [*items], "usage": usage, **ending}
    return Response([*events, {"type": f"response.{status}", "response": final}])


def gemini_stream(*parts, finish="STOP"):
    usage = {"promptTokenCount": 150, "cachedContentTokenCount": 40}
    usage |= {"candidatesTokenCount": 4, "thoughtsTokenCount": 3, "totalTokenCount": 157}
    candidates = [{"content": {"role": "model", "parts": [part]}} for part in parts] or [{}]
    candidates[-1]["finishReason"] = finish
    return Response([{"candidates": [one], "usageMetadata": usage} for one in candidates])
