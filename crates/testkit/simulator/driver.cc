// Poses as the CUDA driver, so that the GPU code's logic is tested on machines without a GPU. Device
// memory is shared memory and a stream is a thread. It says nothing about speed or memory ordering.
// hip_runtime.cc builds on it, and has the same settings.
//
//   SIMULATED_GPUS=N     how many GPUs there are (1). With 0 the driver does not start
//   SIMULATED_LINKS=ring only GPUs with neighbouring numbers can map each other's memory
//   SIMULATED_LINKS=none no GPU can map another's
//   SIMULATED_LINKS=pcie all can, but they have no NVLink, and an atomic update of another's memory aborts
//   SIMULATED_PROCESSORS=N how many multiprocessors a GPU has (9)
//   SIMULATED_MPS=0      claim that processes take turns
//   SIMULATED_FULL=1     each kernel fills the GPU, and the process's other kernels and launches wait for its end
//   SIMULATED_UNMAP_MS=N closing an IPC handle takes so long

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NO_CONTEXT = 201, NO_PEER_ACCESS = 217, NOT_READY = 600, IN_CAPTURE = 900 };
enum { NO_DEVICE = 100, CAPTURE_INVALIDATED = 901 };
enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

constexpr size_t MEMORY = size_t(4) << 30;

using Work = std::function<void()>;
using Point = std::shared_ptr<std::atomic<bool>>;

// A graph is a list: it runs in the order of capture, on the stream that launches it.
struct Graph {
    uint64_t id;
    bool open;
    CaptureMode mode;
    uint64_t refusals;  // As many as there were when the capture began.
    std::vector<std::function<Work()>> nodes;  // Each is asked for its work at every launch.
};

struct Stream {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Work> queue;
    std::shared_ptr<Graph> capture;

    bool captures() const { return capture && capture->open; }

    int add(std::function<Work()> node) {
        if (captures()) return capture->nodes.push_back(node), SUCCESS;
        const std::lock_guard lock(mutex);
        queue.push_back(node());
        if (queue.size() == 1) std::thread([this] { serve(); }).detach();
        return SUCCESS;
    }
    int run(Work work) { return add([=] { return work; }); }

    void serve() {
        // No signal stops a GPU.
        sigset_t all;
        sigfillset(&all), pthread_sigmask(SIG_BLOCK, &all, nullptr);
        for (std::unique_lock lock(mutex); !queue.empty(); queue.pop_front()) {
            const Work work = queue.front();
            lock.unlock(), work(), lock.lock();
        }
        changed.notify_all();
    }

    void synchronize() {
        std::unique_lock lock(mutex);
        changed.wait(lock, [&] { return queue.empty(); });
    }
};

struct Event {
    Point point = std::make_shared<std::atomic<bool>>(true);
    std::shared_ptr<Graph> capture;
};

struct Memory {
    int process, descriptor, gpu;
    size_t bytes;
    bool is_virtual;     // Whether cuMemMap mapped it.
    bool is_other_gpus;  // Whether it is imported from another GPU than the importer's.
};

struct Entry {
    size_t argument_bytes;
    bool (*run)(const void* arguments, unsigned block, unsigned blocks, unsigned threads);
};

// A context is one more than its GPU's number.
static thread_local intptr_t context;
static thread_local CaptureMode capture_mode = GLOBAL;
// The open captures that this thread began, except relaxed ones, and those that any began in global mode.
static thread_local int own_captures;
static std::atomic<int> global_captures;
// Each call that a capture forbids spoils the open captures.
static std::atomic<uint64_t> refusals;
static std::mutex tables;
static auto& allocations = *new std::map<char*, Memory>;
static auto& streams = *new std::multimap<intptr_t, Stream*>;

