// U'Z for up to 8 GROUPS vectors, with Z = X - 1 v', and then weights'(Z * Z) if there are weights,
// which have U's row stride. A warp takes 32 columns and every `splits`-th block of 32 rows.
// `partials` is [splits][count, plus 1 with weights][m].
extern "C" __global__ void __launch_bounds__(128, RESIDENT) back_project(
    const REAL* __restrict__ X, Index stride, const Index* __restrict__ index, int n, int m,
    const double* __restrict__ v, const double* __restrict__ U, const double* __restrict__ weights,
    Index U_stride, int count, int splits, double* __restrict__ partials) {
  const int group = threadIdx.x % 32 / 4, quad_index = threadIdx.x % 4;
  const int warp = blockIdx.x * 4 + threadIdx.x / 32, strips = (m + 31) / 32;
  const int first = warp % strips * 32, split = warp / strips;
  if (split >= splits) return;
  double shift[4], sums[2][GROUPS][4] = {}, squares[4] = {};
  load_columns<1>(shift, v, first, group, 8, m);

#pragma unroll 1
  for (int row = split * 32 + quad_index; row - quad_index < n; row += splits * 32) {
    REAL x[8][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) load_columns<PACK>(x[i], get_row(X, stride, index, row + 4 * i, n), first, group, 8, m);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      double u[GROUPS][2], z[2][4];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int own_row = row + 4 * (i + h);
        const double weight = weights && own_row < n ? weights[own_row * U_stride] : 0.0;
#pragma unroll
        for (int q = 0; q < GROUPS; ++q) u[q][h] = own_row < n && 8 * q + group < count ? U[own_row * U_stride + 8 * q + group] : 0.0;
#pragma unroll
        for (int j = 0; j < 4; ++j) z[h][j] = x[i + h][j] - shift[j], squares[j] += weight * z[h][j] * z[h][j];
      }
#pragma unroll
      for (int e = 0; e < 2 * GROUPS; ++e) {
        const int j = e % 2 * 2, q = e / 2;
        multiply_add(sums[j / 2][q], {{z[0][j], z[0][j + 1]}}, {{z[1][j], z[1][j + 1]}}, u[q][0], u[q][1]);
      }
    }
  }
  sum_over_lanes<4>(squares);
  partials += Index(split) * (count + (weights != nullptr)) * m;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int column = first + get_column(group, 8, j);
    if (column < m && weights && quad_index == 0) partials[Index(count) * m + column] = squares[j];
#pragma unroll
    for (int e = 0; e < 2 * GROUPS; ++e) {
      const int vector = 8 * (e / 2) + 2 * quad_index + e % 2;
      if (column < m && vector < count) partials[Index(vector) * m + column] = sums[j / 2][e / 2][2 * (j % 2) + e % 2];
    }
  }
}
