// What the parts of the stub driver share. `__init__.py` lists its settings, and docs/architecture.md explains it.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Python reads these through `counters.py`, which declares the same fields in the same order.
typedef struct {
  long launches;  // of kernels, whether by the host or by a CUDA graph
  long replays;   // of CUDA graphs
  long syncs;  // times that the host waited for the device
  long bytes_to_card;
  long bytes_to_host;
  double flops;           // of matmuls
  double matmul_seconds;  // that their arithmetic takes
} Counters;
extern Counters null_gpu_counters;

#define COUNT(field, amount) __sync_fetch_and_add(&null_gpu_counters.field, (amount))

// Settings are read at each use, so that a test can change one in a running process.
static inline long setting(const char *name, long fallback) {
  const char *value = getenv(name);
  return value ? atol(value) : fallback;
}

static inline double rate(const char *name, double fallback) {
  const char *value = getenv(name);
  return value ? atof(value) : fallback;
}

static inline size_t card_bytes(void) { return (size_t)setting("NULLGPU_GIB", 80) << 30; }

// A distinct value, to stand for a stream, an event, a module or a library's handle.
void *new_handle(void);

// As in the real runtime, a failed call leaves its error behind for the thread's next `cudaGetLastError`.
cudaError_t fail(cudaError_t error);

typedef enum { PAGEABLE, DEVICE, PINNED, RESERVED, MANAGED } MemoryKind;
MemoryKind memory_kind(const void *address);

// Count a matmul of operands of this `cudaDataType`, and charge the time of its arithmetic to the stream.
int run_matmul(cudaStream_t stream, double flops, int type);

// Count a kernel, and tell Python of it if `kernel_clock.py` is listening. `name` is known for C++ kernels alone.
void count_launch(const char *name, void **arguments);
