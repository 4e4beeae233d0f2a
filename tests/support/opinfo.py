"""Runs the samples of PyTorch's own OpInfo database through planish, with no fallback."""

import random
import warnings

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from planish import PlanishError
from planish.integrations.torch.backend import backend

# Dynamo cannot trace the wrapper that seeds random operators; `outcome` seeds them itself.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPERATORS = {op.full_name: op for op in database.op_db}
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


def samples_of(op, dtype, count, seed=0):
    """Return a seeded choice of an operator's samples, or with no `count` all of them."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    samples = list(op.sample_inputs("cpu", dtype))
    return random.Random(seed).sample(samples, min(count or len(samples), len(samples)))


def outcome(op, sample, dynamic=False):
    """Return "right", "unsupported", "wrong" or "untraced", and what is to be said of it.

    A sample is untraced if PyTorch itself cannot run it, or capture it as one graph.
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

    def run(**settings):
        torch._dynamo.reset()
        torch.manual_seed(0)
        compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, **settings)
        return (compiled if settings else function)(*(leaves[place] for place in places))

    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            expected = tree_map(_kept, run())
            actual = run(backend=backend, options={"fallback": False})
        except PlanishError as error:
            return "unsupported", str(error)
        except Exception as error:
            try:
                run(backend="aot_eager")
            except Exception:
                return "untraced", repr(error)
            return "wrong", repr(error)
    try:
        _compare(actual, expected, has_values="empty" not in op.name)
    except AssertionError as error:
        return "wrong", str(error)
    return "right", ""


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
