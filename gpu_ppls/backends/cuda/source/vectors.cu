// The small operations of the factor loop and of validation: see `Kernels`. In the loop, a block
// takes one vector of length m. Strides count elements between models, or between rows.

constexpr int WARPS = 8, THREADS = 32 * WARPS;

// Writes each warp's part of x'y to `slots`.
__device__ __forceinline__ void start_dot(const double* x, const double* y, int m, double* slots) {
  double dot[1] = {};
#pragma unroll 4
  for (int j = threadIdx.x; j < m; j += THREADS) dot[0] += x[j] * y[j];
  sum_over_lanes<32>(dot);
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = dot[0];
}

__device__ __forceinline__ double finish_dot(const double* slots) {
  double total = 0;
  for (int warp = 0; warp < WARPS; ++warp) total += slots[warp];
  return total;
}

extern "C" __global__ void __launch_bounds__(256) compute_inner(
    const double* A, Index A_stride, const double* b, Index b_stride, Index l, Index m, double* out) {
  start_dot(A + blockIdx.x / l * A_stride + blockIdx.x % l * m, b + blockIdx.x / l * b_stride, m, shared);
  __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = finish_dot(shared);
}

extern "C" __global__ void __launch_bounds__(256) normalize(
    const double* v, Index v_stride, Index m, double tiny, double* out, Index out_stride) {
  v += blockIdx.x * v_stride;
  start_dot(v, v, m, shared);
  __syncthreads();
  const double norm = sqrt(finish_dot(shared) + tiny);
  for (int j = threadIdx.x; j < m; j += THREADS) out[blockIdx.x * out_stride + j] = v[j] / norm;
}

// A and B have the same strides. Shared memory: WARPS count doubles.
extern "C" __global__ void __launch_bounds__(256) subtract_projection(
    const double* V, Index V_stride, const double* A, const double* B, Index model_stride,
    Index row_stride, Index count, Index l, Index m, double* out, Index out_stride) {
  const Index model = blockIdx.x / l, offset = blockIdx.x % l * m;
  V += model * V_stride + offset, out += model * out_stride + offset;
  A += model * model_stride, B += model * model_stride;
#pragma unroll 4
  for (int a = 0; a < count; ++a) start_dot(V, A + a * row_stride, m, shared + a * WARPS);
  __syncthreads();
  for (int a = threadIdx.x; a < count; a += THREADS) shared[a * WARPS] = finish_dot(shared + a * WARPS);
  __syncthreads();
  for (int j = threadIdx.x; j < m; j += THREADS) {
    double part = 0;
#pragma unroll 8
    for (int a = 0; a < count; ++a) part += shared[a * WARPS] * B[a * row_stride + j];
    out[j] = V[j] - part;
  }
}

// Squaring a matrix squares the ratios of its eigenvalues, so the leading one soon remains alone.
// Shared memory: 2 l² doubles.
extern "C" __global__ void __launch_bounds__(256) compute_leading_eigenvectors(
    const double* C, int l, double* out) {
  double *power = shared, *next = shared + l * l;
  for (int e = threadIdx.x; e < l * l; e += THREADS) power[e] = C[Index(blockIdx.x) * l * l + e];
  int largest = 0;
  for (int step = 0;; ++step) {
    __syncthreads();
    double trace = 0;
    for (int i = 0; i < l; ++i) {
      trace += power[i * (l + 1)];
      if (power[i * (l + 1)] > power[largest * (l + 1)]) largest = i;
    }
    if (step == 64 || (step && trace > 1 - 1e-9)) break;
    const double scale = trace > 1e-300 ? 1 / trace : 0.0;
    for (int e = threadIdx.x; e < l * l; e += THREADS) {
      double total = 0;
      for (int i = 0; i < l; ++i) total += (power[i * l + e / l] * scale) * (power[i * l + e % l] * scale);
      next[e] = total;
    }
    double* swapped = power;
    power = next, next = swapped;
  }
  double squares = 1e-300;
  for (int i = 0; i < l; ++i) squares += power[largest * l + i] * power[largest * l + i];
  if (threadIdx.x < l) out[Index(blockIdx.x) * l + threadIdx.x] = power[largest * l + threadIdx.x] / sqrt(squares);
}

// A warp takes one response of 128 rows. `partials` is [ceil(n / 128)][2][count + 1][l].
extern "C" __global__ void __launch_bounds__(256) sum_errors(
    const double* T, const double* Q, const double* Y, const double* mean, const double* weights,
    Index n, Index count, Index l, double* partials) {
  const Index warp = Index(blockIdx.x) * WARPS + threadIdx.x / 32, c = warp % l;
  const Index row = warp / l * 128 + threadIdx.x % 32;
  if (warp / l * 128 >= n) return;
  double errors[4], weight[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    weight[i] = get_row_factor(weights, row + 32 * i, row + 32 * i < n);
    errors[i] = weight[i] > 0 ? Y[(row + 32 * i) * l + c] - mean[c] : 0.0;
  }
  for (int a = 0; a <= count; ++a) {
    double sums[2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[0] += weight[i] * errors[i] * errors[i], sums[1] += weight[i] * errors[i];
      if (a < count && weight[i] > 0) errors[i] -= T[(row + 32 * i) * count + a] * Q[a * l + c];
    }
    sum_over_lanes<32>(sums);
    if (threadIdx.x % 32 < 2) partials[((warp / l * 2 + threadIdx.x % 2) * (count + 1) + a) * l + c] = threadIdx.x % 2 ? sums[1] : sums[0];
  }
}
