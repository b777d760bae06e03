"""PETSc: conjugate gradients on a small 2D Poisson problem, so mostly halos and dot products."""

from petsc4py import PETSc

SIDE, SOLVES = 64, 600

grid = PETSc.DMDA().create([SIDE, SIDE], stencil_width=1)
matrix = grid.createMatrix()
(left, right), (bottom, top) = grid.getRanges()
row, column = PETSc.Mat.Stencil(), PETSc.Mat.Stencil()
for x in range(left, right):
    for y in range(bottom, top):
        row.index = (x, y)
        for dx, dy in (0, 0), (1, 0), (-1, 0), (0, 1), (0, -1):
            if 0 <= x + dx < SIDE and 0 <= y + dy < SIDE:
                column.index = (x + dx, y + dy)
                matrix.setValueStencil(row, column, -1.0 if dx or dy else 4.0)
matrix.assemble()
source, solution = grid.createGlobalVec(), grid.createGlobalVec()
source.set(1.0)
solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.setTolerances(rtol=1e-10)
for _ in range(SOLVES):
    solver.solve(source, solution)
PETSc.Sys.Print("result", solution.norm())
