"""Writes a profile in Chrome's trace format, for Perfetto or chrome://tracing."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from planish.system.disk import replacing
from planish.tools.inspection.breakdown import Breakdown
from planish.tools.inspection.profile import Profile


def write_trace(path: Path, breakdown: Breakdown, profile: Profile) -> None:
    """The kernels and the host calls lie end to end."""
    steps = {step.node: step for step in breakdown.steps}
    events: list[dict[str, Any]] = []
    start = 0.0
    for span in profile.spans:
        step, duration = steps[span.node], span.seconds * 1e6
        events.append(
            {
                "name": f"{step.number} {step.operators or step.kind}",
                "cat": step.kind,
                "ph": "X",
                "ts": start,
                "dur": duration,
                "pid": 1,
                "tid": 1,
                "args": {"result": step.result, "nodes": list(step.origins)},
            }
        )
        start += duration
    with replacing(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())
