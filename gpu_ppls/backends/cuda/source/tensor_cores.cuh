// Float64 tensor-core products, for sm_80 and later. Lane = 4 * group + quad_index.

typedef Vector<double, 2> Pair;

// C (16x8) += A (16x8) B (8x8), per lane:
//   a0 = A[group, group + 8][quad_index]    a1 = A[group, group + 8][quad_index + 4]
//   b0 = B[quad_index][group]               b1 = B[quad_index + 4][group]
//   c  = C[group, group + 8][2 quad_index, 2 quad_index + 1], row-major
__device__ __forceinline__ void multiply_add(double (&c)[4], Pair a0, Pair a1, double b0, double b1) {
#ifndef __CUDA_ARCH__
  emulate_m16n8k8(c, a0.at, a1.at, b0, b1);
#elif __CUDA_ARCH__ >= 900 && !defined(FORCE_M8N8K4)
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a0.at[0]), "d"(a0.at[1]), "d"(a1.at[0]), "d"(a1.at[1]), "d"(b0), "d"(b1));
#else
  auto m8n8k4 = [](double& c0, double& c1, double a, double b) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c0), "+d"(c1) : "d"(a), "d"(b));
  };
  m8n8k4(c[0], c[1], a0.at[0], b0), m8n8k4(c[2], c[3], a0.at[1], b0);
  m8n8k4(c[0], c[1], a1.at[0], b1), m8n8k4(c[2], c[3], a1.at[1], b1);
#endif
}

// Row `row` of X, or of X[index]. Rows past the end repeat the last.
__device__ __forceinline__ const REAL* get_row(const REAL* X, Index stride, const Index* index, int row, int n) {
  row = row < n ? row : n - 1;
  return X + (index ? index[row] : row) * stride;
}

// Any column order serves, so each of `lane_count` lanes takes the 4 that it can load widest.
__device__ __forceinline__ int get_column(int lane_index, int lane_count, int j) {
  return PACK * (lane_index + lane_count * (j / PACK)) + j % PACK;
}

// WIDTH elements per load. Columns at or beyond m read as 0.
template <int WIDTH, class T> __device__ __forceinline__ void load_columns(
    T (&out)[4], const T* __restrict__ row, int first, int lane_index, int lane_count, int m) {
#pragma unroll
  for (int j = 0; j < 4; j += WIDTH) {
    const int column = first + get_column(lane_index, lane_count, j);
    Vector<T, WIDTH> pack = {};
    if (column < m) pack = *reinterpret_cast<const Vector<T, WIDTH>*>(row + column);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) out[j + i] = pack.at[i];
  }
}
