"""Runs the samples of PyTorch's own OpInfo database through planish, with no fallback."""

import contextlib
import random
import warnings

import torch
from support.pytorch import Function
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import planish
from planish.frontends.torch.tensors import as_array, as_tensor
from planish.integrations.torch.backend import backend

# Dynamo cannot trace the wrapper that seeds random operators; `outcome` seeds them itself.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPERATORS = {op.full_name: op for op in database.op_db}
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
LEAVE_TIES_OPEN = ("topk", "kthvalue", "mode")


def samples_of(op, dtype, count, seed=0):
    """Return a seeded choice of an operator's samples, or with no `count` all of them."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    samples = list(op.sample_inputs("cpu", dtype))
    return random.Random(seed).sample(samples, min(count or len(samples), len(samples)))


def outcome(op, sample, dynamic=False, exported=False):
    """Return "right", "unsupported", "wrong" or "untraced", and what is to be said of it.

    A sample is untraced if PyTorch itself cannot run it, or capture it as one graph. It goes
    through torch.compile, or if `exported` through torch.export.
    """
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    operator = op.op

    def function(*tensors):
        filled = list(leaves)
        for place, tensor in zip(places, tensors):  # noqa: B905 - Dynamo would guard on it
            filled[place] = tensor
        first, args, kwargs = tree_unflatten(filled, structure)
        return operator(first, *args, **kwargs)

    tensors = [leaves[place] for place in places]

    def run(by_planish):
        torch._dynamo.reset()
        torch.manual_seed(0)
        if exported:
            return _by_export(function, tensors, by_planish)
        ours = {"backend": backend, "options": {"fallback": False}}
        settings = ours if by_planish else {"backend": "aot_eager"}
        return torch.compile(function, fullgraph=True, dynamic=dynamic, **settings)(*tensors)

    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            state = torch.manual_seed(0).get_state()
            expected = tree_map(_kept, function(*tensors))
            draws_its_own = exported and not torch.equal(state, torch.get_rng_state())
            actual = run(by_planish=True)
        except planish.PlanishError as error:
            return "unsupported", str(error)
        except Exception as error:
            try:
                run(by_planish=False)
            except Exception:
                return "untraced", repr(error)
            return "wrong", repr(error)
        if op.name in LEAVE_TIES_OPEN and isinstance(expected, tuple):
            if not _points_at_values(sample.input, *actual):
                return "wrong", "the indices are not those of the values"
            actual, expected = actual[0], expected[0]
        try:
            _compare(actual, expected, has_values=not ("empty" in op.name or draws_its_own))
        except AssertionError as error:
            if not _is_as_in_float32(function, tensors, actual):
                return "wrong", str(error)
    return "right", ""


def _by_export(function, tensors, by_planish):
    exported = torch.export.export(Function(function), tuple(tensors))
    if not by_planish:
        return exported.run_decompositions().module()(*tensors)
    program = planish.compile(exported)
    names = [port.name for port in program.inputs]
    results = program.run(dict(zip(names, map(as_array, tensors), strict=True)))
    return tree_unflatten([*map(as_tensor, results.values())], exported.call_spec.out_spec)


def _points_at_values(x, values, indices):
    x = torch.atleast_1d(x)
    for axis in range(x.ndim):
        shape = (*x.shape[:axis], -1, *x.shape[axis + 1 :])
        with contextlib.suppress(RuntimeError):
            if torch.equal(x.gather(axis, indices.reshape(shape)).flatten(), values.flatten()):
                return True
    return not values.numel()


def _is_as_in_float32(function, tensors, actual):
    """Some of eager mode's 16-bit kernels round their partial sums, and planish's do not."""
    if not any(x.dtype in TOLERANCES for x in tensors):
        return False
    try:
        wide = function(*(x.float() if x.dtype in TOLERANCES else x for x in tensors))
        pairs = zip(tree_leaves(wide), tree_leaves(actual), strict=True)
        _compare(actual, [theirs.to(ours.dtype) for theirs, ours in pairs], has_values=True)
    except (AssertionError, RuntimeError):
        return False
    return True


def _kept(result):
    return result.clone() if isinstance(result, torch.Tensor) else result


def _compare(actual, expected, has_values):
    assert len(tree_leaves(actual)) == len(tree_leaves(expected))
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs)
        elif not has_values:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        else:
            is_exact = not (theirs.is_floating_point() or theirs.is_complex())
            error = 0 if is_exact else TOLERANCES.get(theirs.dtype, 1e-4)
            torch.testing.assert_close(ours, theirs, rtol=error, atol=error, equal_nan=True)
