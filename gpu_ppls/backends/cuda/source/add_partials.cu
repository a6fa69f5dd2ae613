// Sums of the blocks' partial sums, in a fixed order, so that results repeat bit for bit.

// sums = the sum of `count` rows, plus its own value if `accumulate`.
// A block takes 32 columns, and its warps share the rows. Shared memory: blockDim.x doubles.
extern "C" __global__ void __launch_bounds__(512) add_partials(
    const double* __restrict__ partials, int count, Index size, double* __restrict__ sums, int accumulate) {
  const Index column = Index(blockIdx.x) * 32 + threadIdx.x % 32;
  const int warps = blockDim.x / 32;
  double total = 0;
  if (column < size) {
#pragma unroll 8
    for (int row = threadIdx.x / 32; row < count; row += warps)
      total += partials[row * size + column];
  }
  shared[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x < 32 && column < size) {
    for (int warp = 1; warp < warps; ++warp) total += shared[32 * warp + threadIdx.x];
    sums[column] = accumulate ? sums[column] + total : total;
  }
}

// G += the partial sums of `gram`, mirrored. `pairs` has I, J, the first block and the splits.
// A block takes one row of a tile.
extern "C" __global__ void __launch_bounds__(512) add_gram_partials(
    const double* __restrict__ partials, const int* __restrict__ pairs, int width, double* G) {
  const int tile = blockDim.x, *pair = pairs + 4 * (blockIdx.x / tile);
  const Index i = pair[0] + blockIdx.x % tile, j = pair[1] + threadIdx.x;
  if (j < i || j >= width) return;
  double total = 0;
#pragma unroll 8
  for (Index block = pair[2]; block < pair[2] + pair[3]; ++block)
    total += partials[(block * tile + blockIdx.x % tile) * tile + threadIdx.x];
  G[j * width + i] = G[i * width + j] += total;
}
