// Each row's sum of squares of (X - 1 v') * gain - T P, where T is n x count.
// A warp takes 16 rows and `span` columns. `out` is [splits][n], to be summed over splits.
extern "C" __global__ void __launch_bounds__(128, RESIDENT) sum_residuals(
    const REAL* __restrict__ X, Index stride, int n, int m, const double* __restrict__ v,
    const double* __restrict__ gain, const double* __restrict__ T, const double* __restrict__ P,
    int count, int span, double* __restrict__ out) {
  const int group = threadIdx.x % 32 / 4, quad_index = threadIdx.x % 4;
  const int splits = (m + span - 1) / span, split = blockIdx.x % splits;
  const int row = blockIdx.x / splits * 64 + threadIdx.x / 32 * 16 + group;
  double squares[2] = {};
#pragma unroll 1
  for (int first = split * span; first < (split + 1) * span && first < m; first += 64) {
    REAL x[4][2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      load_columns<PACK>(x[i / 2][i % 2], get_row(X, stride, nullptr, row + 8 * (i % 2), n), first + 16 * (i / 2), quad_index, 4, m);
    double fitted[8][4] = {};
#pragma unroll 1
    for (int a = quad_index; a - quad_index < count; a += 8) {
      auto get_score = [&](int i, int b) { return i < n && b < count ? T[Index(i) * count + b] : 0.0; };
      const Pair a0 = {{get_score(row, a), get_score(row + 8, a)}};
      const Pair a1 = {{get_score(row, a + 4), get_score(row + 8, a + 4)}};
#pragma unroll
      for (int tile = 0; tile < 8; ++tile) {
        const int column = first + 16 * (tile / 2) + get_column(group / 2, 4, 2 * (tile % 2) + group % 2);
        auto get_loading = [&](int b) { return column < m && b < count ? P[Index(b) * m + column] : 0.0; };
        multiply_add(fitted[tile], a0, a1, get_loading(a), get_loading(a + 4));
      }
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      double shift[4], scale[4];
      load_columns<1>(shift, v, first + 16 * part, quad_index, 4, m);
      load_columns<1>(scale, gain, first + 16 * part, quad_index, 4, m);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int i = e / 4, j = e % 4;
        const double residual = (x[part][i][j] - shift[j]) * scale[j] - fitted[2 * part + j / 2][2 * i + j % 2];
        squares[i] += residual * residual;
      }
    }
  }
  sum_over_lanes<4>(squares);
  if (quad_index < 2 && row + 8 * quad_index < n)
    out[Index(split) * n + row + 8 * quad_index] = quad_index ? squares[1] : squares[0];
}
