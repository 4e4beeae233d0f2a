"""The node tests that ship with onnx, each through a C library of its own.

They take too long for every run, so pytest finds this file only when it is named.
"""

import pytest
from support.c_library import SUFFIX, Library, written
from support.node_tests import assert_matches, cases, plain

from planish.errors import ModelError


@pytest.mark.parametrize("case", list(cases()))
def test_node(case, tmp_path):
    names = [port.name for port in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        feeds = dict(zip(names, plain(list(inputs)), strict=True))
        try:
            path = written(tmp_path / f"libnode{SUFFIX}", case.model, example=feeds)
        except ModelError as error:
            if "need Python" in str(error):
                pytest.xfail("It needs the host.")
            raise
        library = Library(path)
        found = library.run(*(x.copy(order="C") for x in feeds.values()))
        library.close()
        assert_matches(found, plain(list(outputs)), case.rtol, case.atol)
