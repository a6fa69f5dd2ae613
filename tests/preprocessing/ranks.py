"""MSC, NIPALS and an error on three ranks, of which the first has no rows."""

import sys

import numpy as np
import pytest
from mpi4py import MPI

from gpu_ppls.backends.selection import open_device
from gpu_ppls.distributed import wrap_communicator
from gpu_ppls.errors import InputError
from gpu_ppls.matrix.preprocessing import Preprocessing
from gpu_ppls.matrix.transformed import learn_references, transform_matrix
from gpu_ppls.pls.nipals import fit_nipals
from tests.preprocessing import reference

comm, device = wrap_communicator(MPI.COMM_WORLD), open_device(sys.argv[1], 0, 1)
rows = [slice(0, 0), slice(0, 7), slice(7, 24)][comm.rank]


def fit(X, Y):
    with comm.propagate_errors(), device.activate():
        comm.attach(device)
        raw = reference.create_matrix(X[rows], device)
        learned = learn_references(raw, Preprocessing(("msc",)), None, comm, allow_missing=True)
        matrix = transform_matrix(raw, learned)
        shard = reference.create_shard(matrix, Y[rows], None, rows.start, len(X), comm)
        return reference.get_coefficients(fit_nipals(shard, 3, "x", False))


for l in (1, 2):
    X, Y = reference.create_spectra(l=l, missing=0.1)
    X[:7, 3] = np.nan  # all of one rank's cells
    expected = reference.run_nipals(reference.apply_steps(X, "msc"), Y, 3, 1)[0]
    reference.assert_close(fit(X, Y), expected, 1e-7)
X[:, 3] = np.nan
with pytest.raises(InputError, match="column 3 is missing"):
    fit(X, Y)
print("matched")
