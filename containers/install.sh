#!/bin/sh
# Install Python, a CUDA-aware Open MPI and gpu-ppls in the folder given. Needs micromamba.
# The `mpich` extra must stay out: its library would hide Open MPI's.
set -eu
prefix=${1:?usage: containers/install.sh FOLDER}
clone=$(cd "$(dirname "$0")/.." && pwd)

micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge \
    python=3.14 pip openmpi=5
"$prefix/bin/python" -m pip install --quiet --no-cache-dir "${clone}[cuda13,excel,hdf5]"
