// Preprocesses each row in shared memory, with one read and one write: see `RowTransform`.
// A block takes one row at a time. Shared memory: 2 m doubles, and one for each warp.

enum Kind { ABSORBANCE, NORMALIZE, SNV, MSC, DETREND, FILTER };

// Every thread gets the same bits. It is also a barrier.
__device__ __forceinline__ double sum_over_block(double part, double* slots) {
  double sums[1] = {part}, total = 0;
  sum_over_lanes<32>(sums);
  __syncthreads();
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = sums[0];
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / 32; ++warp) total += slots[warp];
  return total;
}

__device__ __forceinline__ double compute_dot(const double* a, const double* b, int length, double* slots) {
  double part = 0;
  for (int j = threadIdx.x; j < length; j += blockDim.x) part += a[j] * b[j];
  return sum_over_block(part, slots);
}

__device__ __forceinline__ void filter_segment(const double* z, int length, const double* matrix, int size, double* out) {
  const int half = size / 2, used = size < length ? size : length;
  for (int j = threadIdx.x; j < length; j += blockDim.x) {
    const double *inputs = z, *taps = matrix + j * size;
    if (j >= length - half) inputs = z + length - used, taps = matrix + (size - (length - j) + 1) * size - used;
    else if (j >= half) inputs = z + j - half, taps = matrix + half * size;
    double total = 0;
    for (int k = 0; k < used; ++k) total += taps[k] * inputs[k];
    out[j] = total;
  }
}

// Between barriers, a thread touches only the cells whose index it has modulo the block's size.
extern "C" __global__ void __launch_bounds__(256, 4) transform_rows(
    const REAL* X, Index stride, int n, int m, const Index* __restrict__ program, int operation_count,
    const double* __restrict__ values, const Index* __restrict__ bounds, int segment_count,
    double min_ratio, double min_spread, double* out) {
  double *z = shared, *other = shared + m, *slots = shared + 2 * m;
  for (int row = blockIdx.x; row < n; row += gridDim.x) {
    for (int j = threadIdx.x; j < m; j += blockDim.x) z[j] = X[row * stride + j];
    double magnitude = sqrt(compute_dot(z, z, m, slots) / m);
    for (int index = 0; index < operation_count; ++index) {
      const int kind = program[3 * index], height = program[3 * index + 2];
      const double* constants = values + program[3 * index + 1] + 1;
      const double parameter = constants[-1];
      if (kind == ABSORBANCE) {
        for (int j = threadIdx.x; j < m; j += blockDim.x) z[j] = parameter * log(z[j]);
        magnitude = 1 + sqrt(compute_dot(z, z, m, slots) / m);
      } else if (kind == DETREND || kind == FILTER) {
        __syncthreads();
        for (int segment = 0; segment < segment_count; ++segment) {
          const int start = bounds[segment], length = bounds[segment + 1] - start;
          if (kind == FILTER) filter_segment(z + start, length, constants, height, other + start);
          else for (int b = 0; b < height; ++b) {
            const double* vector = constants + b * m + start;
            const double coefficient = compute_dot(z + start, vector, length, slots);
            for (int j = threadIdx.x; j < length; j += blockDim.x) z[start + j] -= coefficient * vector[j];
          }
        }
        __syncthreads();
        if (kind == FILTER) {
          double* filtered = other;
          other = z, z = filtered, magnitude *= parameter;
        }
      } else {
        if (kind != NORMALIZE) {
          double part = 0;
          for (int j = threadIdx.x; j < m; j += blockDim.x) part += z[j];
          const double mean = sum_over_block(part, slots) / m;
          for (int j = threadIdx.x; j < m; j += blockDim.x) z[j] -= mean;
        }
        const double* target = kind == MSC ? constants : z;
        const double squares = compute_dot(target, target, m, slots);
        double divisor = sqrt(squares / (kind == SNV ? m - 1 : 1)), spread = sqrt(squares / m);
        if (kind == MSC) divisor = compute_dot(z, constants, m, slots) / squares, spread *= fabs(divisor);
        const double gain = spread > min_ratio * magnitude + min_spread ? 1 / divisor : __hiloint2double(0x7FF80000, 0);
        for (int j = threadIdx.x; j < m; j += blockDim.x) z[j] = z[j] * gain + parameter;
        magnitude = magnitude * fabs(gain) + fabs(parameter);
      }
    }
    for (int j = threadIdx.x; j < m; j += blockDim.x) out[Index(row) * m + j] = z[j];
  }
}