static std::string setting(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }
static int gpus() { return std::stoi(setting("SIMULATED_GPUS", "1")); }
static bool linked(int a, int b) {
    const std::string links = setting("SIMULATED_LINKS", "all");
    if (links == "ring") return abs(a - b) <= 1 || abs(a - b) == gpus() - 1;
    return links != "none" || a == b;
}

static Stream* new_stream() {
    const std::lock_guard lock(tables);
    return streams.emplace(context, new Stream)->second;
}

static Stream& stream_of(Stream* handle) {
    static Stream* defaults[64];
    static std::once_flag made[64];
    if (handle) return *handle;
    std::call_once(made[context], [] { defaults[context] = new_stream(); });
    return *defaults[context];
}

static void synchronize_context() {
    std::unique_lock lock(tables);
    const auto all = streams;
    lock.unlock();
    for (auto [owner, stream] : all)
        if (owner == context) stream->synchronize();
}

static void await(const std::function<bool()>& ready) {
    for (int polls = 0; !ready(); polls++) polls < 1000 ? sched_yield() : usleep(200);
}

static int map(char** at, Memory memory, int descriptor) {
    *at = (char*)mmap(nullptr, memory.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (*at == MAP_FAILED) return OUT_OF_MEMORY;
    const std::lock_guard lock(tables);
    allocations[*at] = {getpid(), descriptor, memory.gpu, memory.bytes, false, memory.is_other_gpus};
    return SUCCESS;
}

static int unmap(char* at) {
    const std::lock_guard lock(tables);
    const auto node = allocations.extract(at);
    if (!node) return INVALID_VALUE;
    return munmap(at, node.mapped().bytes), close(node.mapped().descriptor), SUCCESS;
}

// Kernels call this before each atomic update, where GPUs are joined by PCIe alone.
static void check_atomic(const void* at) {
    const std::lock_guard lock(tables);
    auto next = allocations.upper_bound((char*)at);
    if (next-- == allocations.begin() || at >= next->first + next->second.bytes || !next->second.is_other_gpus) return;
    fputs("the simulator: an atomic update crossed PCIe, and may have been lost\n", stderr);
    abort();
}

// Whether a capture forbids this thread to wait or to allocate. Trying spoils the capture.
static bool refused_by_capture() {
    const bool refused = capture_mode != RELAXED && (own_captures || (capture_mode == GLOBAL && global_captures));
    return refusals += refused, refused;
}

// For the calls that need a context and would break a capture.
#define NOT_IN_CAPTURE                \
    if (!context) return NO_CONTEXT; \
    if (refused_by_capture()) return IN_CAPTURE

extern "C" {

int cuInit(unsigned) { return gpus() ? SUCCESS : NO_DEVICE; }
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = "refused by the simulator", SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = gpus(), SUCCESS; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "simulated GPU"), SUCCESS; }
int cuDeviceGetUuid_v2(char* uuid, int gpu) { return memset(uuid, gpu, 16), SUCCESS; }
int cuDeviceGetPCIBusId(char* id, int length, int gpu) { return snprintf(id, length, "ABCD:%02X:00.0", gpu), SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
    enum { MAX_THREADS = 1, PROCESSORS = 16, MAJOR = 75, DESCRIPTORS = 103, WRITE_ORDER = 118, MPS = 133 };
    const std::map<int, int> known{
        {MAX_THREADS, 64}, {PROCESSORS, std::stoi(setting("SIMULATED_PROCESSORS", "9"))}, {MAJOR, 9}, {DESCRIPTORS, 1}, {WRITE_ORDER, 100},
        {MPS, setting("SIMULATED_MPS", "1") == "1"}};
    return *value = known.count(attribute) ? known.at(attribute) : 0, SUCCESS;
}
int cuDevicePrimaryCtxRetain(intptr_t* primary, int gpu) { return *primary = gpu + 1, SUCCESS; }
int cuCtxGetCurrent(intptr_t* current) { return *current = context, SUCCESS; }
int cuCtxSetCurrent(intptr_t current) { return context = current, SUCCESS; }
int cuCtxGetDevice(int* gpu) { return *gpu = context - 1, context ? SUCCESS : NO_CONTEXT; }
int cuCtxSynchronize() { return synchronize_context(), SUCCESS; }
int cuCtxEnablePeerAccess(intptr_t peer, unsigned) { return linked(context - 1, peer - 1) ? SUCCESS : NO_PEER_ACCESS; }

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    const std::lock_guard lock(tables);
    *free = *total = MEMORY;
    for (auto& [at, memory] : allocations) *free -= memory.gpu == context - 1 ? memory.bytes : 0;
    return SUCCESS;
}
int cuMemAlloc_v2(char** at, size_t bytes) {
    NOT_IN_CAPTURE;
    if (bytes > MEMORY) return OUT_OF_MEMORY;
    const int descriptor = memfd_create("simulated GPU", MFD_CLOEXEC);
    if (ftruncate(descriptor, bytes) || map(at, {0, 0, int(context - 1), bytes}, descriptor)) return OUT_OF_MEMORY;
    return memset(*at, 0xa5, std::min<size_t>(bytes, 64 << 10)), SUCCESS;
}
int cuMemFree_v2(char* at) {
    NOT_IN_CAPTURE;
    synchronize_context();
    // cuda.h calls this undefined. Each importer holds a shared lock on the file. UCX's stand-in for
    // a network adapter never unmaps, but a real adapter has no such mapping.
    std::unique_lock lock(tables);
    if (!getenv("ALLFOLD_TEST_IPC_AS_ADAPTER") && allocations.count(at) && flock(allocations[at].descriptor, LOCK_EX | LOCK_NB)) {
        fputs("the simulator: exported memory was freed while another process maps it\n", stderr);
        abort();
    }
    lock.unlock();
    return unmap(at);
}
int cuMemGetAddressRange_v2(char** base, size_t* bytes, char* at) {
    const std::lock_guard lock(tables);
    auto next = allocations.upper_bound(at);
    if (next-- == allocations.begin() || at >= next->first + next->second.bytes) return INVALID_VALUE;
    return *base = next->first, *bytes = next->second.bytes, SUCCESS;
}
int cuMemHostRegister_v2(void*, size_t, unsigned) {
    NOT_IN_CAPTURE;
    return SUCCESS;
}
int cuMemHostUnregister(void*) { return synchronize_context(), SUCCESS; }
int cuMemHostGetDevicePointer_v2(void** at, void* host, unsigned) { return *at = host, SUCCESS; }

