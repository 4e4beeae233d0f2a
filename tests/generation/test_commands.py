import io
import signal
import subprocess
import sys

import pytest

from planish.errors import without_controls


def test_generate_streams_an_answer_and_its_rate(cli, folder, generator):
    outcome = cli("generate", folder, "hi", "--max-new-tokens", 8)
    answer = generator.chat([{"role": "user", "content": "hi"}], max_new_tokens=8)
    assert (outcome.status, outcome.out) == (0, without_controls(f"{answer.text}\n"))
    assert "8 tokens" in outcome.err and "tokens/s" in outcome.err


def test_with_no_prompt_it_chats(cli, folder, generator, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n"))
    messages, expected = [], ""
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        text = generator.chat(messages, max_new_tokens=4).text
        messages.append({"role": "assistant", "content": text})
        expected += f"{text}\n"
    assert cli("generate", folder, "--max-new-tokens", 4).out == without_controls(expected)


def test_a_folder_with_no_model_is_bad_input(cli, tmp_path, llama):
    assert "no such folder" in cli("generate", tmp_path / "absent", "hi").err
    outcome = cli("generate", tmp_path, "hi")
    assert outcome.status == 2 and "cannot read" in outcome.err


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of plain completions.
def test_serve_listens_on_loopback_until_interrupted(folder, generator):
    openai = pytest.importorskip("openai")
    command = [sys.executable, "-m", "planish", "serve", folder, "--port", "0", "--name", "m"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "serving at" in line).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=url, api_key="none")
            reply = client.completions.create(model="m", prompt="a", max_tokens=3)
            assert reply.choices[0].text == generator.generate(["a"], max_new_tokens=3)[0].text
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait(30)
