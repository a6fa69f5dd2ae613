#!/usr/bin/env bash
# Run the device-buffer exchange under conda-forge's CUDA-aware Open MPI, on a mock driver.
# Needs Linux, micromamba, gcc, g++ and nm, but no GPU. PYTHON has gpu-ppls's dependencies, and
# OPEN_MPI is the directory in which Open MPI is installed and kept.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
open_mpi=${OPEN_MPI:-$PWD/build/open-mpi}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ ! -x "$open_mpi/bin/mpiexec" ]; then
    micromamba create --yes --quiet --prefix "$open_mpi" --override-channels -c conda-forge openmpi=5
fi

nm --dynamic --undefined-only "$open_mpi"/lib/openmpi/*.so |
    awk '$2 ~ /^cu[A-Z]/ && !seen[$2]++ { print "__attribute__((weak)) int " $2 "() { return 0; }" }' \
        >"$work/stubs.c"
gcc -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$work/libcuda.so.1" \
    scripts/mock_cuda/driver.c "$work/stubs.c"

# UCX and CUDA IPC need a real GPU, so Open MPI's own transports carry the messages.
launch() {
    LD_LIBRARY_PATH=$work PYTHONPATH=$PWD/tests/standin:$PWD MPI4PY_LIBMPI=$open_mpi/lib/libmpi.so \
        timeout 300 "$open_mpi/bin/mpiexec" -n 3 --allow-run-as-root --oversubscribe \
        --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca coll ^ucc \
        "$python" -m mpi4py scripts/mock_cuda/ranks.py "$1"
}

unset GPU_PPLS_CUDA_AWARE
OMPI_MCA_opal_cuda_support=1 launch direct
OMPI_MCA_opal_cuda_support=0 launch staged

ulimit -c 0
if OMPI_MCA_opal_cuda_support=0 GPU_PPLS_CUDA_AWARE=1 launch direct >"$work/log" 2>&1 ||
    ! grep -q "Segmentation fault\|Bad address" "$work/log"; then
    cat "$work/log"
    echo "control: an MPI without CUDA support should have failed on device memory" >&2
    exit 1
fi
echo "control: without CUDA support, MPI cannot read the mock's device memory"
