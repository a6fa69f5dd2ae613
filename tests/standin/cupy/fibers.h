// Runs CUDA source on the CPU, with each thread a fiber, for one-dimensional launches.
// A warp runs as far ahead of the others as barriers let it, and a block as far ahead of its
// cluster, so that a missing barrier reads stale or NaN shared memory.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__
#define __ldg(address) (*(address))
#define sqrt __builtin_sqrt
#define fabs __builtin_fabs
#define log __builtin_log
#define UNCHECKED __attribute__((no_sanitize("alignment")))
#define EXPORTED extern "C" __attribute__((visibility("default"))) UNCHECKED
#ifndef CLUSTER
#define CLUSTER 1
#endif

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

constexpr int SHARED_ROOM = 192 << 10, GUARD_BYTES = 4 << 10;
extern "C" { __align__(16) double shared[SHARED_ROOM / 8]; }  // the running block's

namespace emulator {

enum State { READY, AT_SHUFFLE, AT_MMA, AT_BLOCK_BARRIER, AT_CLUSTER_BARRIER, DONE };

struct Fiber {
  void* jump[5];
  bool started;
  State state;
  int line, partner;
  double offered, received;
};

constexpr int STACK_BYTES = 32 << 10;
static Fiber fibers[CLUSTER][1024], *running;
static __align__(16) char parked_shared[CLUSTER][SHARED_ROOM];
static void *scheduler[5], **arguments;
static void (*body)();
static const char* fault;
static bool reversed;

// ucontext only gives each fiber its stack: its own switch costs a system call.
__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }

UNCHECKED __attribute__((noinline)) static void pause(State state, int line) {
  running->state = state;
  running->line = line;
  if (!__builtin_setjmp(running->jump)) jump(scheduler);
}

static void live() {
  for (;;) {
    body();
    pause(DONE, 0);
  }
}

UNCHECKED __attribute__((noinline)) static void start(Fiber& fiber) {
  static char* stacks[CLUSTER * 1024];
  static ucontext_t context;
  char*& stack = stacks[&fiber - fibers[0]];
  if (!stack) stack = (char*)malloc(STACK_BYTES);
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, live, 0);
  fiber.started = true;
  setcontext(&context);
}

UNCHECKED __attribute__((noinline)) static void resume(Fiber& fiber) {
  running = &fiber;
  if (__builtin_setjmp(scheduler)) return;
  if (fiber.started) jump(fiber.jump);
  start(fiber);
}

static int in_order(int i, int count) { return reversed ? count - 1 - i : i; }

UNCHECKED static bool together(const Fiber* group, int count, const Fiber& first, const char* why) {
  for (int i = 0; i < count && !fault; ++i)
    if (group[i].state != first.state || group[i].line != first.line) fault = why;
  return !fault;
}

// The operands of a tensor-core product, which the lanes of the running warp fill in.
static double mma_A[16][8], mma_B[8][8], mma_C[16][8];

UNCHECKED __attribute__((optimize("O3"))) static void multiply_fragments() {
  for (int i = 0; i < 16; ++i) {
    double row[8] = {};
    for (int k = 0; k < 8; ++k)
      for (int j = 0; j < 8; ++j) row[j] += mma_A[i][k] * mma_B[k][j];
    memcpy(mma_C[i], row, sizeof row);
  }
}

UNCHECKED static void run_warp(Fiber* block, int first, int lanes) {
  Fiber* warp = block + first;
  for (;;) {
    bool shuffling = false;
    for (int i = 0; i < lanes; ++i) {
      int lane = in_order(i, lanes);
      threadIdx.x = first + lane;
      resume(warp[lane]);
      shuffling |= warp[lane].state == AT_SHUFFLE || warp[lane].state == AT_MMA;
    }
    if (shuffling && lanes < 32) fault = "shuffle in a partial warp";
    if (!shuffling || !together(warp, lanes, warp[0], "divergent shuffle")) return;
    if (warp[0].state == AT_MMA) multiply_fragments();
    else for (int lane = 0; lane < 32; ++lane) warp[lane].received = warp[warp[lane].partner].offered;
  }
}

UNCHECKED static void run_block(Fiber* block) {
  int threads = blockDim.x, warps = (threads + 31) / 32;
  do {
    for (int i = 0; i < warps && !fault; ++i) {
      int first = 32 * in_order(i, warps);
      run_warp(block, first, threads - first < 32 ? threads - first : 32);
    }
  } while (together(block, threads, block[0], "divergent barrier") &&
           block[0].state == AT_BLOCK_BARRIER);
}

