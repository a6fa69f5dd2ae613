// The sweep for rows too long for a team's registers, one panel of rows a launch.
//
// Each block owns a segment of columns in a group of the panel's rows. It takes its part of t for
// this panel, and finishes the previous one, which is still in L2 and whose parts are all known.
// The launch boundary is the only ordering between blocks.

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int PACKS = 4 / PACK, SEGMENT = 4 * THREADS;

// One warp a row: parts[row][segment] = (X - u v')[row, segment] r[segment].
__device__ __forceinline__ void start_rows(
    const REAL* X, Index stride, int begin, int end, int columns, const double* u,
    const double* v, const double* r, double* parts, int segments) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int row = begin + threadIdx.x / 32; row < end; row += WARPS, parts += WARPS * segments) {
    Pack x[SEGMENT / 32 / PACK];
#pragma unroll
    for (int p = 0; p < SEGMENT / 32 / PACK; ++p) {
      const int column = (32 * p + lane) * PACK;
      x[p] = load_pack(X + row * stride + column, column < columns);
    }
    const double scale = get_row_factor(u, row, true);
    double dot[1] = {};
#pragma unroll
    for (int p = 0; p < SEGMENT / 32 / PACK; ++p) {
      forget_shared_memory();
      const WidePack shift = reinterpret_cast<const WidePack*>(v)[32 * p + lane];
      const WidePack direction = reinterpret_cast<const WidePack*>(r)[32 * p + lane];
#pragma unroll
      for (int e = 0; e < PACK; ++e) dot[0] += (x[p].at[e] - scale * shift.at[e]) * direction.at[e];
    }
    sum_over_lanes<32>(dot);
    if (lane == 0) parts[threadIdx.x / 32 * segments] = dot[0];
  }
}

// Launched for panel = 0, 1, ... and once more. `parts` has room for two panels' rows × segments,
// and `partials` starts as zeros. `out` may be X. Shared memory: 2 SEGMENT + 4 WARPS doubles.
extern "C" __global__ void __launch_bounds__(256, 2) sweep_panels(
    const REAL* X, Index stride, int n, int m, const double* v, const double* r,
    const double* f, const double* weights, const double* u, double* t, double* out,
    double* partials, double* parts, int group_rows, int panel) {
  const int segments = (m + SEGMENT - 1) / SEGMENT;
  const int segment = blockIdx.x % segments, group = blockIdx.x / segments;
  const int panel_rows = gridDim.x / segments * group_rows, offset = segment * SEGMENT;
  const int columns = m - offset < SEGMENT ? m - offset : SEGMENT;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  X += offset;

  double *own_v = shared, *own_r = shared + SEGMENT, *factors = shared + 2 * SEGMENT;
  for (int column = threadIdx.x; column < SEGMENT; column += THREADS) {
    own_v[column] = column < columns ? v[offset + column] : 0.0;
    own_r[column] = column < columns ? r[offset + column] : 0.0;
  }
  double* squares = factors + 3 * WARPS;  // each warp's part of t't
  if (lane == 0) squares[warp] = 0;
  __syncthreads();

  int begin = panel * panel_rows + group * group_rows;
  int end = begin + group_rows < n ? begin + group_rows : n;
  double* new_parts = parts + Index(panel % 2 * panel_rows + group * group_rows) * segments;
  start_rows(X, stride, begin, end, columns, u, own_v, own_r, new_parts + segment, segments);
  if (panel == 0) return;

  begin -= panel_rows;
  end = begin + group_rows < n ? begin + group_rows : n;
  parts += Index((panel - 1) % 2 * panel_rows + group * group_rows + warp) * segments;
  double by_t[PACKS][PACK] = {}, by_f[PACKS][PACK] = {};
#pragma unroll 1
  for (int row = begin; row < end; row += WARPS, parts += WARPS * segments) {
    Pack x[WARPS][PACKS];
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
#pragma unroll
      for (int p = 0; p < PACKS; ++p) {
        const int column = (p * THREADS + threadIdx.x) * PACK;
        x[i][p] = load_pack(X + (row + i) * stride + column, row + i < end && column < columns);
      }
    }
    const bool inside = row + warp < end;
    double dot[1] = {};
#pragma unroll 1
    for (int part = lane; inside && part < segments; part += 32) dot[0] += parts[part];
    sum_over_lanes<32>(dot);
    if (lane == 0) {
      if (inside && segment == 0) t[row + warp] = dot[0];
      factors[3 * warp] = get_row_factor(u, row + warp, inside);
      const double weight = get_row_factor(weights, row + warp, inside);
      factors[3 * warp + 1] = weight * dot[0];
      factors[3 * warp + 2] = weight * get_row_factor(f, row + warp, inside);
      squares[warp] += weight * dot[0] * dot[0];
    }
    __syncthreads();
    const int rows_to_store = out ? end - row : 0;
    double* line = out + Index(row) * m + offset;
#pragma unroll
    for (int i = 0; i < WARPS; ++i, line += m) {
      forget_shared_memory();
#pragma unroll
      for (int p = 0; p < PACKS; ++p) {
        const int column = (p * THREADS + threadIdx.x) * PACK;
        double z[PACK];
#pragma unroll
        for (int e = 0; e < PACK; ++e) {
          z[e] = x[i][p].at[e] - factors[3 * i] * own_v[column + e];
          by_t[p][e] += factors[3 * i + 1] * z[e];
          by_f[p][e] += factors[3 * i + 2] * z[e];
        }
        if (i < rows_to_store && column < columns) store_pack(line + column, z);
      }
    }
    __syncthreads();
  }

  partials += Index(group) * (2 * m + 1) + offset;
  if (threadIdx.x + segment == 0)
    for (int other = 0; other < WARPS; ++other) partials[2 * m] += squares[other];
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const int column = (c / PACK * THREADS + threadIdx.x) * PACK + c % PACK;
    if (column < columns) {
      partials[column] += by_t[c / PACK][c % PACK];
      partials[m + column] += by_f[c / PACK][c % PACK];
    }
  }
}
