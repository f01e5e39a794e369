// Capture of one stream into a graph, its replay, and updates of its kernel nodes.
#include "driver.h"

namespace driver {

struct ExecutableGraph : Resource {
    std::vector<std::shared_ptr<Work>> nodes;
    std::map<CUgraphNode, size_t> kernels;  // The position of each kernel node.
    std::weak_ptr<Graph> source;
};

void forbid_capture_of(Stream& stream, CUresult error) {
    if (!stream.capture) return;
    stream.capture->invalidated = true;
    throw error;
}

static bool binds_this_thread(const Capture& capture) {
    if (capture.mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) return capture.thread == pthread_self();
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

void forbid_while_capturing() {
    for (auto& stream : streams)
        if (stream->capture && binds_this_thread(*stream->capture)) forbid_capture_of(*stream);
}

}  // namespace driver

using namespace driver;

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    return call(__func__, [&] {
        auto stream = stream_at(handle);
        require(stream->kind != Stream::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
        stream->capture.reset(new Capture{std::make_shared<Graph>(), mode, pthread_self()});
    });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
    return call(__func__, [&] {
        auto stream = stream_at(handle);
        for (auto& other : streams)
            if (stream->kind == Stream::legacy && other->kind == Stream::blocking && other->device == stream->device)
                require(!other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        auto& capture = stream->capture;
        *status = !capture               ? CU_STREAM_CAPTURE_STATUS_NONE
                  : capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                         : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    });
}

// Only the status is valid unless the capture is active.
CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t*, CUgraph*,
                                const CUgraphNode** dependencies, const CUgraphEdgeData** edges, size_t* count) {
    if (CUresult error = cuStreamIsCapturing(handle, status)) return error;
    return call(__func__, [&] {
        static const CUgraphEdgeData plain = {};
        require(dependencies || !edges);
        if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
        auto& capture = *stream_at(handle)->capture;
        auto& nodes = capture.graph->nodes;
        capture.reported = nodes.empty() ? nullptr : nodes.back().handle;
        if (dependencies) *dependencies = &capture.reported;
        if (edges) *edges = &plain;
        if (count) *count = !nodes.empty();
    });
}

// The bindings for CUDA 12 call this one.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                              CUgraph* graph, const CUgraphNode** dependencies, size_t* count) {
    return cuStreamGetCaptureInfo(handle, status, id, graph, dependencies, nullptr, count);
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
    return call(__func__, [&] {
        *graph = nullptr;
        auto capture = std::move(stream_at(handle)->capture);
        require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
        require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == pthread_self(),
                CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        publish(graph, capture->graph);
    });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* handle, CUgraph graph, unsigned long long) {
    return call(__func__, [&] {
        auto executable = std::make_shared<ExecutableGraph>();
        auto source = resolve_in_context<Graph>(graph);
        for (auto& node : source->nodes) {
            if (node.is_kernel) executable->kernels[node.handle] = executable->nodes.size();
            executable->nodes.push_back(std::make_shared<Work>(node.work));
        }
        executable->source = source;
        publish(handle, executable);
    });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
    return call(__func__, [&] {
        forbid_capture_of(*stream_at(stream));
        enqueue(stream, [nodes = resolve_in_context<ExecutableGraph>(handle)->nodes] {
            for (auto& node : nodes) (*node)();
        });
    });
}

// Launches that are already queued keep the old node. A node's handle dies with the graph that was captured.
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec handle, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* given) {
    return call(__func__, [&] {
        auto executable = resolve_in_context<ExecutableGraph>(handle);
        require(given && !executable->source.expired() && executable->kernels.count(node));
        simt::Index grid = {given->gridDimX, given->gridDimY, given->gridDimZ};
        simt::Index block = {given->blockDimX, given->blockDimY, given->blockDimZ};
        Work work = kernel_work(given->func, grid, block, given->sharedMemBytes, given->kernelParams, given->extra);
        executable->nodes[executable->kernels[node]] = std::make_shared<Work>(std::move(work));
    });
}

CUresult cuGraphDestroy(CUgraph handle) {
    return call(__func__, [&] { destroy<Graph>(handle); });
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    return call(__func__, [&] { destroy<ExecutableGraph>(handle); });
}
