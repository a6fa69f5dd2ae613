// Partial sums of Z'Z, where a row of Z is (x - shift, y - shift, 1) times its weight's root.
// X is read in place: it is shifted and widened on the way to shared memory.
//
// A block takes one pair of column tiles, I <= J, and every `splits`-th stage of rows. Its 8 warps
// take the pair's 16x16 subtiles cyclically, so that skipping those below the diagonal or beyond
// the last column unloads the four schedulers equally.

constexpr int THREADS = 256, PITCH = TILE + 4;  // 4 mod 16: fragments load without bank conflicts
constexpr int WARP_ROWS = TILE / 32, WARP_COLUMNS = TILE / 64;  // subtiles per warp
constexpr int ROW_STEP = THREADS / TILE, LOAD_COUNT = STAGE_ROWS / ROW_STEP;
constexpr int WORDS = 8 / sizeof(REAL);  // Y is always float64, and travels as so many REALs

__device__ __forceinline__ double join_words(Vector<double, 1> words) { return words.at[0]; }
__device__ __forceinline__ double join_words(Vector<float, 2> words) {
  return __hiloint2double(__float_as_int(words.at[1]), __float_as_int(words.at[0]));
}

// One thread's column of Z for one stage, between global and shared memory.
struct ColumnLoader {
  const REAL* source;  // null for the column of ones and beyond
  Index stride;
  double shift;
  bool is_x;
  Vector<REAL, WORDS> values[LOAD_COUNT];

  __device__ __forceinline__ void load(int row, int n, const Index* index) {
    const REAL* next = source + row * stride;
    const int remaining = source ? n - row : 0;
#pragma unroll
    for (int i = 0; i < LOAD_COUNT; ++i, next += ROW_STEP * stride) {
      if (i * ROW_STEP >= remaining) continue;
      const REAL* address = GATHER && is_x ? source + index[row + i * ROW_STEP] * stride : next;
      values[i].at[0] = __ldg(address);
      if (WORDS == 2 && !is_x) values[i].at[WORDS - 1] = __ldg(address + 1);
    }
  }
  __device__ __forceinline__ void store(double* target, int row, int n, const double* roots) const {
#pragma unroll
    for (int i = 0; i < LOAD_COUNT; ++i) {
      const double z = (is_x ? values[i].at[0] : join_words(values[i])) - shift;
      target[i * ROW_STEP * PITCH] = i * ROW_STEP >= n - row ? 0.0 : WEIGHTED ? z * roots[row + i * ROW_STEP] : z;
    }
  }
};

// `tasks` has I, J, split and splits for each block. `partials` is [blocks][TILE][TILE].
// Shared memory: 2 (TILE / 64) STAGE_ROWS PITCH doubles.
extern "C" __global__ void __launch_bounds__(256, RESIDENT) gram(
    const REAL* X, Index stride, const Index* index, int n, int m, const double* Y, int l,
    const double* shift, const double* roots, const int* tasks, double* partials) {
  const int* task = tasks + 4 * blockIdx.x;
  const int width = m + l + 1, I = task[0], J = task[1], stage_stride = task[3] * STAGE_ROWS;
  const bool is_off_diagonal = TILE == 128 && I != J;
  const int tile_column = threadIdx.x % TILE, first_row = threadIdx.x / TILE;
  auto create_loader = [&](int c) -> ColumnLoader {
    if (c < m) return {X + c, stride, shift[c], true};
    if (c < m + l) return {reinterpret_cast<const REAL*>(Y + (c - m)), l * WORDS, shift[c]};
    return {nullptr, 0, c == m + l ? -1.0 : 0.0};
  };
  ColumnLoader left = create_loader(I + tile_column), right = create_loader(J + tile_column);

  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quad_index = threadIdx.x % 4;
  const int warp_row = warp / 4, warp_column = warp_row ? 7 - warp : warp;
  unsigned active_mask = 0;
#pragma unroll
  for (int e = 0; e < WARP_ROWS * WARP_COLUMNS; ++e) {
    const int i = I + 16 * (warp_row + 2 * (e / WARP_COLUMNS)), j = J + 16 * (warp_column + 4 * (e % WARP_COLUMNS));
    active_mask |= unsigned(i <= j && j < width) << e;
  }

  constexpr int PANEL = STAGE_ROWS * PITCH, BUFFER = TILE / 64 * PANEL;
  auto load_stage = [&](int start) {
    left.load(start + first_row, n, index);
    if (is_off_diagonal) right.load(start + first_row, n, index);
  };
  auto store_stage = [&](double* buffer, int start) {
    double* target = buffer + first_row * PITCH + tile_column;
    left.store(target, start + first_row, n, roots);
    if (is_off_diagonal) right.store(target + PANEL, start + first_row, n, roots);
  };
  double sums[WARP_ROWS][WARP_COLUMNS][2][4] = {};
  auto multiply_eight_rows = [&](const double* rows) {
    auto get_pair = [&](int offset) { return *reinterpret_cast<const Pair*>(rows + quad_index * PITCH + 2 * group + offset); };
    Pair b[WARP_COLUMNS][2];
#pragma unroll
    for (int e = 0; e < 2 * WARP_COLUMNS; ++e)
      b[e / 2][e % 2] = get_pair(is_off_diagonal * PANEL + 16 * warp_column + 64 * (e / 2) + 4 * (e % 2) * PITCH);
#pragma unroll
    for (int i = 0; i < WARP_ROWS; ++i) {
      const Pair a0 = get_pair(16 * warp_row + 32 * i), a1 = get_pair(16 * warp_row + 32 * i + 4 * PITCH);
#pragma unroll
      for (int j = 0; j < WARP_COLUMNS; ++j)
        if (active_mask >> (i * WARP_COLUMNS + j) & 1) {
          multiply_add(sums[i][j][0], a0, a1, b[j][0].at[0], b[j][1].at[0]);
          multiply_add(sums[i][j][1], a0, a1, b[j][0].at[1], b[j][1].at[1]);
        }
    }
  };

  int row = task[2] * STAGE_ROWS;
  load_stage(row);
  store_stage(shared, row);
  load_stage(row + stage_stride);
  __syncthreads();
#pragma unroll 1
  for (int parity = 0; row < n; row += stage_stride, parity ^= 1) {
#pragma unroll
    for (int k = 0; k < STAGE_ROWS; k += 8) {
      // The two warps of a scheduler move data at different times, so one is always multiplying.
      if (k == (warp_row ? STAGE_ROWS / 2 : 0)) {
        store_stage(shared + (parity ^ 1) * BUFFER, row + stage_stride);
        load_stage(row + 2 * stage_stride);
      }
      multiply_eight_rows(shared + parity * BUFFER + k * PITCH);
    }
    __syncthreads();
  }

  // Fragments were loaded two columns at a time, which interleaves their rows and columns.
  double* out = partials + Index(blockIdx.x) * TILE * TILE;
#pragma unroll
  for (int e = 0; e < 4 * WARP_ROWS * WARP_COLUMNS; ++e) {
    const int i = e / 4 / WARP_COLUMNS, j = e / 4 % WARP_COLUMNS, c = e % 4;
    const int out_row = 16 * (warp_row + 2 * i) + 2 * group + c / 2;
    const int out_column = 16 * (warp_column + 4 * j) + 4 * quad_index + 2 * (c % 2);
    *reinterpret_cast<Pair*>(out + out_row * TILE + out_column) = {{sums[i][j][0][c], sums[i][j][1][c]}};
  }
}
