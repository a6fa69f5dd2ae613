/* Enough of libcuda for a CUDA-aware MPI to run without a GPU.
 *
 * A device address lies in pages that cannot be read, and stands for a range of host memory that
 * only the driver's copy reaches. A library that touches such an address itself crashes.
 * The calls that are not here are weak stubs that succeed. */
#define _DEFAULT_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SUCCESS = 0, INVALID_VALUE = 1 };
enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_MEMORY = 2 };
enum { MOST_RANGES = 1 << 14 };

static struct range { char *device, *host; size_t size; } ranges[MOST_RANGES];
static int range_count;
static char context;
size_t mock_copied_bytes;

static struct range *range_of(const char *address) {
    for (struct range *r = ranges; r < ranges + range_count; r++)
        if (address >= r->device && address < r->device + r->size) return r;
    return NULL;
}

void *mock_device_address(void *host, size_t size) {
    for (struct range *r = ranges; r < ranges + range_count; r++)
        if (r->host == host && r->size == size) return r->device;
    char *device = mmap(NULL, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (device == MAP_FAILED || range_count == MOST_RANGES) abort();
    ranges[range_count++] = (struct range){device, host, size};
    return device;
}

static char *reachable(char *address, size_t size) {
    struct range *r = range_of(address);
    if (!r) return address;
    if (address + size > r->device + r->size) abort();
    mock_copied_bytes += size;
    return r->host + (address - r->device);
}

int cuMemcpy(char *to, char *from, size_t size) {
    memmove(reachable(to, size), reachable(from, size), size);
    return SUCCESS;
}

int cuMemcpyAsync(char *to, char *from, size_t size, void *stream) {
    return cuMemcpy(to, from, size);
}

int cuMemAlloc_v2(void **address, size_t size) {
    *address = mock_device_address(malloc(size), size);
    return SUCCESS;
}

int cuMemGetAddressRange_v2(char **base, size_t *size, char *address) {
    struct range *r = range_of(address);
    if (!r) return INVALID_VALUE;
    *base = r->device;
    *size = r->size;
    return SUCCESS;
}

int cuPointerGetAttribute(void *value, int attribute, char *address) {
    int on_device = range_of(address) != NULL;
    if (attribute == CONTEXT) *(void **)value = on_device ? &context : NULL;
    else *(int *)value = attribute == MEMORY_TYPE && on_device ? DEVICE_MEMORY : 0;
    return on_device ? SUCCESS : INVALID_VALUE;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, char *address) {
    for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], attributes[i], address);
    return SUCCESS;
}

int cuCtxGetCurrent(void **current) { *current = &context; return SUCCESS; }
int cuCtxGetDevice(int *device) { *device = 0; return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 1; return SUCCESS; }
int cuMemRetainAllocationHandle(void *handle, void *address) { return INVALID_VALUE; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = &context; return SUCCESS; }
int cuEventCreate(void **event, unsigned flags) { *event = &context; return SUCCESS; }
