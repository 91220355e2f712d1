"""Distributed matrices: products, redistribution, and LU factorisation.

linalg = Linalg(world)
layout = Layout.block_cyclic((100, 100), (16, 16), (1, world.size))
a = Matrix(layout, numpy.ones(layout.local_len(world.rank)))
c = Matrix(layout, numpy.empty(layout.local_len(world.rank)))
linalg.gemm(1.0, a.transposed(), a, 0.0, c)
"""

from ._native import Layout, Linalg, Lu, Matrix

__all__ = ["Layout", "Linalg", "Lu", "Matrix"]
