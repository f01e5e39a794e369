// Events, which read a clock that only queued work advances.
#include "driver.h"

namespace driver {

struct Event : Resource {
    bool timed;
    Milestone recorded = {};
    std::shared_ptr<double> time_ms;
    bool polled = false;

    bool complete() const { return !recorded.stream || recorded.reached(); }

    void wait() const {
        if (!complete()) recorded.reach();
        require(sticky_error == CUDA_SUCCESS, sticky_error);
    }
};

}  // namespace driver

using namespace driver;

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
    return call(__func__, [&] {
        auto event = std::make_shared<Event>();
        event->timed = !(flags & CU_EVENT_DISABLE_TIMING);
        publish(handle, event);
    });
}

CUresult cuEventDestroy(CUevent handle) {
    return call(__func__, [&] { destroy<Event>(handle); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
    return call(__func__, [&] {
        auto event = resolve_in_context<Event>(handle);
        forbid_capture_of(*stream_at(stream));  // Graphs that fork are not emulated.
        event->time_ms = std::make_shared<double>();
        enqueue(stream, [time_ms = event->time_ms] { *time_ms = clock_ms; });
        event->recorded = end_of(stream_at(stream));
        event->polled = false;
    });
}

// Only for a node of a graph. The event has no time until the graph has run.
CUresult cuEventRecordWithFlags(CUevent handle, CUstream stream, unsigned flags) {
    return call(__func__, [&] {
        require(flags == CU_EVENT_RECORD_EXTERNAL && stream_at(stream)->capture);
        enqueue(stream, [event = resolve_in_context<Event>(handle)] {
            event->time_ms = std::make_shared<double>(clock_ms);
        });
    });
}

CUresult cuEventSynchronize(CUevent handle) {
    return call(__func__, [&] {
        forbid_while_capturing();
        resolve<Event>(handle)->wait();
    });
}

// Pending work is not ready when first asked about. Asking again runs it, so that a polling loop ends.
CUresult cuEventQuery(CUevent handle) {
    return call(__func__, [&] {
        forbid_while_capturing();
        auto event = resolve<Event>(handle);
        bool ready = event->complete() || event->polled;
        event->polled = true;
        require(ready, CUDA_ERROR_NOT_READY);
        event->wait();
    });
}

CUresult cuEventElapsedTime(float* elapsed_ms, CUevent start_handle, CUevent end_handle) {
    return call(__func__, [&] {
        auto start = resolve_in_context<Event>(start_handle), end = resolve_in_context<Event>(end_handle);
        require(start->timed && start->time_ms && end->timed && end->time_ms, CUDA_ERROR_INVALID_HANDLE);
        require(start->complete() && end->complete(), CUDA_ERROR_NOT_READY);
        *elapsed_ms = *end->time_ms - *start->time_ms;
    });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned flags) {
    return call(__func__, [&] {
        require(flags == 0);
        forbid_capture_of(*stream_at(stream), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        auto event = resolve<Event>(handle);
        if (!event->complete()) enqueue(stream, [recorded = event->recorded] { recorded.reach(); });
    });
}
