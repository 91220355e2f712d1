"""Distributed products and solves on host arrays."""

import allfold
import numpy as np
import pytest
from allfold.linalg import Layout, Linalg, Matrix
from linalg_cases import check_linalg
from ranks import on_threads


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_products_and_solves(dtype):
    on_threads(3, lambda comm: check_linalg(comm, np.copy, np.asarray, dtype))


def test_local_arrays_are_column_major_and_wrong_ones_are_refused():
    linalg, layout = Linalg(allfold.Communicator.world()), Layout.block_cyclic((2, 2), (1, 1), (1, 1))
    values = np.array([[1.0, 2.0], [3.0, 4.0]])
    a, c = Matrix(layout, np.asfortranarray(values)), Matrix(layout, np.empty((2, 2), order="F"))
    with pytest.raises(ValueError, match="a is not contiguous in Fortran order"):
        linalg.gemm(1, Matrix(layout, values), a, 0, c)
    with pytest.raises(ValueError, match="b overlaps c"):
        linalg.gemm(1, a, c, 0, c)
    with pytest.raises(ValueError, match="c is written"):
        linalg.gemm(1, a, a, 0, c.transposed())
    with pytest.raises(ValueError, match="3 elements here, but its layout has 4"):
        linalg.gemm(1, a, a, 0, Matrix(layout, np.empty(3)))
    with pytest.raises(TypeError, match="not int64"):
        linalg.factor(Matrix(layout, np.ones(4, "int64")))
    with pytest.raises(TypeError, match="b has float32 elements, but lu has float64"):
        linalg.solve(linalg.factor(a), Matrix(layout, np.ones(4, "float32")))
    with pytest.raises(ValueError, match="owners needs"):
        Layout.blocks([0, 1, 2], [0, 2], [[0]])
    with pytest.raises(allfold.Error) as caught:
        linalg.factor(Matrix(layout, np.ones(4)))
    assert caught.value.kind == "Singular"

    linalg.gemm(1, a, a.transposed(), 0, c)
    assert c.array.tolist() == (values @ values.T).tolist()
