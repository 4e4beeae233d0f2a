"""Serve a model over HTTP with Ray Serve, which gathers requests into batches.

pip install "ray[serve]" && python examples/serve.py model.onnx [--replicas 2] [--threads 1]
curl localhost:8000 --json '{"x": [0.5, 1.5]}'

A request is one row: each input without its batch axis. So is the answer.
"""

import argparse
import asyncio
import json

import ray
from ray import serve
from starlette.responses import JSONResponse, Response

import planish

BATCH_SIZE = 32


@serve.deployment(max_ongoing_requests=2 * BATCH_SIZE)
class Model:
    def __init__(self, program):
        program = ray.get(program)
        self.predictor = planish.Predictor(program)
        self.names = {port.name for port in program.inputs}

    async def __call__(self, request):
        try:
            row = await request.json()
        except ValueError:
            row = None
        if not isinstance(row, dict) or row.keys() != self.names:
            return refusal(f"expected a JSON object with the keys {sorted(self.names)}")
        return await self.batched(row)

    @serve.batch(max_batch_size=BATCH_SIZE, batch_wait_timeout_s=0.005)
    async def batched(self, rows):
        # A run releases the GIL, so the next batch gathers meanwhile.
        return await asyncio.to_thread(self.answers, rows)

    def answers(self, rows):
        try:
            results = self.predictor({name: [row[name] for row in rows] for name in self.names})
        except planish.PlanishError as error:
            if len(rows) == 1:
                return [refusal(str(error))]
            # One bad request must not fail those that came with it.
            return [self.answers([row])[0] for row in rows]
        return [answer({name: x[i] for name, x in results.items()}) for i in range(len(rows))]


def answer(row):
    """Unlike JSONResponse, `json` can write NaN and Infinity."""
    text = json.dumps(row, default=lambda array: array.tolist())
    return Response(text, media_type="application/json")


def refusal(reason):
    return JSONResponse({"error": reason}, status_code=400)


def application(model, replicas=1, threads=1):
    """Compile once, here. The replicas on a node share one copy of the weights."""
    sized = Model.options(num_replicas=replicas, ray_actor_options={"num_cpus": threads})
    return sized.bind(ray.put(planish.compile(model)))


def main():
    parser = argparse.ArgumentParser(description="Serve a model at http://localhost:8000.")
    parser.add_argument("model")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="for each replica")
    arguments = parser.parse_args()
    serve.run(application(arguments.model, arguments.replicas, arguments.threads), blocking=True)


if __name__ == "__main__":
    main()
