"""OpenAI's chat API on Ray Serve, with one scheduler for each replica.

Usage: python examples/ray_serve.py FOLDER [--replicas 2] [--gpus 1] [--port 8000]

It needs `pip install "ray[serve]" "graphexec[text]"`, and the folder, on every node. Ray joins the
cluster at RAY_ADDRESS, or starts one on this machine. It also routes the requests, and restarts a
replica that dies. There are no keys, so by default it listens only on loopback.
"""

import argparse
import asyncio
import json
import threading
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import jinja2
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

import graphexec
from graphexec.text import TextRequest, TextScheduler

Json = dict[str, Any]

# These go to the scheduler as they are. OpenAI lacks the last three.
SETTINGS = ("temperature", "top_p", "seed", "top_k", "min_p", "repetition_penalty")
OTHERS = ("model", "messages", "user", "max_tokens", "max_completion_tokens", "stop", "logit_bias")
KNOWN = {*SETTINGS, *OTHERS, "response_format", "stream", "stream_options"}
# Any other parameter is refused, unless it has the value under which it does nothing.
NEUTRAL = {"n": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False, "store": False}
BAD_REQUESTS = (graphexec.Error, jinja2.TemplateError, AttributeError, TypeError, ValueError)


def text_of(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    if any(part["type"] != "text" for part in content):
        raise ValueError("a message can hold only text")
    return "".join(part["text"] for part in content)


def schema_of(form: Json) -> Json | None:
    if form["type"] == "json_schema":
        return dict(form["json_schema"]["schema"])
    return {"text": None, "json_object": {"type": "object"}}[form["type"]]


def submit(model: TextScheduler, body: Json) -> TextRequest:
    for name, value in body.items():
        if name not in KNOWN and value != NEUTRAL.get(name):
            raise ValueError(f"'{name}' is not supported")
    return model.submit(
        [message | {"content": text_of(message["content"])} for message in body["messages"]],
        body.get("max_completion_tokens", body.get("max_tokens")),
        schema=schema_of(body.get("response_format", {"type": "text"})),
        stop_text=body.get("stop", ()),
        bias={int(id): bias for id, bias in body.get("logit_bias", {}).items()} or None,
        **{name: body[name] for name in SETTINGS if name in body},
    )


async def pieces_of(answer: TextRequest) -> AsyncIterator[str]:
    """To OpenAI's clients a full context is a limit like any other."""
    try:
        async for piece in answer:
            yield piece
    except (graphexec.ContextFull, graphexec.PoolEmpty):
        return


def choice_of(answer: TextRequest, **members: Any) -> Json:
    return {"index": 0, "finish_reason": "stop" if answer.is_complete else "length"} | members


def usage_of(answer: TextRequest) -> Json:
    counts = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.new_tokens}
    return counts | {"total_tokens": sum(counts.values())}


async def events_of(answer: TextRequest, head: Json, has_usage: bool) -> AsyncIterator[str]:
    def event(**members: Any) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | members)}\n\n"

    def delta(**members: Any) -> str:
        return event(choices=[choice_of(answer, delta=members, finish_reason=None)])

    try:
        yield delta(role="assistant", content="")
        async for piece in pieces_of(answer):
            yield delta(content=piece)
        yield event(choices=[choice_of(answer, delta={})])
        if has_usage:
            yield event(choices=[], usage=usage_of(answer))
    except graphexec.Error as error:
        yield event(error={"message": str(error)})
    finally:
        answer.cancel()  # if the client has gone
    yield "data: [DONE]\n\n"


def refusal(status: int, message: str) -> Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind}}, status)


class Chat:
    """A replica. With no providers named, it takes the best device that Ray has left it."""

    def __init__(self, folder: Path, threads: int, **options: Any) -> None:
        settings = graphexec.SessionOptions(intra_op_num_threads=threads)
        self.model = TextScheduler(folder, settings, **options)
        self.name = folder.name

    async def __call__(self, request: Request) -> Response:
        route = (request.method, request.url.path)
        if route == ("GET", "/v1/models"):
            entry = {"id": self.name, "object": "model", "created": 0, "owned_by": "graphexec"}
            return JSONResponse({"object": "list", "data": [entry]})
        if route != ("POST", "/v1/chat/completions"):
            return refusal(404, "there are only /v1/models and /v1/chat/completions")
        try:
            return await self.complete(await request.json())
        except (graphexec.OutOfMemory, graphexec.DeviceError) as error:
            return refusal(500, str(error))
        except KeyError as error:
            return refusal(400, f"{error} is missing or not known")
        except BAD_REQUESTS as error:
            return refusal(400, str(error))

    async def complete(self, given: Json) -> Response:
        body = {name: value for name, value in dict(given).items() if value is not None}
        if body["model"] != self.name:
            return refusal(404, f"the only model is '{self.name}'")
        has_usage = dict(body.get("stream_options", {})).get("include_usage", False)
        answer = await asyncio.to_thread(submit, self.model, body)  # tokenising takes a while
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        head["model"] = self.name
        if body.get("stream"):
            events = events_of(answer, head, has_usage)
            return StreamingResponse(events, media_type="text/event-stream")
        text = "".join([piece async for piece in pieces_of(answer)])
        choice = choice_of(answer, message={"role": "assistant", "content": text})
        whole = {"object": "chat.completion", "choices": [choice], "usage": usage_of(answer)}
        return JSONResponse(head | whole)


def start() -> None:
    parser = argparse.ArgumentParser(description="OpenAI's chat API on Ray Serve.")
    parser.add_argument("folder", type=Path, help="its name is the model's")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--cpus", type=int, default=1, help="for each replica")
    parser.add_argument("--gpus", type=float, default=0, help="for each replica")
    parser.add_argument("--batch", type=int, default=64, help="the most requests that one runs")
    parser.add_argument("--kv-pool", type=int, default=0, help="the most tokens that one caches")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    replicas = serve.deployment(Chat).options(
        num_replicas=options.replicas,
        max_ongoing_requests=2 * options.batch,
        ray_actor_options={"num_cpus": options.cpus, "num_gpus": options.gpus},
    )
    serve.start(http_options={"host": options.host, "port": options.port})
    folder = options.folder.resolve()
    serve.run(replicas.bind(folder, options.cpus, batch=options.batch, kv_pool=options.kv_pool))


if __name__ == "__main__":
    start()
    threading.Event().wait()
