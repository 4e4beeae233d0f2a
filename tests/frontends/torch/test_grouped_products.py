import numpy as np
import torch
from torch.export import Dim, export

import planish


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(4, 24, 16, dtype=torch.bfloat16))

    def forward(self, x, ends):
        return torch._grouped_mm(x.bfloat16(), self.weights.transpose(1, 2), ends).float()


def test_each_row_goes_through_its_own_expert():
    model, traced = Experts(), (torch.randn(8, 16), torch.tensor([2, 4, 6, 8], dtype=torch.int32))
    program = planish.compile(export(model, traced, dynamic_shapes=[{0: Dim.AUTO}, None]))
    x = torch.randn(11, 16)
    [actual] = program.run({"x": x.numpy(), "ends": np.int32([0, 3, 3, 10])}).values()
    x, weights = x.bfloat16().float(), model.weights.detach().float()
    expected = torch.cat([x[:3] @ weights[1].T, x[3:10] @ weights[3].T, torch.zeros(1, 24)])
    np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-5)
