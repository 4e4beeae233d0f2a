"""The Starlette application: checks each request, hands it to the engine, and relays its text."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, Protocol

from starlette import requests as http
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from planish.errors import ExecutionError, PlanishError
from planish.generation.engine import Engine
from planish.generation.request import Request
from planish.generation.server.protocol import ApiError, Query, Reply

MOST_BODY_BYTES = 4 << 20
MOST_WAITING = 256

_Handler = Callable[[http.Request], Awaitable[Response]]


class MakeRequest(Protocol):
    def __call__(self, prompt: Any, options: Any, *, is_chat: bool) -> Request: ...


class Server:
    def __init__(
        self, engine: Engine, request: MakeRequest, name: str, api_key: str | None
    ) -> None:
        self._engine, self._request, self._name, self._api_key = engine, request, name, api_key
        self._model = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "planish",
        }

    def app(self) -> Starlette:
        routes: dict[str, tuple[str, _Handler]] = {
            "/v1/models": ("GET", self._models),
            "/v1/models/{name:path}": ("GET", self._models),
            "/v1/completions": ("POST", partial(self._complete, is_chat=False)),
            "/v1/chat/completions": ("POST", partial(self._complete, is_chat=True)),
        }
        return Starlette(
            routes=[Route(path, each, methods=[method]) for path, (method, each) in routes.items()],
            exception_handlers=dict.fromkeys(
                [ApiError, PlanishError, HTTPException, 500], _refusal
            ),
        )

    async def _models(self, call: http.Request) -> Response:
        self._authorise(call)
        if (name := call.path_params.get("name")) is None:
            return _json({"object": "list", "data": [self._model]})
        if name != self._name:
            raise ApiError(f"this server has only {self._name!r}", 404, "model", "model_not_found")
        return _json(self._model)

    async def _complete(self, call: http.Request, *, is_chat: bool) -> Response:
        self._authorise(call)
        self._check_queue(1)
        query = Query.of(await _body_of(call), self._name, is_chat=is_chat)
        make = partial(self._request, options=query.options, is_chat=is_chat)
        requests = await asyncio.to_thread(lambda: [*map(make, query.prompts)])
        self._check_queue(len(requests))
        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_change() -> None:
            with contextlib.suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(changed.set)

        for request in requests:
            request.on_change = on_change
            self._engine.submit(request)
        self._engine.run_in_background()
        return _Answer(Reply(query, self._name, requests), changed)

    def _authorise(self, call: http.Request) -> None:
        given = call.headers.get("authorization", "").encode("latin-1")
        if self._api_key and not hmac.compare_digest(given, f"Bearer {self._api_key}".encode()):
            raise ApiError("the API key is missing or wrong", 401, code="invalid_api_key")

    def _check_queue(self, more: int) -> None:
        if len(self._engine.scheduler.waiting) + more > MOST_WAITING:
            raise ApiError("the queue is full; try again later", 429, code="queue_full")


class _Answer(Response):
    """Sends a reply as its requests advance. If the client hangs up, they are cancelled."""

    def __init__(self, reply: Reply, changed: asyncio.Event) -> None:
        super().__init__()
        self._reply, self._requests, self._changed = reply, reply.requests, changed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = (
            self._stream(send)
            if self._reply.query.is_streamed
            else self._send(scope, receive, send)
        )
        tasks = [asyncio.ensure_future(each) for each in (answer, _hang_up(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(OSError):  # Sending met the hang-up first.
                done.pop().result()
        finally:
            for request in self._requests:
                request.is_cancelled = True
            for task in tasks:
                task.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._chunks():
                pass
            response = _json(self._reply.whole())
        except Exception as error:
            response = await _refusal(None, error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

        async def event(data: str, *, is_last: bool = False) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        try:
            if self._reply.query.is_chat:
                await event(json.dumps(self._reply.first_chunk()))
            async for chunk in self._chunks():
                await event(json.dumps(chunk))
            if self._reply.query.wants_usage:
                await event(json.dumps(self._reply.last_chunk()))
        except OSError:
            raise
        except Exception as error:
            await event(json.dumps(_as_api_error(error).body))
        await event("[DONE]", is_last=True)

    async def _chunks(self) -> AsyncIterator[dict[str, Any]]:
        unfinished = dict(enumerate(self._requests))
        while unfinished:
            self._changed.clear()
            for index, request in [*unfinished.items()]:
                is_done = request.is_done  # Read first: its last piece comes before it is done.
                pieces = [request.pieces.popleft() for _ in range(len(request.pieces))]
                if pieces:
                    yield self._reply.chunk(index, "".join(pieces), None)
                if is_done:
                    yield self._reply.chunk(
                        index, "", unfinished.pop(index).completion().finish_reason
                    )
            if unfinished:
                await self._changed.wait()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _body_of(call: http.Request) -> Any:
    # A web page can post any other type to a server on this machine without asking first.
    if call.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the Content-Type must be application/json", 415)
    too_large = ApiError(f"the body is larger than {MOST_BODY_BYTES >> 20} MiB", 413)
    if int(call.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in call.stream():
            body += part
            if len(body) > MOST_BODY_BYTES:
                raise too_large
        return json.loads(body)
    except (ValueError, RecursionError, http.ClientDisconnect) as error:
        raise ApiError(f"the body is not JSON: {error}") from None


def _json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def _refusal(_: object, error: Exception) -> Response:
    refusal = _as_api_error(error)
    return _json(refusal.body, refusal.status)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.detail, error.status_code)
    if isinstance(error, PlanishError):
        return ApiError(str(error), 500 if isinstance(error, ExecutionError) else 400)
    logging.getLogger("planish").error("a request failed", exc_info=error)
    return ApiError("the server failed on this request; its log has the cause", 500)
