"""mpi4py-fft: 3D transforms there and back, whose transposes are MPI_Alltoallw of subarrays."""

import numpy
from mpi4py import MPI
from mpi4py_fft import PFFT, newDistArray

SIDE, TRANSFORMS = 48, 1500

world = MPI.COMM_WORLD
plan = PFFT(world, (SIDE,) * 3, dtype=complex, planner_effort="FFTW_ESTIMATE")
field = newDistArray(plan, False)
field[:] = sum(numpy.ogrid[field.local_slice()])
for _ in range(TRANSFORMS):
    plan.backward(plan.forward(field), field)
total = world.allreduce(float(abs(field).sum()))
if world.rank == 0:
    print("result", total)
