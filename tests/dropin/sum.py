"""An allreduce of numpy arrays on two ranks, which checks its result."""

import numpy
from mpi4py import MPI

mine = numpy.arange(500_000) * (MPI.COMM_WORLD.rank + 1)
total = numpy.empty_like(mine)
MPI.COMM_WORLD.Allreduce(mine, total)
assert (total == numpy.arange(500_000) * 3).all()
print("the sum is right")
