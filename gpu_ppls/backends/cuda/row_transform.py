"""`RowTransform.apply` as one kernel, for rows that fit in a block's shared memory."""

from functools import cached_property
from typing import cast

import numpy as np

from gpu_ppls.backends.cuda.kernels import (
    CudaKernels,
    check_doubles,
    get_layout,
    get_matrix_arguments,
)
from gpu_ppls.backends.cuda.launches import plan_transform_rows
from gpu_ppls.backends.row_operations import MIN_DIVISOR_RATIO, MIN_SPREAD, RowTransform
from gpu_ppls.rows import Array


class CudaRowTransform(RowTransform):
    @cached_property
    def _arguments(self) -> tuple[object, ...]:
        program, values, bounds = map(self.device.upload, self.encode())
        counts = np.int32(len(program)), np.int32(len(bounds) - 1)
        return program, counts[0], values, bounds, counts[1], MIN_DIVISOR_RATIO, MIN_SPREAD

    def apply(self, X: Array, out: Array) -> None:
        kernels = cast(CudaKernels, self.device.kernels)
        for rows, block in kernels._iterate_readable(X):
            if not (config := plan_transform_rows(get_layout(block), kernels.gpu)):
                super().apply(block, out[rows])
                continue
            matrix, stride, _, *shape = get_matrix_arguments(block)
            target = check_doubles(out[rows], *block.shape)
            kernels._launch(config, matrix, stride, *shape, *self._arguments, target)
