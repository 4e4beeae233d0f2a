"""One test has a real cluster of two nodes, for starting one takes long. It is all on loopback."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.rows import WORDS, assert_rows, encoder, sentences

import planish
from planish.cli.main import main

FILES, ROWS = 10, 200


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    for check in ("READY", "HEALTH"):  # On a busy machine Serve would give up on its own proxy.
        monkeypatch.setenv(f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S", "120")
    import ray
    from ray.cluster_utils import Cluster

    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    # Even with statistics off, this server would ask the clouds' metadata addresses where it is.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    nodes = Cluster(shutdown_at_exit=False, enable_token_auth=False)
    try:
        for name in ("first", "second"):
            with monkeypatch.context() as node:
                node.setenv("PLANISH_CACHE", str(tmp_path / name))
                nodes.add_node(num_cpus=2, resources={name: 1}, include_dashboard=False)
        ray.init(nodes.address)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


@pytest.mark.filterwarnings("ignore:Using extra keyword arguments on `Field`")  # Within Ray Serve.
def test_on_a_cluster_of_two_nodes(cluster, tmp_path):
    model, meaning = encoder(width=256, layers=4)
    onnx.save(model, "model.onnx")
    check_workers_share_a_program(planish.compile(model), tmp_path)
    check_map_batches(model, meaning)
    check_serving(meaning)
    check_serving_text(tmp_path / "llama")
    check_the_command_outlives_a_worker_and_a_node(cluster)
    check_the_command_names_a_bad_row(cluster)


def test_an_address_where_nobody_listens_is_refused(tmp_path):
    onnx.save(encoder()[0], tmp_path / "model.onnx")
    pq.write_table(pa.table({"ids": [[1]]}), tmp_path / "in.parquet")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*deaf.getsockname())
        assert f"cannot reach Ray at '{address}'" in refusal("in.parquet", address, tmp_path)


def refusal(inputs, address, folder=None):
    arguments = ["run", "model.onnx", "--inputs", inputs, "--output", "none", "--ray", address]
    command = [sys.executable, "-m", "planish", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    return done.stderr


def check_workers_share_a_program(program, folder):
    import ray

    @ray.remote
    def look(program):
        [variant] = program._variants
        address = max(variant.weights.values(), key=np.size).ctypes.data
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(x, 16) for x in line.split()[0].split("-"))
            if start <= address < end:
                mapped = line.split()[-1]
        program.calls = getattr(program, "calls", 0) + 1
        return os.getpid(), program.calls, program._device.threads, mapped

    sent = ray.put(program)
    for node, cores in [("first", 1), ("second", 2)]:
        task = look.options(num_cpus=cores, resources={node: 0.1})
        pids, calls, threads, files = zip(
            *ray.get([task.remote(sent) for _ in range(6)]), strict=True
        )
        assert calls.count(1) == len(set(pids)) < len(pids)
        assert set(threads) == {min(cores, program._device.threads)}
        assert set(files) == set(map(str, (folder / node).glob("programs/*.planish")))
        assert len(set(files)) == 1


def check_map_batches(model, meaning):
    import ray

    rows = sentences(40)
    items = [{"id": place, "ids": np.array(ids)} for place, ids in enumerate(rows)]
    mapped = ray.data.from_items(items, override_num_blocks=2).map_batches(
        planish.Predictor,
        fn_constructor_args=[ray.remote(planish.compile).remote(model.SerializeToString())],
        batch_size=16,
        num_cpus=1,
    )
    found = sorted(mapped.take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in found] == list(range(len(rows)))
    assert_rows({name: [row[name] for row in found] for name in found[0]}, rows, meaning)


def check_serving(meaning):
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(row):
        try:
            answer = opener.open(f"http://127.0.0.1:{port}", json.dumps(row).encode(), 120)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, json.load(answer)

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/serve.py"))
    serve.start("HeadOnly", {"host": "127.0.0.1", "port": port})
    try:
        serve.run(example["application"]("model.onnx"))
        rows = sentences(12)
        requests = [{"ids": [WORDS]}, {"text": "?"}, *({"ids": ids} for ids in rows)]
        with ThreadPoolExecutor(len(requests)) as pool:
            statuses, answers = zip(*pool.map(post, requests), strict=True)
    finally:
        serve.shutdown()
    assert statuses == (400, 400, *[200] * len(rows))
    assert "index" in answers[0]["error"]
    assert_rows({name: [x[name] for x in answers[2:]] for name in answers[2]}, rows, meaning)


def check_serving_text(folder):
    import openai
    from ray import serve
    from support.language_models import byte_tokenizer, greedy, small_model

    (model := small_model()).save_pretrained(folder)
    (tokenizer := byte_tokenizer()).save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def build():
        return planish.Generator(folder).app("small")

    serve.start("HeadOnly", {"host": "127.0.0.1", "port": port})
    try:
        serve.run(serve.deployment(serve.ingress(build)()).bind())
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        given = {"model": "small", "messages": [{"role": "user", "content": "a"}], "max_tokens": 5}
        whole = client.chat.completions.create(**given).choices[0].message.content
        chunks = client.chat.completions.create(**given, stream=True)
        streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    finally:
        serve.shutdown()
    expected = greedy(model, tokenizer("user: a\nassistant:")["input_ids"], 5)
    assert whole == streamed == tokenizer.decode(expected)


def check_the_command_outlives_a_worker_and_a_node(cluster):
    Path("in").mkdir()
    for file in range(FILES):
        ids, numbers = sentences(ROWS, (60, 64), file), range(file * ROWS, (file + 1) * ROWS)
        pq.write_table(pa.table({"id": numbers, "ids": ids}), f"in/{file}.parquet")
    arguments = ["run", "model.onnx", "--inputs", "in", "--batch-size", "4", "--output"]
    assert main([*arguments, "alone"]) == 0

    command = [sys.executable, "-m", "planish", *arguments, "out", "--ray", cluster.address]
    with subprocess.Popen(command) as job:
        try:
            worker = stop_a_busy_worker(cluster.head_node, job)
            assert Path("out/_INCOMPLETE").exists()
            worker.kill()
            cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
            assert job.wait(300) == 0
        finally:
            job.kill()
    assert sorted(os.listdir("out")) == sorted(os.listdir("in"))
    assert pq.read_table("out")["id"].to_pylist() == list(range(FILES * ROWS))
    assert pq.read_table("out").equals(pq.read_table("alone"))


def check_the_command_names_a_bad_row(cluster):
    pq.write_table(pa.table({"ids": [*sentences(300), [WORDS]]}), "bad.parquet")
    assert "error: 'bad.parquet', row 300: " in refusal("bad.parquet", cluster.address)


def stop_a_busy_worker(node, job):
    """Once some results are written, return a worker that is frozen in the middle of a part."""
    [raylet] = node.all_processes["raylet"]
    while job.poll() is None:
        time.sleep(0.005)
        if Path("out/0.parquet").exists():
            for worker in filter(is_busy, psutil.Process(raylet.process.pid).children()):
                worker.send_signal(signal.SIGSTOP)
                if is_busy(worker):
                    return worker
                worker.send_signal(signal.SIGCONT)
    pytest.fail("the job ended before any worker was seen at work")


def is_busy(worker):
    """Ray names a process after its task."""
    try:
        return "ray::_run" in " ".join(worker.cmdline())
    except psutil.NoSuchProcess:
        return False
