"""The official client against the application, on loopback."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

openai, uvicorn = map(pytest.importorskip, ["openai", "uvicorn"])

from planish.generation.server import app  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of plain completions.
HELLO = [{"role": "user", "content": "hello"}]
HEADERS = {"Authorization": "Bearer key", "Content-Type": "application/json"}


@pytest.fixture(scope="module")
def port(generator):
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        server = uvicorn.Server(uvicorn.Config(generator.app("a/b", "key"), log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


@pytest.fixture
def client(port):
    with openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0
    ) as made:
        yield made


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["a/b"]
    assert client.models.retrieve("a/b").id == "a/b"
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="x")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_completions(client, generator):
    expected = generator.generate(["one", "two ☃"], max_new_tokens=7)
    given = {"model": "a/b", "prompt": ["one", "two ☃"], "max_tokens": 7}
    reply = client.completions.create(**given, n=1, presence_penalty=0)
    assert [(x.text, x.finish_reason) for x in reply.choices] == [
        (x.text, x.finish_reason) for x in expected
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, 14)
    texts = ["", ""]
    for chunk in client.completions.create(**given, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [x.text for x in expected]


def test_chat_reuses_its_history(client, generator):
    messages = [{"role": "system", "content": "a long preamble " * 8}, *HELLO]
    given = {"model": "a/b", "messages": messages, "max_completion_tokens": 9}
    answer = client.chat.completions.create(**given).choices[0].message
    assert answer.content == generator.chat(messages, max_new_tokens=9).text
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**given, stream=True, stream_options=usage)
    assert "".join(x.choices[0].delta.content for x in chunks) == answer.content
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.usage.prompt_tokens_details.cached_tokens >= 128
    with client.chat.completions.stream(**given) as stream:
        joined = stream.until_done().current_completion_snapshot.choices[0].message
    assert (joined.role, joined.content) == ("assistant", answer.content)
    client.chat.completions.create(**given | {"messages": [*messages, answer, *HELLO]})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"n": 2}, "'n'"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 1}, "frequency_penalty"),
        ({"extra_body": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"temperature": -1}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text"),
        ({"messages": [{"role": "user", "content": "x" * 2000}]}, "limit"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_honoured_is_refused(client, given, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**{"model": "a/b", "messages": HELLO} | given)
    assert cause in refusal.value.body["message"]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/v1/completions", "{", {}, 400),
        ("/v1/completions", "[" * 100_000, {}, 400),
        ("/v1/completions", '{"prompt": {"a": 1}}', {}, 400),
        ("/v1/completions", "", {"Content-Length": str(1 << 40)}, 413),
        ("/v1/completions", '{"prompt": "a"}', {"Content-Type": "text/plain"}, 415),
        ("/v1/embeddings", "{}", {}, 404),
    ],
    ids=lambda x: str(x)[:20],
)
def test_bad_requests_get_errors_in_the_apis_form(port, path, body, headers, status):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", path, body, HEADERS | headers)
    response = connection.getresponse()
    assert response.status == status and json.load(response)["error"]["message"]
    connection.close()


def test_a_full_queue_says_so_and_a_hang_up_frees_its_place(client, port, generator, monkeypatch):
    monkeypatch.setattr(app, "MOST_WAITING", 1)
    engine, connection = generator._engine, HTTPConnection("127.0.0.1", port)
    with engine._lock:
        connection.request("POST", "/v1/completions", '{"prompt": "a"}', HEADERS)
        wait_until(lambda: engine.scheduler.waiting)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="a/b", prompt="b")
        [request] = engine.scheduler.waiting
        connection.close()
        wait_until(lambda: request.is_cancelled)
    wait_until(lambda: not engine.scheduler.waiting)
    assert len(request.tokens) == 1


def test_64_clients_of_which_some_hang_up(client, generator):
    options = [{"temperature": n % 3, "seed": n, "top_p": 0.9} for n in range(64)]
    prompts = [f"client {n} " * (n % 9 + 1) for n in range(64)]

    def ask(n):
        length = {"max_tokens": 25} if n % 4 else {"extra_body": {"ignore_eos": True}}
        given = {"model": "a/b", "prompt": prompts[n], "stream": True}
        with client.completions.create(**given, **length, **options[n]) as stream:
            return "".join(x.choices[0].text for x in stream) if n % 4 else next(stream)

    with ThreadPoolExecutor(64) as pool:
        answers = [*pool.map(ask, range(64))]
    pages = generator._engine.scheduler.pages
    wait_until(lambda: pages.available == pages.count)
    for n in (n for n in range(64) if n % 4):
        [alone] = generator.generate([prompts[n]], max_new_tokens=25, **options[n])
        assert answers[n] == alone.text
