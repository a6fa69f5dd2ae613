// Z R' for up to 8 GROUPS vectors, with Z = X - 1 v'. X goes straight into tensor-core fragments.
// A warp takes 32 rows and `span` columns. `out` is [splits][n][out_stride], to be summed over splits.
extern "C" __global__ void __launch_bounds__(128, RESIDENT) project(
    const REAL* __restrict__ X, Index stride, const Index* __restrict__ index, int n, int m,
    const double* __restrict__ v, const double* __restrict__ R, int count, int span,
    double* __restrict__ out, Index out_stride) {
  const int group = threadIdx.x % 32 / 4, quad_index = threadIdx.x % 4;
  const int splits = (m + span - 1) / span, split = blockIdx.x % splits;
  const int first_row = blockIdx.x / splits * 128 + threadIdx.x / 32 * 32;
  if (first_row >= n) return;
  const REAL* rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i] = get_row(X, stride, index, first_row + 8 * i + group, n);

  double sums[2][GROUPS][4] = {};
#pragma unroll 1
  for (int first = split * span; first < (split + 1) * span && first < m; first += 32) {
    REAL x[2][4][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) load_columns<PACK>(x[i % 2][i / 2], rows[i / 2], first + 16 * (i % 2), quad_index, 4, m);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      double shift[4], r[GROUPS][4];
      load_columns<1>(shift, v, first + 16 * half, quad_index, 4, m);
#pragma unroll
      for (int q = 0; q < GROUPS; ++q)
        load_columns<PACK>(r[q], R + Index(8 * q + group < count ? 8 * q + group : 0) * m, first + 16 * half, quad_index, 4, m);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int tile = step % 2, j = step / 2 * 2;
        const REAL *upper = x[half][2 * tile], *lower = x[half][2 * tile + 1];
        const Pair a0 = {{upper[j] - shift[j], lower[j] - shift[j]}};
        const Pair a1 = {{upper[j + 1] - shift[j + 1], lower[j + 1] - shift[j + 1]}};
#pragma unroll
        for (int q = 0; q < GROUPS; ++q) multiply_add(sums[tile][q], a0, a1, r[q][j], r[q][j + 1]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int e = 0; e < 2 * GROUPS; ++e) {
      const int row = first_row + 8 * i + group, vector = 8 * (e / 2) + 2 * quad_index + e % 2;
      if (row < n && vector < count) out[(Index(split) * n + row) * out_stride + vector] = sums[i / 2][e / 2][2 * (i % 2) + e % 2];
    }
  }
}
