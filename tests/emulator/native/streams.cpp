// Streams run their work as late as they legally can, so that a missing wait gives wrong values.
#include <algorithm>

#include "driver.h"

namespace driver {

constexpr size_t MAX_PENDING = 1024;  // A real queue fills up too.

static std::shared_ptr<Stream> create_stream(Stream::Kind kind) {
    auto stream = std::make_shared<Stream>();
    stream->kind = kind;
    streams.push_back(stream);
    return stream;
}

std::shared_ptr<Stream> stream_at(CUstream handle) {
    if (handle && handle != CU_STREAM_LEGACY) return resolve_in_context<Stream>(handle);
    CUdevice device = current_device();
    for (auto& stream : streams)
        if (stream->kind == Stream::legacy && stream->device == device) return stream;
    return create_stream(Stream::legacy);
}

Milestone end_of(const std::shared_ptr<Stream>& stream) { return {stream, stream->finished + stream->pending.size()}; }

void Milestone::reach() const {
    while (!reached()) {
        Work work = std::move(stream->pending.front());
        stream->pending.pop_front();
        try {
            if (sticky_error == CUDA_SUCCESS) work();
        } catch (CUresult fault) {
            sticky_error = fault;
        }
        stream->finished++;
    }
}

// The legacy stream and the blocking streams wait for each other.
static void add_implicit_waits(Stream& stream) {
    if (stream.kind == Stream::non_blocking) return;
    auto awaited = stream.kind == Stream::legacy ? Stream::blocking : Stream::legacy;
    for (auto& other : streams) {
        if (other->device != stream.device || other->kind != awaited) continue;
        forbid_capture_of(*other, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        if (!other->pending.empty()) stream.pending.push_back([end = end_of(other)] { end.reach(); });
    }
}

void enqueue(CUstream handle, Work work, bool is_kernel) {
    auto stream = stream_at(handle);
    if (stream->capture) {
        require(!stream->capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        stream->capture->graph->nodes.push_back({std::move(work), is_kernel});
        stream->capture->reported = nullptr;
        return;
    }
    add_implicit_waits(*stream);
    stream->pending.push_back(std::move(work));
    stream->last_used = next_handle();
    if (stream->pending.size() > MAX_PENDING) Milestone{stream, end_of(stream).count - MAX_PENDING}.reach();
}

void synchronize(CUstream handle) {
    auto stream = stream_at(handle);
    forbid_capture_of(*stream);
    forbid_while_capturing();
    if (stream->kind == Stream::legacy) add_implicit_waits(*stream);
    end_of(stream).reach();
    require(sticky_error == CUDA_SUCCESS, sticky_error);
}

void drain(CUdevice device) {
    // Latest first, so that a consumer that forgot to wait overtakes its producer.
    std::sort(streams.begin(), streams.end(), [](auto& a, auto& b) { return a->last_used > b->last_used; });
    for (auto& stream : streams)
        if (stream->device == device) end_of(stream).reach();
}

void synchronize_context() {
    CUdevice device = current_device();
    for (auto& stream : streams)
        if (stream->device == device) forbid_capture_of(*stream);
    drain(device);
    require(sticky_error == CUDA_SUCCESS, sticky_error);
}

}  // namespace driver

using namespace driver;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
    return call(__func__, [&] {
        require(flags <= CU_STREAM_NON_BLOCKING);
        publish(handle, create_stream(flags ? Stream::non_blocking : Stream::blocking));
    });
}

CUresult cuStreamDestroy(CUstream handle) {
    return call(__func__, [&] {
        resolve<Stream>(handle)->capture.reset();
        destroy<Stream>(handle);
        std::erase_if(streams, [](auto& stream) {
            return stream.use_count() == 1 && stream->kind != Stream::legacy && stream->pending.empty();
        });
    });
}

CUresult cuStreamSynchronize(CUstream handle) {
    return call(__func__, [&] { synchronize(handle); });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
    return call(__func__, [&] { *id = stream_at(handle)->id; });
}