UNCHECKED static void run_cluster(int first_block, int shared_bytes) {
  int watched = shared_bytes + GUARD_BYTES;
  for (auto& parked : parked_shared) memset(parked, 0xFF, watched);
  do {
    for (int i = 0; i < CLUSTER && !fault; ++i) {
      int rank = in_order(i, CLUSTER);
      blockIdx.x = first_block + rank;
      memcpy(shared, parked_shared[rank], watched);
      run_block(fibers[rank]);
      memcpy(parked_shared[rank], shared, watched);
    }
    for (auto& block : fibers) together(block, 1, fibers[0][0], "divergent cluster barrier");
  } while (!fault && fibers[0][0].state != DONE);
  for (auto& parked : parked_shared)
    if (parked[shared_bytes] != char(0xFF) ||
        memcmp(parked + shared_bytes, parked + shared_bytes + 1, GUARD_BYTES - 1))
      fault = "write beyond shared memory";
}

// A parameter is described by its role (value, read or written) and NumPy's code for its type.
constexpr char code(float*) { return 'f'; }
constexpr char code(double*) { return 'd'; }
constexpr char code(int*) { return 'i'; }
constexpr char code(long long*) { return 'q'; }
template <class T> struct Parameter { static constexpr char role = 'v', type = code((T*)0); };
template <class T> struct Parameter<T*> : Parameter<T> { static constexpr char role = 'w'; };
template <class T> struct Parameter<const T*> : Parameter<T> { static constexpr char role = 'r'; };

template <class... P> const char* describe(void (*)(P...)) {
  static const struct { char text[sizeof...(P)][3], end; } signature = {
      {{Parameter<P>::role, Parameter<P>::type, ' '}...}, 0};
  return signature.text[0];
}

template <class... P> struct Call {  // braces read the arguments from left to right
  Call(void (*kernel)(P...), P... values) { kernel(values...); }
};

template <class... P> UNCHECKED void call(void (*kernel)(P...)) {
  void** next = arguments;
  Call<P...>{kernel, *(P*)*next++...};
}

UNCHECKED static const char* launch(int blocks, int threads, int shared_bytes) {
  gridDim.x = blocks;
  blockDim.x = threads;
  fault = nullptr;
  for (int i = 0; i < blocks / CLUSTER && !fault; ++i)
    run_cluster(CLUSTER * in_order(i, blocks / CLUSTER), shared_bytes);
  if (fault) memset(fibers, 0, sizeof fibers);
  return fault;
}

}  // namespace emulator

extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::fault = "misaligned address";
  emulator::jump(emulator::scheduler);
}

static void __syncthreads(int line = __builtin_LINE()) {
  emulator::pause(emulator::AT_BLOCK_BARRIER, line);
}

static void __cluster_barrier_arrive() {}

static void __cluster_barrier_wait(int line = __builtin_LINE()) {
  emulator::pause(emulator::AT_CLUSTER_BARRIER, line);
}

static void* __cluster_map_shared_rank(const void* address, unsigned rank) {
  if (rank == blockIdx.x % CLUSTER) return (void*)address;
  return emulator::parked_shared[rank] + ((const char*)address - (const char*)shared);
}

UNCHECKED static double __shfl_xor_sync(unsigned mask, double value, int offset,
                                        int line = __builtin_LINE()) {
  if (mask != 0xFFFFFFFF) emulator::fault = "only whole warps may shuffle here";
  emulator::running->offered = value;
  emulator::running->partner = (threadIdx.x ^ offset) % 32;
  emulator::pause(emulator::AT_SHUFFLE, line);
  return emulator::running->received;
}

static int __float_as_int(float value) { return __builtin_bit_cast(int, value); }

static double __hiloint2double(unsigned high, unsigned low) {
  return __builtin_bit_cast(double, (unsigned long long)high << 32 | low);
}

// mma.sync.m16n8k8 in float64, with the fragment layout of the PTX manual.
UNCHECKED static void emulate_m16n8k8(double (&c)[4], const double* a0, const double* a1, double b0,
                                      double b1, int line = __builtin_LINE()) {
  using namespace emulator;
  const int group = threadIdx.x % 32 / 4, quad_index = threadIdx.x % 4;
  for (int i = 0; i < 2; ++i) {
    mma_A[group + 8 * i][quad_index] = a0[i];
    mma_A[group + 8 * i][quad_index + 4] = a1[i];
  }
  mma_B[quad_index][group] = b0;
  mma_B[quad_index + 4][group] = b1;
  pause(AT_MMA, line);
  for (int i = 0; i < 4; ++i) c[i] += mma_C[group + 8 * (i / 2)][2 * quad_index + i % 2];
}

#define EXPORT_KERNEL(kernel)                                                             \
  EXPORTED const char* emulated_signature() { return emulator::describe(kernel); }        \
  EXPORTED int emulated_cluster_size() { return CLUSTER; }                                \
  EXPORTED const char* emulated_launch(int blocks, int threads, int shared_bytes,         \
                                       int reversed, void** arguments) {                  \
    emulator::body = [] { emulator::call(kernel); };                                      \
    emulator::arguments = arguments;                                                      \
    emulator::reversed = reversed;                                                        \
    return emulator::launch(blocks, threads, shared_bytes);                               \
  }