union IpcHandle {
    Memory memory;
    char bytes[64];
};
// An address within an allocation gives the handle of the whole, as UCX expects.
int cuIpcGetMemHandle(IpcHandle* handle, char* at) {
    char* base;
    size_t bytes;
    if (cuMemGetAddressRange_v2(&base, &bytes, at)) return INVALID_VALUE;
    const std::lock_guard lock(tables);
    return handle->memory = allocations.at(base), handle->memory.is_virtual ? INVALID_VALUE : SUCCESS;
}
int cuIpcOpenMemHandle_v2(char** at, IpcHandle handle, unsigned) {
    NOT_IN_CAPTURE;
    const Memory memory = handle.memory;
    if (memory.process == getpid()) return NO_CONTEXT;
    if (!linked(context - 1, memory.gpu)) return NO_PEER_ACCESS;
    const std::string path = "/proc/" + std::to_string(memory.process) + "/fd/" + std::to_string(memory.descriptor);
    const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    return flock(descriptor, LOCK_SH), map(at, {0, 0, -1, memory.bytes, false, memory.gpu != context - 1}, descriptor);
}
int cuIpcCloseMemHandle(char* at) {
    usleep(1000 * std::stoi(setting("SIMULATED_UNMAP_MS", "0")));
    return synchronize_context(), unmap(at);
}

