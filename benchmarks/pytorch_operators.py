"""Time PyTorch's operators one by one, compiled beside eager, on one thread, in a Markdown table.

    python benchmarks/pytorch_operators.py [NAME ...] [--special] [--over RATIO]

Each runs at a realistic size, and then at ten times that, for which Dynamo makes the size dynamic.
A figure is planish's best time over eager's, or with --special over its own on ordinary numbers.
"""

import torch
from operator_table import Race, main
from pytorch_operator_cases import FAMILIES


def races(*cases):
    function = cases[0].function
    torch._dynamo.reset()
    # A frame of Python's, for Dynamo compiles no builtin by itself.
    compiled = torch.compile(
        lambda inputs: function(*inputs), backend="planish", options={"fallback": False}
    )
    for case in cases:
        yield Race(compiled, lambda inputs: function(*inputs), case.inputs, case.is_random)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    torch._dynamo.config.capture_scalar_outputs = True
    torch._dynamo.config.allow_rnn = True
    main(__doc__, ["fixed size", "10 times, dynamic"], FAMILIES, races)
