import numpy as np
import pytest
from support.arrays import noise
from support.built import Built, weight
from support.one_node import OneNode

from planish import PlanishError
from planish.ir.control import Loop
from planish.ir.reductions import anchor_of
from planish.ops.core import views
from planish.ops.nn import activations, recurrent

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, INPUTS, WIDTH = 6, 3, 5, 4


def inputs_of(kind, directions=1, lengths=None, steps=STEPS):
    rows = GATES[kind] * WIDTH
    weights = [
        noise(directions, *shape) / 2 for shape in [(rows, INPUTS), (rows, WIDTH), [2 * rows]]
    ]
    inputs = [noise(steps, BATCH, INPUTS), *weights, lengths, noise(directions, BATCH, WIDTH)]
    if kind == "LSTM":
        inputs += [noise(directions, BATCH, WIDTH, seed=1), noise(directions, 3 * WIDTH)]
    return inputs


def layer(kind, inputs, **settings):
    outputs = 3 if kind == "LSTM" else 2
    return OneNode(
        kind, *inputs, fed=[0, 4], free=[0], outputs=outputs, hidden_size=WIDTH, **settings
    )


@pytest.mark.parametrize("lengths", [None, np.int32([6, 1, 4])], ids=["whole", "ragged"])
@pytest.mark.parametrize("kind", GATES)
def test_both_directions(kind, lengths):
    layer(kind, inputs_of(kind, 2, lengths), direction="bidirectional").check()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.2], "direction": "reverse"}),
        ("RNN", {"clip": 0.4}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.6}),
        ("LSTM", {"input_forget": 1, "clip": 0.7}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "ScaledTanh"],
                "activation_alpha": [0.3, 1.5],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
)
def test_settings(kind, settings):
    layer(kind, inputs_of(kind), **settings).check()


def test_with_no_steps_the_state_is_zero():
    inputs = inputs_of("GRU", steps=0)
    outputs, last = layer("GRU", inputs).run()
    assert outputs.shape == (0, 1, BATCH, WIDTH)
    np.testing.assert_array_equal(last, np.zeros_like(inputs[5]))


def test_a_length_past_the_end_is_an_error():
    with pytest.raises(PlanishError, match="out of range"):
        layer("RNN", inputs_of("RNN", lengths=np.int32([1, 7, 2]))).run()


def test_a_batch_of_one_multiplies_by_packed_weights():
    def summing(x):
        recurrence = recurrent.Recurrence(views.transpose(weight(x, 40, 40), [1, 0]), None)
        cell = recurrent.plain_cell(recurrence, activations.sigmoid)
        return recurrent.run(cell, x, [views.item_at(x, 0, 0)])[0]

    graph = Built(summing, x=["steps", 1, 40]).check({"steps": 9})._variants[0].graph
    [loop] = (node for node in graph.nodes if isinstance(node, Loop))
    assert [anchor_of(node.body) is not None for node in loop.body.nodes[0].nodes] == [True]
