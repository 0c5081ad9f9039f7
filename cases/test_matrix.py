"""`pytest cases/` runs the matrix, with one test for each cell."""

from qfsdp_matrix.pytest_plugin import matrix_test

test_cell = matrix_test()
