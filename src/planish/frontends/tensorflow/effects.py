"""Lists the operators that matter although nothing reads their results."""

CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
VARIABLES = ("VarHandleOp", "VariableV2", "Variable")

_UPDATES = ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")
REFERENCE_WRITES = (
    *("Assign", "AssignAdd", "AssignSub", "StridedSliceAssign", "CountUpTo"),
    *(f"Scatter{form}{update}" for form in ("", "Nd") for update in _UPDATES),
)
"""To the variables of TensorFlow 1, whose readers share their memory."""
WRITES = (
    *REFERENCE_WRITES,
    *("Apply", "SparseApply", "ResourceApply", "ResourceSparseApply", "ResourceScatter"),
    *("ResourceStridedSliceAssign", "ResourceCountUpTo", "Rng", "DestroyResourceOp"),
)
"""How the names of all operators that change a variable begin."""
