// Put before every kernel. The launcher defines REAL, the type of X, and PACK, the number of its
// elements in one load: 16 bytes' worth where the rows are aligned, else 1.

// Offsets into X need 64 bits. Row and column numbers take 32: a launch has at most 2^30 rows.
typedef long long Index;

// Every kernel's only shared memory, sized at launch.
extern "C" { extern __shared__ __align__(16) double shared[]; }

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

typedef Vector<REAL, PACK> Pack;
typedef Vector<double, PACK> WidePack;

// Zeros stand in for whatever lies outside the matrix.
__device__ __forceinline__ Pack load_pack(const REAL* address, bool inside) {
  Pack pack = {};
  if (inside) pack = *reinterpret_cast<const Pack*>(address);
  return pack;
}

__device__ __forceinline__ void store_pack(double* address, const double* values) {
  WidePack pack;
#pragma unroll
  for (int e = 0; e < PACK; ++e) pack.at[e] = values[e];
  *reinterpret_cast<WidePack*>(address) = pack;
}

// Unlike a load, it takes no register, and no fence waits for it.
__device__ __forceinline__ void prefetch_to_l2(const REAL* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.L2 [%0];" ::"l"(address));
#endif
}

// Stops the compiler from keeping shared memory's values in registers that rows need.
__device__ __forceinline__ void forget_shared_memory() { asm volatile("" ::: "memory"); }

// A per-row factor that is 1 where the vector is absent, and 0 beyond the last row.
__device__ __forceinline__ double get_row_factor(const double* vector, int row, bool inside) {
  return !inside ? 0.0 : vector ? vector[row] : 1.0;
}

// Sums each value over aligned groups of LANES lanes. All lanes of a group get the same bits.
template <int LANES, int N> __device__ __forceinline__ void sum_over_lanes(double (&values)[N]) {
#pragma unroll
  for (int offset = LANES / 2; offset; offset /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(0xFFFFFFFF, values[i], offset);
  }
}
