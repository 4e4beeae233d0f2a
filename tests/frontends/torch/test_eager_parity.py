"""Where PyTorch's decompositions, or wider arithmetic, would differ from eager mode."""

import pytest
import torch
from support.pytorch import Function, assert_same, compiled, fresh_inference
from torch.export import Dim, export
from torch.nn import functional as F

import planish


@pytest.fixture(autouse=True)
def _inference():
    with fresh_inference():
        yield


def exported(function, *examples, dynamic=()):
    """Return a function of tensors that runs the exported program."""
    shapes = {"x": tuple(dict.fromkeys(dynamic, Dim.AUTO) for _ in examples)}
    program = planish.compile(export(Function(function), examples, dynamic_shapes=shapes))

    def run(*tensors):
        feeds = {port.name: x.numpy() for port, x in zip(program.inputs, tensors, strict=True)}
        return [torch.from_numpy(y) for y in program.run(feeds).values()]

    return run


def test_long_running_totals():
    def function(x):
        return x.cumsum(0), (1 + x * 1e-5).cumprod(0), x.view(-1, 4).cumsum(0), x.half().cumsum(0)

    x = torch.full((200_000,), 0.1)
    actual, expected = compiled(function)(x), function(x)
    torch.testing.assert_close(actual[:3], expected[:3], rtol=1e-6, atol=0)
    torch.testing.assert_close(actual[3], x.half().double().cumsum(0).half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tests_of_16_bit_values(dtype):
    def function(x):
        y = x * 300 / 300 if dtype is torch.float16 else x * 1.7
        return (
            (y.isinf(), y.nan_to_num(), y.mean().isfinite(), y.float().clamp(max=500), y == x),
            ((x * 0.1).long(), (x * 0.1).floor(), (x + 4096).argsort(stable=True)),
            ((1 - x.clamp(max=0.9999)).log(), (1 - F.hardtanh(x, 0, 0.9999)).log()),
            (torch.full((40,), 300, dtype=dtype) * 300).isinf(),
        )

    x = torch.tensor([1, 0.5, 10, 30, 200, 300, 290, 0], dtype=dtype)
    assert_same(compiled(function)(x), function(x), error=0)


def test_int32_arithmetic_on_sizes_wraps():
    def function(x):
        size = torch.tensor(x.shape[0], dtype=torch.int32)
        large = size * 100_000_000
        return x + large.float(), x + large // 7, x + (large < 0), x + (large * size).long()

    fast = compiled(function, dynamic=True)
    for count in (3, 30, 70):
        x = torch.zeros(count, dtype=torch.int32)
        assert_same(fast(x), function(x), error=0)


def test_ldexp():
    def function(x, exponents):
        types = torch.float16, torch.float32, torch.float64
        return [x.to(dtype).ldexp(exponents) for dtype in types], x.ldexp(exponents / 100)

    x = torch.tensor([1e-3, 1e3, 0, 1e-30, 1e30, 1e-310, 1e300, 3], dtype=torch.float64)[:, None]
    exponents = torch.tensor([0, 20, -26, 150, -160, 2000, -2050, 1 << 20, -1 << 20])
    actual, expected = compiled(function)(x, exponents), function(x, exponents)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)


def resized(x):
    return [
        F.interpolate(x, scale_factor=scale, mode=mode, antialias=antialias)
        for scale, mode, antialias in [
            (1.01, "nearest", False),
            ((3, 2.02), "nearest", False),
            (1.01, "nearest-exact", False),
            ((1.5, 1.01), "bilinear", False),
            (1.01, "bicubic", False),
            (1.01, "bicubic", True),
        ]
    ]


@pytest.mark.parametrize("shape", [(1, 2, 8, 40), (1, 2, 90, 49)])
def test_interpolate_by_a_scale_that_rounds_away(shape):
    x = torch.randn(shape)
    assert_same(compiled(resized)(x), resized(x), error=1e-3)


def test_interpolate_on_either_side_of_the_size_where_a_scale_counts():
    def function(x):
        return F.interpolate(x, scale_factor=1.05, mode="linear")

    short, long = torch.randn(1, 2, 19), torch.randn(1, 2, 20)
    fast, program = compiled(function, dynamic=True), exported(function, short, dynamic=[2])
    for x in (short, long):
        assert_same(fast(x), function(x))
    assert_same(program(short[..., 1:].clone()), function(short[..., 1:]))
    with pytest.raises(planish.PlanishError, match="interpolate"):
        program(long)


