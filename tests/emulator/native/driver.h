// What the parts of the stand-in driver share. Inside it, an error is a thrown CUresult.
#pragma once
#include <cuda.h>
#include <pthread.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernel.h"

namespace driver {

inline void require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) throw error;
}

// calls.cpp

// Count a call of the API and run its body under the one lock.
CUresult call(const char* name, const std::function<void()>& body);

int driver_version();

// The first fault of any queued work, which every later use of a context returns.
inline CUresult sticky_error = CUDA_SUCCESS;

// devices.cpp

struct Device {
    std::string name;
    int major, minor;
    size_t most_shared_bytes() const;  // For a block that opts in.
};
Device device_at(CUdevice ordinal);

// The device whose primary context is current. As there are no other contexts, it also names that context.
CUdevice current_device();

// Handles are never used twice, so a stale one is always an error.
inline size_t next_handle() {
    static size_t last = 0x1000;
    return last += 16;
}

struct Resource {
    CUdevice device = current_device();
    virtual ~Resource() = default;
};
inline std::map<const void*, std::shared_ptr<Resource>> resources;

template <class Handle>
void publish(Handle* handle, std::shared_ptr<Resource> resource) {
    *handle = (Handle)next_handle();
    resources[*handle] = resource;
}

template <class T>
std::shared_ptr<T> resolve(const void* handle) {
    auto found = resources.find(handle);
    auto resource = found == resources.end() ? nullptr : std::dynamic_pointer_cast<T>(found->second);
    require(resource != nullptr, CUDA_ERROR_INVALID_HANDLE);
    return resource;
}

template <class T>
std::shared_ptr<T> resolve_in_context(const void* handle) {
    CUdevice device = current_device();
    auto resource = resolve<T>(handle);
    require(resource->device == device, CUDA_ERROR_INVALID_HANDLE);
    return resource;
}

template <class T>
void destroy(const void* handle) {
    resolve<T>(handle);
    resources.erase(handle);
}

// memory.cpp

// Whether the range lies in one allocation that the device can use.
bool reachable(CUdevice device, CUdeviceptr start, size_t bytes);
// The start and the size of the allocation that holds a reachable address.
std::pair<CUdeviceptr, size_t> extent_of(CUdeviceptr address);
// Whether the bytes around the allocation that holds this address were written since the last check.
bool slack_was_written(CUdeviceptr address);
void free_all_memory(CUdevice device);

// streams.cpp

using Work = std::function<void()>;

struct Node {
    Work work;
    bool is_kernel;
    CUgraphNode handle = (CUgraphNode)next_handle();
};

struct Graph : Resource {
    std::vector<Node> nodes;
};

struct Capture {
    std::shared_ptr<Graph> graph;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool invalidated = false;
    CUgraphNode reported = nullptr;  // What cuStreamGetCaptureInfo points at, until the stream's next work.
};

struct Stream : Resource {
    enum Kind { legacy, blocking, non_blocking } kind;
    size_t id = next_handle();
    std::deque<Work> pending;
    size_t finished = 0;
    size_t last_used = 0;
    std::unique_ptr<Capture> capture;
};

// The work that a stream had been given at some time.
struct Milestone {
    std::shared_ptr<Stream> stream;
    size_t count;
    bool reached() const { return stream->finished >= count; }
    void reach() const;
};

inline double clock_ms = 0;
inline std::vector<std::shared_ptr<Stream>> streams;  // A destroyed stream stays until its work is done.

std::shared_ptr<Stream> stream_at(CUstream handle);
Milestone end_of(const std::shared_ptr<Stream>& stream);
void enqueue(CUstream handle, Work work, bool is_kernel = false);
void synchronize(CUstream handle);
void drain(CUdevice device);
// Wait for the whole of the current context.
void synchronize_context();

// graphs.cpp

// If the stream is being captured, spoil the capture and throw.
void forbid_capture_of(Stream& stream, CUresult error = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
// The same for each capture whose mode bars this thread from allocating and waiting.
void forbid_while_capturing();

// triton.cpp

struct TritonKernel {
    std::string source_path, name, parameters;  // A letter for each parameter, as in simt::Kernel.
    size_t threads, shared_bytes;
    bool is_specific;  // To its architecture, as sm_90a is.
};

// What `register_triton` wrote, or null.
std::shared_ptr<TritonKernel> read_triton_kernel(const std::string& stem);
void interpret(const TritonKernel& kernel, CUdevice device, simt::Index grid, const std::vector<long>& arguments);

// modules.cpp

inline std::deque<std::string> launch_log;

// Check a launch, copy its arguments, and return what runs it.
Work kernel_work(CUfunction handle, simt::Index grid, simt::Index block, unsigned shared_bytes, void** pointers,
                 void** extra);

}  // namespace driver
