// Streams, events and copies, on a simulated clock.
//
// The card has one engine for arithmetic and one for each direction of copy. Work starts when its stream and its
// engine are both free and the host has issued it. This file charges the arithmetic of cuBLAS and the copies to and
// from the host. All other time depends on the tensors that a kernel is given, so `kernel_clock.py` charges that.
#include <library_types.h>
#include <time.h>

#include "null_gpu.h"

enum { HANDLES = 1 << 22, SMALL_COPY = 1 << 16, TRUE_COPY = 1 << 13 };
typedef enum { ARITHMETIC, TO_CARD, TO_HOST, ENGINES } Engine;

// All in seconds.
static double handle_done[HANDLES];  // for a stream, when its work ends; for an event, when it happens
static double engine_free[ENGINES];
static double all_done;
static double host_waited;

static double *done_at(const void *handle) { return &handle_done[((uintptr_t)handle >> 4) % HANDLES]; }
static double later(double first, double second) { return first > second ? first : second; }

static double host_time(void) {
  if (!setting("NULLGPU_HOST", 0)) return host_waited;
  struct timespec used;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return host_waited + used.tv_sec + used.tv_nsec * 1e-9;
}

// When all the work that has been issued will be done.
double null_gpu_seconds(void) { return later(all_done, host_time()); }

// A CUDA graph is the work that was issued while it was captured. None of that is counted or charged until it is replayed.
typedef struct {
  Counters work;
  double seconds;
  cudaStream_t stream;
  int is_spoiled;  // by something that a capture does not allow
} Graph;

// Only this thread is restricted, as in the mode that memtune captures in.
static __thread Graph *capturing;

static cudaError_t spoil_capture(void) {
  capturing->is_spoiled = 1;
  return fail(cudaErrorStreamCaptureUnsupported);
}

static int occupy(cudaStream_t stream, Engine engine, double seconds) {
  if (capturing) {
    capturing->seconds += seconds;
    return stream == capturing->stream ? 0 : spoil_capture();  // on a card, it would run now and never again
  }
  double start = later(later(*done_at(stream), engine_free[engine]), host_time());
  *done_at(stream) = engine_free[engine] = start + seconds;
  all_done = later(all_done, start + seconds);
  return 0;
}

static cudaError_t block_host_until(double moment) {
  if (capturing) return spoil_capture();
  COUNT(syncs, 1);
  host_waited += later(0, moment - host_time());
  return cudaSuccess;
}

void null_gpu_occupy(cudaStream_t stream, Engine engine, double seconds) { occupy(stream, engine, seconds); }

// The card's rates, in operations or bytes a second

double null_gpu_flops_rate(int type) {
  double on_tensor_cores = rate("NULLGPU_TFLOPS", 165) * 1e12;
  if (type == CUDA_R_8I || type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2) return 2 * on_tensor_cores;
  if (type == CUDA_R_16F || (type == CUDA_R_16BF && setting("NULLGPU_SM", 89) >= 80)) return on_tensor_cores;
  return rate("NULLGPU_FP32_TFLOPS", 83) * 1e12;
}

double null_gpu_memory_rate(void) { return rate("NULLGPU_MEMORY_GBPS", 920) * 1e9; }
double null_gpu_link_rate(void) { return rate("NULLGPU_GBPS", 25) * 1e9; }

// Kernels

void (*null_gpu_on_launch)(const char *name, void **arguments);

void count_launch(const char *name, void **arguments) {
  COUNT(launches, 1);
  if (null_gpu_on_launch) null_gpu_on_launch(name, arguments);
}

int run_matmul(cudaStream_t stream, double flops, int type) {
  double seconds = flops / null_gpu_flops_rate(type);
  COUNT(launches, 1);
  null_gpu_counters.flops += flops;
  null_gpu_counters.matmul_seconds += seconds;
  return occupy(stream, ARITHMETIC, seconds);
}

// Copies

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind direction,
                            cudaStream_t stream) {
  double seconds = size / null_gpu_link_rate();
  // A card would allow this with pinned memory, and each replay would read whatever the host had there by then.
  if (capturing && direction != cudaMemcpyDeviceToDevice) return spoil_capture();
  if (direction == cudaMemcpyHostToDevice) {
    if (size <= TRUE_COPY) memcpy(target, source, size);  // so that the clock can read how long each answer is
    COUNT(bytes_to_card, size);
    return occupy(stream, TO_CARD, seconds);
  }
  if (direction == cudaMemcpyDeviceToHost) {
    COUNT(bytes_to_host, size);
    // Every value read back is zero. Large pinned buffers are zero from the start, and stay untouched.
    if (size <= SMALL_COPY || memory_kind(target) == PAGEABLE) memset(target, 0, size);
    return occupy(stream, TO_HOST, seconds);
  }
  count_launch("copy", NULL);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
  count_launch("fill", NULL);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind direction) {
  cudaMemcpyAsync(target, source, size, direction, NULL);
  return cudaStreamSynchronize(NULL);
}

// Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  *stream = new_handle();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = new_handle();
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *done_at(event) = *done_at(stream);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  *done_at(stream) = later(*done_at(stream), *done_at(event));
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return block_host_until(*done_at(stream)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return block_host_until(*done_at(event)); }
cudaError_t cudaDeviceSynchronize(void) { return block_host_until(all_done); }

// Inductor repeats a kernel until enough time has passed to judge it, so a long time keeps its tuning short.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 20;
  return cudaSuccess;
}

// CUDA graphs

void *null_gpu_capturing(void) { return capturing; }
void (*null_gpu_on_replay)(void *graph);

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  if (capturing || !stream) return fail(cudaErrorStreamCaptureUnsupported);
  capturing = malloc(sizeof(Graph));  // never freed, so that its address is never another graph's
  *capturing = (Graph){.work = null_gpu_counters, .stream = stream, .is_spoiled = setting("NULLGPU_NO_GRAPHS", 0)};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  if (!capturing) return fail(cudaErrorIllegalState);
  Graph *ended = capturing;
  Counters before = ended->work, now = null_gpu_counters;
  ended->work = (Counters){.launches = now.launches - before.launches,
                           .flops = now.flops - before.flops,
                           .matmul_seconds = now.matmul_seconds - before.matmul_seconds};
  null_gpu_counters = before;
  capturing = NULL;
  *graph = ended->is_spoiled ? NULL : (cudaGraph_t)ended;
  return ended->is_spoiled ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = capturing && capturing->stream == stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  if (id) *id = (uintptr_t)capturing;
  if (graph) *graph = (cudaGraph_t)capturing;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = ((Graph *)graph)->work.launches;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags) {
  *runnable = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  Graph *graph = (Graph *)runnable;
  COUNT(replays, 1);
  COUNT(launches, graph->work.launches);
  null_gpu_counters.flops += graph->work.flops;
  null_gpu_counters.matmul_seconds += graph->work.matmul_seconds;
  if (null_gpu_on_replay) null_gpu_on_replay(graph);
  return occupy(stream, ARITHMETIC, graph->seconds);
}