def test_exported_interpolate():
    x = torch.randn(1, 2, 8, 40)
    assert_same(exported(resized, x)(x), resized(x), error=1e-3)


@pytest.mark.parametrize("axes", [(), (0,), ((0, 1),)])
def test_squeeze_of_a_dynamic_size_of_one_is_refused(axes):
    program = exported(lambda x: x.squeeze(*axes).softmax(0), torch.randn(3, 4), dynamic=[0])
    x = torch.randn(2, 4)
    assert_same(program(x), x.softmax(0))
    with pytest.raises(planish.PlanishError, match="squeeze"):
        program(x[:1])


INDEXED = {
    "index_add": lambda x, ids: x.index_add(0, ids, x[:2], alpha=2),
    "index_copy": lambda x, ids: x.index_copy(1, ids, x[:, :2]),
    "one_hot": lambda x, ids: F.one_hot(ids, 4),
    "nll_loss": lambda x, ids: F.nll_loss(x[:2], ids),
    "multi_margin_loss": lambda x, ids: F.multi_margin_loss(x[:2], ids),
    "max_unpool": lambda x, ids: F.max_unpool1d(x[None, :1, :2], ids[None, None], 2),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_that_eager_mode_refuses_is_an_error(name):
    function, x, ids = INDEXED[name], torch.randn(4, 4), torch.tensor([3, 1])
    for fast in (compiled(function), exported(function, x, ids)):
        assert_same(fast(x, ids), function(x, ids))
        for bad in (torch.tensor([0, -1]), torch.tensor([4, 0])):
            with pytest.raises((IndexError, RuntimeError)):
                function(x, bad)
            with pytest.raises(planish.PlanishError):
                fast(x, bad)


@pytest.mark.filterwarnings("error:planish")
def test_a_branch_on_sizes_is_refused_where_it_would_go_the_other_way(tmp_path):
    def function(x, y):
        is_usual = x.shape[0] % 2 == 0 and max(x.shape[0], y.shape[0]) < 1.5 * y.shape[0]
        return x + y.sum() if is_usual else x

    auto = {"x": ({0: Dim.AUTO},) * 2}
    model = export(Function(function), (torch.ones(4), torch.ones(5)), dynamic_shapes=auto)
    planish.compile(model).save(tmp_path / "model.planish")
    program = planish.load(tmp_path / "model.planish")

    def run(*sizes):
        arrays = (torch.ones(size).numpy() for size in sizes)
        return program.run(dict(zip([x.name for x in program.inputs], arrays, strict=True)))

    assert [y.tolist() for y in run(6, 7).values()] == [[8] * 6]
    for sizes in [(5, 7), (8, 3)]:
        with pytest.raises(planish.PlanishError, match="exported for sizes"):
            run(*sizes)


def test_derived_dimensions_are_checked():
    half = Dim("half")
    shapes = {"x": ({0: 2 * half + 1}, {0: half})}
    model = Function(lambda x, y: x + y.sum() if x.shape[0] % 2 else x)
    program = planish.compile(export(model, (torch.ones(7), torch.ones(3)), dynamic_shapes=shapes))
    x, y = (port.name for port in program.inputs)
    ones = torch.ones(9).numpy()
    assert [z.tolist() for z in program.run({x: ones, y: ones[:4]}).values()] == [[5] * 9]
    for long, short in [(8, 3), (9, 3)]:
        with pytest.raises(planish.PlanishError, match="exported for"):
            program.run({x: ones[:long], y: ones[:short]})


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_nearest_upsampling_by_powers_of_two(mode, layout):
    def function(x):
        scales = [2, (1, 1), (4, 2)]
        return [F.interpolate(x, scale_factor=scale, mode=mode) for scale in scales]

    x = torch.randn(2, 5, 6, 7).contiguous(memory_format=layout)
    for fast in compiled(function), compiled(function, dynamic=True):
        results = fast(x)
        assert_same(results, function(x))
        assert [y.stride() for y in results] == [y.stride() for y in function(x)]
        assert results[1].data_ptr() != x.data_ptr()