int cuMemcpyAsync(void* to, const void* from, size_t bytes, Stream* stream) {
    return stream_of(stream).run([=] { memmove(to, from, bytes); });
}
int cuMemsetD8Async(void* at, unsigned char value, size_t bytes, Stream* stream) {
    return stream_of(stream).run([=] { memset(at, value, bytes); });
}

int cuStreamCreate(Stream** stream, unsigned) { return *stream = new_stream(), SUCCESS; }
int cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }
int cuStreamDestroy_v2(Stream*) { return SUCCESS; }
int cuStreamSynchronize(Stream* stream) {
    if (refused_by_capture()) return IN_CAPTURE;
    return stream_of(stream).captures() ? IN_CAPTURE : (stream_of(stream).synchronize(), SUCCESS);
}
int cuStreamWriteValue32_v2(Stream* stream, std::atomic<uint32_t>* at, uint32_t value, unsigned) {
    return stream_of(stream).run([=] { *at = value; });
}
int cuStreamWaitValue32_v2(Stream* stream, std::atomic<uint32_t>* at, uint32_t value, unsigned) {
    return stream_of(stream).run([=] { await([=] { return *at == value; }); });
}

int cuEventCreate(Event** event, unsigned) { return *event = new Event, SUCCESS; }
int cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }
int cuEventRecordWithFlags(Event* event, Stream* handle, unsigned external) {
    Stream& stream = stream_of(handle);
    if (stream.captures() && !external) return event->capture = stream.capture, SUCCESS;
    return stream.add([=]() -> Work {
        const Point point = std::make_shared<std::atomic<bool>>(false);
        std::atomic_store(&event->point, point), event->capture = nullptr;
        return [point] { *point = true; };
    });
}
int cuEventRecord(Event* event, Stream* stream) { return cuEventRecordWithFlags(event, stream, 0); }
int cuStreamWaitEvent(Stream* handle, Event* event, unsigned external) {
    Stream& stream = stream_of(handle);
    if (event->capture) return event->capture->open ? (stream.capture = event->capture, SUCCESS) : INVALID_VALUE;
    if (stream.captures() && !external) return IN_CAPTURE;
    return stream.add([=]() -> Work { return [point = std::atomic_load(&event->point)] { await([&] { return point->load(); }); }; });
}
int cuEventQuery(Event* event) {
    if (refused_by_capture()) return IN_CAPTURE;
    return *std::atomic_load(&event->point) ? SUCCESS : NOT_READY;
}
int cuEventSynchronize(Event* event) {
    if (refused_by_capture()) return IN_CAPTURE;
    return await([point = std::atomic_load(&event->point)] { return point->load(); }), SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(CaptureMode* mode) { return std::swap(*mode, capture_mode), SUCCESS; }
int cuStreamBeginCapture_v2(Stream* stream, CaptureMode mode) {
    static std::atomic<uint64_t> ids;
    own_captures += mode != RELAXED, global_captures += mode == GLOBAL;
    return stream->capture = std::make_shared<Graph>(Graph{++ids, true, mode, refusals, {}}), SUCCESS;
}
int cuStreamEndCapture(Stream* stream, Graph** graph) {
    Graph& capture = *stream->capture;
    own_captures -= capture.mode != RELAXED, global_captures -= capture.mode == GLOBAL, capture.open = false;
    if (capture.refusals != refusals) return *graph = nullptr, CAPTURE_INVALIDATED;
    return *graph = new Graph(capture), SUCCESS;
}
int cuStreamGetCaptureInfo_v2(Stream* handle, int* status, uint64_t* id, void*, void*, void*) {
    const Stream& stream = stream_of(handle);
    return *status = stream.captures(), *id = *status ? stream.capture->id : 0, SUCCESS;
}
int cuGraphInstantiateWithFlags(Graph** instance, Graph* graph, uint64_t) { return *instance = new Graph(*graph), SUCCESS; }
int cuGraphGetNodes(Graph* graph, void*, size_t* count) { return *count = graph->nodes.size(), SUCCESS; }
int cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cuGraphExecDestroy(Graph* instance) { return delete instance, SUCCESS; }
int cuGraphLaunch(Graph* instance, Stream* stream) {
    for (auto& node : instance->nodes) stream_of(stream).add(node);
    return SUCCESS;
}

// The descriptor stays open, so that its path never names another module.
int cuModuleLoadData(void** module, const Elf64_Ehdr* image) {
    NOT_IN_CAPTURE;
    const int descriptor = memfd_create("kernels", MFD_CLOEXEC);
    if (write(descriptor, image, image->e_shoff + image->e_shnum * image->e_shentsize) < 0) return OUT_OF_MEMORY;
    *module = dlopen(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), RTLD_NOW);
    if (!*module) return INVALID_VALUE;
    auto* const hook = (void (**)(const void*))dlsym(*module, "simulated_before_atomic");
    if (hook && setting("SIMULATED_LINKS", "all") == "pcie") *hook = check_atomic;
    return SUCCESS;
}
int cuModuleGetLoadingMode(int* mode) { return *mode = 1, SUCCESS; }
int cuModuleUnload(void*) { return SUCCESS; }
int cuModuleGetFunction(void** kernel, void* module, const char* name) {
    return (*kernel = dlsym(module, (name + std::string("_entry")).c_str())) ? SUCCESS : INVALID_VALUE;
}
int cuModuleGetGlobal_v2(void** at, size_t* bytes, void* module, const char* name) {
    Dl_info info;
    const Elf64_Sym* symbol;
    if (!module || !(*at = dlsym(module, name)) || !dladdr1(*at, &info, (void**)&symbol, RTLD_DL_SYMENT)) return INVALID_VALUE;
    return *bytes = symbol->st_size, SUCCESS;
}
static int launch(const Entry* kernel, unsigned blocks, unsigned threads, Stream* stream, const char** parameters, bool is_dependent) {
    static const bool is_full = setting("SIMULATED_FULL", "0") == "1";
    static std::mutex whole_gpu;
    if (!context || !blocks) return INVALID_VALUE;
    if (is_full) whole_gpu.lock(), whole_gpu.unlock();
    return stream_of(stream).run([=, arguments = std::string(*parameters, kernel->argument_bytes)] {
        std::unique_lock occupied(whole_gpu, std::defer_lock);
        if (is_full) occupied.lock();
        std::vector<std::thread> others;
        for (unsigned block = 1; block < blocks; block++) others.emplace_back(kernel->run, arguments.data(), block, blocks, threads);
        const bool has_awaited = kernel->run(arguments.data(), 0, blocks, threads);
        for (auto& other : others) other.join();
        if (is_dependent && !has_awaited) {
            fputs("the simulator: a kernel that may start early did not wait for the previous one\n", stderr);
            abort();
        }
    });
}
int cuLaunchKernel(const Entry* kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, Stream* stream, const char** parameters, void**) {
    return launch(kernel, blocks, threads, stream, parameters, false);
}
struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    Stream* stream;
    const int* attribute;
    unsigned attribute_count;
};
// It takes only a programmatic dependent launch, and not in a graph.
int cuLaunchKernelEx(const LaunchConfig* config, const Entry* kernel, const char** parameters, void**) {
    enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
    if (config->attribute_count != 1 || *config->attribute != PROGRAMMATIC_STREAM_SERIALIZATION) return INVALID_VALUE;
    if (stream_of(config->stream).captures()) return IN_CAPTURE;
    return launch(kernel, config->grid[0], config->block[0], config->stream, parameters, true);
}

// For blas.cc.
int simulated_enqueue(Stream* stream, Work work) { return context ? stream_of(stream).run(work) : NO_CONTEXT; }
}

#include "virtual_memory.h"
#include "for_ucx.h"
