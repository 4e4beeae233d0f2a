import pytest
from support.forests import check_forest


@pytest.mark.parametrize(("count", "dtype"), [(1, "float32"), (19, "float32"), (8, "float64")])
def test_every_kind_of_fork(count, dtype):
    check_forest(count, dtype)
