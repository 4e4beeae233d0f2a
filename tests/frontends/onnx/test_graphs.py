"""The structure of a model: order, names, weights, functions and what is unsupported."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.onnx_text import evaluated, parse, read

import planish
from planish.errors import ExecutionError, InputError, ModelError
from planish.frontends.onnx import registry
from planish.ops.builder import Tensor

X = np.float32([1, 2])


def model(nodes, functions="", opset=21):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    graph = f"g (float[n] x) => (float[n] y) {{ {nodes} }}"
    return parse(graph + functions.replace("def ", header), opset)


@pytest.fixture
def scale_operator(monkeypatch):
    monkeypatch.setitem(registry._decoders, ("local", "Scale"), {})

    @registry.operator("Scale", domain="local")
    def scale(x: "Tensor", *, by: "float" = 10.0):
        return x.graph.map(x.shape, x.dtype, lambda *i: x[i] * by)


def test_nodes_may_come_in_any_order():
    source = read(model("y = Add(b, a) b = Mul(a, a) a = Add(x, x)"))
    assert evaluated(source, x=X)[0].tolist() == [6, 20]


def test_a_long_reversed_chain_needs_no_recursion():
    chain = model("y = Add(t0, x) t3000 = Add(x, x)")
    chain.graph.node.extend(
        helper.make_node("Add", [f"t{i + 1}", "x"], [f"t{i}"]) for i in range(3000)
    )
    assert evaluated(read(chain), x=X)[0].tolist() == [3003, 6006]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, b) b = Add(a, x) y = Add(a, b)", r"cycle, through the nodes \['a', 'b'\]"),
        ("y = Add(y, x)", "cycle"),
        ("y = Add(x, ghost)", "node 'y' uses 'ghost', which nothing defines"),
        ("z = Add(x, x)", "an output uses 'y'"),
        ("y = Add(x, x) y = Mul(x, x)", "both define 'y'"),
        ("y = Add(x, x) x = Mul(y, y)", "defines 'x' a second time"),
        ("y = Add(x)", r"node 'y' \(Add\)"),
        ("z, y = Add(x, x)", "it has 1 outputs, not 2"),
        ("y = local.Scale(x, x)", "at most 1 inputs"),
        ("y = local.Scale()", r"input 0 \(x\) is missing"),
        ('y = local.Scale<by = "two">(x)', "attribute 'by' must be of type float, not str"),
        ("y = local.Scale<by = [1.0]>(x)", "not list of float"),
        ("y = local.Scale<other = 1>(x)", "attribute 'other' is not supported"),
    ],
)
def test_malformed_graphs(scale_operator, nodes, message):
    with pytest.raises(ModelError, match=message):
        read(model(nodes)).build(None)


def test_inner_tensors_as_outputs_need_only_their_own_nodes_and_inputs():
    text = "g (float[n] x, float[n] z) => (float[n] y) { a = Add(x, x) y = Frobnicate(a, z) }"
    source = read(parse(text), ["a"])
    source.build(None)
    assert [port.name for port in source.inputs] == ["x"]
    assert [(p.name, p.dtype, p.shape) for p in source.outputs] == [("a", np.float32, ("n",))]
    with pytest.raises(InputError, match="no tensor named 'b'"):
        read(parse(text), ["b"])


def test_a_weight_that_is_an_input_is_constant_until_it_is_fed():
    source = read(parse("g (float[2] x, float[2] w = {3, 4}) => (float[2] y) { y = Add(x, w) }"))
    assert [[port.name for port in ports] for ports in (source.inputs, source.overridable)] == [
        ["x"],
        ["w"],
    ]
    assert evaluated(source, x=X)[0].tolist() == [4, 6]
    assert evaluated(source, x=X, w=X)[0].tolist() == [2, 4]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(indices):
    sparse = parse("g () => (float[2, 3] y) { y = Add(w, w) }")
    parts = (numpy_helper.from_array(a, "w") for a in (X, np.int64(indices)))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert evaluated(read(sparse))[0].tolist() == [[0, 2, 0], [0, 0, 4]]
    sparse.graph.sparse_initializer[0].dims[0] = 1
    with pytest.raises(ModelError, match="index out of range"):
        read(sparse)


def test_one_error_lists_every_unsupported_operator():
    nodes = """
        [first] a = Frobnicate(x)
        [second] b = local.Add(a, a)
        [third] c = nowhere.Mul(b, b)
        d = local.F(c)
        y = Holder<body = inner () => (float[n] e) { [fifth] e = Frobnicate(d) }>()
    """
    with pytest.raises(ModelError) as caught:
        read(model(nodes, "def F (p) => (q) { [fourth] q = Twiddle(p) }"))
    for line in [
        "Frobnicate (opset 21): node 'first', node 'fifth'",
        "local.Add (opset 1): node 'second'",
        "nowhere.Mul (the model imports no opset of its domain): node 'third'",
        "Twiddle (opset 21): node 'fourth' of function 'F'",
    ]:
        assert line in str(caught.value)


def test_an_operator_with_no_decoder_is_built_from_its_schema(monkeypatch):
    registry.import_all()
    for name in ("LeakyRelu", "Pack"):
        monkeypatch.delitem(registry._decoders, ("", name), raising=False)
    source = read(model("a = LeakyRelu<alpha = 0.5>(x) y = LeakyRelu(a)"))
    assert evaluated(source, x=np.float32([-200, 3]))[0].tolist() == [-1, 3]
    with pytest.raises(ModelError, match=r"node 'y' \(Pack\).*bits must be"):
        read(model("a = Cast<to = 2>(x) y = Pack<bits = 99>(a)", opset=29)).build(None)


@pytest.mark.parametrize(
    ("size", "error", "message"),
    [(10**6, ExecutionError, "out of memory"), (10**7, ModelError, r"limit of 2\*\*40 elements")],
)
def test_a_constant_that_is_too_large(size, error, message):
    text = f"g () => (double[] y) <int64[2] s = {{{size}, {size}}}> {{ y = ConstantOfShape(s) }}"
    with pytest.raises(error, match=message):
        planish.compile(parse(text))


def test_names_are_only_names():
    odd = ['a"\n}; {0} %1 @b', "{", "é\\"]
    named = model("y = Reshape(x, s) s = Constant<value_ints = [2]>()")
    named.graph.input[0].name = named.graph.node[0].input[0] = odd[0]
    named.graph.input[0].type.tensor_type.shape.dim[0].dim_param = named.graph.node[0].name = odd[1]
    named.graph.output[0].name = named.graph.node[0].output[0] = odd[2]
    program = planish.compile(named)
    assert program.run({odd[0]: X})[odd[2]].tolist() == [1, 2]
    with pytest.raises(InputError, match=r"node '\{': cannot reshape \[1\] to \[2\]"):
        program.run({odd[0]: X[:1]})


def test_a_newer_opset_is_refused():
    with pytest.raises(ModelError, match=r"Add \(opset 99 is newer"):
        read(model("y = Add(x, x)", opset=99))


def test_functions_pass_attributes_on_and_have_defaults(scale_operator):
    functions = """
        def Inner <factor> (p) => (q) { q = local.Scale<by: float = @factor>(p) }
        def Outer <k: float = 3.0> (x) => (y) { y = local.Inner<factor: float = @k>(x) }
    """
    nodes = "a = local.Outer(x) b = local.Outer<k = 2.0>(a) y = local.Inner(b)"
    assert evaluated(read(model(nodes, functions)), x=X)[0].tolist() == [60, 120]


def test_overloads_are_different_functions():
    functions = "def F (p) => (q) { q = Add(p, p) } def F (p) => (q) { q = Mul(p, p) }"
    overloaded = model("a = local.F(x) y = local.F(a)", functions)
    overloaded.functions[1].overload = overloaded.graph.node[1].overload = "square"
    assert evaluated(read(overloaded), x=X)[0].tolist() == [4, 16]


@pytest.mark.parametrize(
    ("levels", "calls", "last", "message"),
    [
        (2, 1, "local.F0(p)", "calls itself"),
        (2000, 1, "Add(p, p)", "nested more than 30 deep"),
        (25, 2, "Add(p, p)", "past the limit of 1,000,000"),
    ],
)
def test_functions_that_do_not_end(levels, calls, last, message):
    bodies = ["q = local.F{0}(p)", "r = local.F{0}(p) q = local.F{0}(r)"]
    functions = [
        f"def F{i} (p) => (q) {{ {bodies[calls - 1].format(i + 1)} }}" for i in range(levels)
    ]
    functions.append(f"def F{levels} (p) => (q) {{ q = {last} }}")
    with pytest.raises(ModelError, match=message):
        read(model("y = local.F0(x)", "\n".join(functions)))


@pytest.mark.parametrize("depth", [31, 40, 300])
def test_graphs_nested_too_deep(depth):
    nested = model("y = Add(x, x)")
    node = nested.graph.node[0]
    for _ in range(depth):
        node = node.attribute.add(name="body", type="GRAPH").g.node.add(op_type="Add")
    for form in (nested, nested.SerializeToString()):
        with pytest.raises(ModelError, match="nested more than 30 deep"):
            read(form)


@pytest.mark.parametrize("shapes", [{"x": 3}, {"x": (None,)}, {"x": ("n",)}, {"x": (1.5,)}, [(3,)]])
def test_shapes_that_are_not_integers_by_name_are_refused(shapes):
    model = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    with pytest.raises(planish.PlanishError, match=r"shapes? .*must be"):
        planish.compile(model, shapes=shapes)
