"""Products and solves on any kind of array, against NumPy. `upload` makes such an array and `download` reads it."""

import numpy as np
from allfold.linalg import Layout, Linalg, Matrix


def check_linalg(comm, upload, download, dtype):
    random, linalg, rank, size = np.random.default_rng(1), Linalg(comm), comm.rank, comm.size
    tolerance = 1e4 * np.finfo(dtype).eps

    def sample(*shape):
        imaginary = 1j * random.normal(size=shape) if np.dtype(dtype).kind == "c" else 0
        return (random.normal(size=shape) + imaginary).astype(dtype)

    def distribute(whole, layout):
        return Matrix(layout, upload(whole[layout.indices(rank)]))

    def check(matrix, expected):
        np.testing.assert_allclose(download(matrix.array), expected[matrix.layout.indices(rank)], atol=tolerance)

    a, b, c = sample(23, 17), sample(23, 11), sample(17, 11)
    local_a = distribute(a, Layout.block_cyclic(a.shape, (4, 3), (size, 1)))
    local_b = distribute(b, Layout.blocks([0, 5, 23], [0, 2, 11], [[0, size - 1], [1, 0]]))
    local_c = distribute(c, linalg.product_layouts(17, 11, 23, dtype)[2])
    alpha = 2 + 1j if a.dtype.kind == "c" else 2
    linalg.gemm(alpha, local_a.adjoint(), local_b, -0.5, local_c)
    check(local_c, alpha * a.conj().T @ b - 0.5 * c)

    target = distribute(0 * a.T, Layout.block_cyclic((17, 23), (2, 2), (1, size)))
    linalg.redistribute(local_a.transposed(), target)
    check(target, a.T)

    square = sample(23, 23) + 10 * np.eye(23, dtype=dtype)
    lu = linalg.factor(distribute(square, Layout.block_cyclic(square.shape, (4, 4), (1, size))))
    linalg.solve(lu, local_b)
    check(local_b, np.linalg.solve(square, b))
