// With Z = X - u v': t = Z r, and weighted partial sums of Z't, Z'f and t't, from one read of X.
//
// A team of TEAM threads, from one to a whole block, owns ROWS rows at a time. Each thread keeps
// COLUMNS columns of them, and both sums for those columns, in registers. With CLUSTER above 1 a
// row is spread over that many blocks, which swap their parts of t through shared memory.

constexpr int TEAMS = THREADS / TEAM, WIDTH = TEAM * COLUMNS;
constexpr int PACKS = COLUMNS / PACK, GAP = TEAM * PACK;  // a thread's loads, and their spacing
constexpr int SLOTS = THREADS / 32 * CLUSTER;             // one for each warp of a cluster

#if CLUSTER > 1
#define CLUSTER_SHAPE __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_SHAPE
#endif

__device__ __forceinline__ void wait_for_team() {
#if CLUSTER > 1
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
#else
  __syncthreads();
#endif
}

// Gives every thread of a team the sums of all their `dots`.
__device__ __forceinline__ void sum_over_team(double (&dots)[ROWS], double* slots) {
  sum_over_lanes<(TEAM < 32 ? TEAM : 32)>(dots);
#if TEAM > 32
  constexpr int PARTS = TEAM / 32 * CLUSTER, LANES = CLUSTER > 1 ? 32 : PARTS;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (lane < CLUSTER) {
    double* slot = slots + blockIdx.x % CLUSTER * (THREADS / 32) + warp;
#if CLUSTER > 1
    slot = static_cast<double*>(__cluster_map_shared_rank(slot, lane));
#endif
#pragma unroll
    for (int i = 0; i < ROWS; ++i) slot[i * SLOTS] = dots[i];
  }
  wait_for_team();
  const double* own = slots + threadIdx.x / TEAM * PARTS + lane % LANES;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    dots[i] = lane % LANES < PARTS ? own[i * SLOTS] : 0.0;
#pragma unroll
    for (int skip = 32; skip < PARTS; skip += 32)
      if (lane + skip < PARTS) dots[i] += own[i * SLOTS + skip];
  }
  sum_over_lanes<LANES>(dots);
#endif
}

// `out` may be X and `t` may be u. Shared memory: 2 (COLUMNS THREADS + ROWS SLOTS) doubles.
extern "C" __global__ void CLUSTER_SHAPE __launch_bounds__(THREADS, RESIDENT) sweep_teams(
    const REAL* X, Index stride, int n, int m, const double* v, const double* r, const double* f,
    const double* weights, const double* u, double* t, double* out, double* partials) {
  const int member = threadIdx.x % TEAM, team = TEAMS > 1 ? threadIdx.x / TEAM : 0;
  const int block_column = blockIdx.x % CLUSTER * WIDTH;
  const int first_column = block_column + member * PACK;
  const int group = blockIdx.x / CLUSTER, rows_apart = gridDim.x / CLUSTER * TEAMS * ROWS;

  // v and r side by side, in the order that threads read them, so that no banks conflict.
  Vector<double, 2>* vr = reinterpret_cast<Vector<double, 2>*>(shared) + member;
  double* slots = shared + 2 * COLUMNS * THREADS;
  if (team == 0) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const int column = first_column + c / PACK * GAP + c % PACK;
      vr[c * TEAM] = {{column < m ? v[column] : 0.0, column < m ? r[column] : 0.0}};
    }
  }
  wait_for_team();

  const int columns_left = m - first_column;
  auto has_pack = [&](int p) { return p * GAP < columns_left; };

  Pack next[ROWS][PACKS];
  double next_u[ROWS];
  auto fetch = [&](int row) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const REAL* start = X + (row + i) * stride + first_column;
#pragma unroll
      for (int p = 0; p < PACKS; ++p)
        next[i][p] = load_pack(start + p * GAP, has_pack(p) && row + i < n);
#if PREFETCH  // one request for each 32-byte sector of the next iteration
      constexpr int SECTOR = 32 / sizeof(REAL);
      const int later = row + i + rows_apart, column = block_column + member * SECTOR;
#pragma unroll
      for (int skip = 0; skip < WIDTH; skip += TEAM * SECTOR)
        if (later < n && column + skip < m) prefetch_to_l2(X + later * stride + column + skip);
#endif
      next_u[i] = get_row_factor(u, row + i, row + i < n);
    }
  };

  double by_t[COLUMNS] = {}, by_f[COLUMNS] = {}, tt = 0;
  int row = (group * TEAMS + team) * ROWS;
  fetch(row);
  // The whole block leaves together, since its teams share barriers and warps.
#pragma unroll 1
  for (int parity = 0; row - team * ROWS < n; row += rows_apart, parity ^= 1) {
    double z[ROWS][COLUMNS], dots[ROWS] = {};
    forget_shared_memory();
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const Vector<double, 2> pair = vr[c * TEAM];
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        z[i][c] = next[i][c / PACK].at[c % PACK] - next_u[i] * pair.at[0];
        dots[i] += z[i][c] * pair.at[1];
      }
    }
    if (out) {
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        double* start = out + Index(row + i) * m + first_column;
#pragma unroll
        for (int p = 0; p < PACKS; ++p)
          if (row + i < n && has_pack(p)) store_pack(start + p * GAP, z[i] + p * PACK);
      }
    }
    double row_f[ROWS], row_weight[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      row_f[i] = get_row_factor(f, row + i, row + i < n);
      row_weight[i] = get_row_factor(weights, row + i, row + i < n);
    }
    fetch(row + rows_apart);  // in flight while the team adds up

    // Two sets of slots, used in turn, need only one barrier an iteration.
    sum_over_team(dots, slots + parity * ROWS * SLOTS);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (first_column == 0 && row + i < n) t[row + i] = dots[i];
      const double weighted = dots[i] * row_weight[i], weighted_f = row_f[i] * row_weight[i];
      tt += weighted * dots[i];
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        by_t[c] += weighted * z[i][c];
        by_f[c] += weighted_f * z[i][c];
      }
    }
  }

  // The teams' sums take the place of v and r, as [TEAMS][2][WIDTH], to be added up.
  __syncthreads();
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    double* cell = shared + team * 2 * WIDTH + member * PACK + p * GAP;
    store_pack(cell, by_t + p * PACK);
    store_pack(cell + WIDTH, by_f + p * PACK);
  }
  __syncthreads();
  partials += Index(group) * (2 * m + 1);
#pragma unroll 1
  for (int cell = threadIdx.x; cell < 2 * WIDTH; cell += THREADS) {
    const int column = block_column + cell % WIDTH;
    double total = 0;
#pragma unroll 4
    for (int other = 0; other < TEAMS; ++other) total += shared[other * 2 * WIDTH + cell];
    if (column < m) partials[cell / WIDTH * m + column] = total;
  }
  __syncthreads();
  if (member == 0) shared[team] = tt;
  __syncthreads();
  if (threadIdx.x + block_column == 0) {
    for (int other = 1; other < TEAMS; ++other) tt += shared[other];
    partials[2 * m] = tt;
  }
}
