// Part of hip_runtime.cc: streams, events and graphs.

struct ihipStream_t : Stream {
    int gpu;
    bool is_blocking;
    std::atomic<bool> is_destroyed;
};

struct ihipEvent_t : Event {
    int gpu;
    std::atomic<hipStream_t> stream;  // Where it was last recorded.
};

// In any mode and on any thread, and those of them that began on a blocking stream.
static std::atomic<int> open_captures, blocking_captures;

static hipStream_t create_stream(bool is_blocking) {
    hipStream_t const stream = new ihipStream_t{{}, current_gpu(), is_blocking, false};
    const std::lock_guard lock(tables);
    streams.emplace(context, stream);
    return stream;
}

static bool is_null_stream(hipStream_t handle) { return !handle || handle == hipStreamLegacy; }

static hipStream_t resolve(hipStream_t handle) {
    static hipStream_t null_streams[64];
    static std::once_flag made[64];
    static thread_local hipStream_t per_thread[64];
    if (is_null_stream(handle)) {
        std::call_once(made[context], [] { null_streams[context] = create_stream(true); });
        return null_streams[context];
    }
    if (handle == hipStreamPerThread) {
        if (!per_thread[context]) per_thread[context] = create_stream(true);
        return per_thread[context];
    }
    if (handle->is_destroyed) forbid("a destroyed stream was used, which crashes HIP 7");
    return handle;
}

// Fails, and spoils the open captures.
static hipError_t invalidate_captures(hipError_t error) {
    refusals++;
    return fail(error);
}

static bool is_captured(hipEvent_t event) { return event->capture && event->capture->open; }

extern "C" {

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int) {
    ENTER;
    CHECK(stream && (flags == hipStreamDefault || flags == hipStreamNonBlocking), hipErrorInvalidValue);
    *stream = create_stream(flags == hipStreamDefault);
    return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) { return hipStreamCreateWithPriority(stream, flags, 0); }

// Unlike CUDA's, it waits for the stream's work.
hipError_t hipStreamDestroy(hipStream_t stream) {
    ENTER;
    CHECK(!is_null_stream(stream) && stream != hipStreamPerThread, hipErrorInvalidResourceHandle);
    resolve(stream)->synchronize();
    stream->is_destroyed = true;
    return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t handle) {
    ENTER;
    hipStream_t const stream = resolve(handle);
    if (stream->captures()) return invalidate_captures(hipErrorStreamCaptureUnsupported);
    return from_driver(cuStreamSynchronize(stream));
}

// Even a thread in relaxed mode must not call it while any stream is being captured.
hipError_t hipDeviceSynchronize() {
    ENTER;
    if (open_captures) return invalidate_captures(hipErrorStreamCaptureUnsupported);
    return from_driver(cuCtxSynchronize());
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
    ENTER;
    CHECK(event && !(flags & ~(hipEventBlockingSync | hipEventDisableTiming)), hipErrorInvalidValue);
    *event = new ihipEvent_t{{}, current_gpu(), nullptr};
    return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
    CHECK(event, hipErrorInvalidHandle);
    delete event;
    return hipSuccess;
}

hipError_t hipEventRecordWithFlags(hipEvent_t event, hipStream_t handle, unsigned flags) {
    ENTER;
    hipStream_t const stream = resolve(handle);
    CHECK(flags == hipEventRecordDefault || flags == hipEventRecordExternal, hipErrorInvalidValue);
    CHECK(event && event->gpu == stream->gpu, hipErrorInvalidHandle);
    event->stream = stream;
    return from_driver(cuEventRecordWithFlags(event, stream, flags));
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return hipEventRecordWithFlags(event, stream, hipEventRecordDefault); }

hipError_t hipStreamWaitEvent(hipStream_t handle, hipEvent_t event, unsigned flags) {
    ENTER;
    // HIP takes hipEventWaitExternal too, but then reads the capture's array of pointers as an array of nodes.
    CHECK(flags == hipEventWaitDefault, hipErrorInvalidValue);
    CHECK(event, hipErrorInvalidHandle);
    hipStream_t const stream = resolve(handle), recorder = event->stream;
    if (is_captured(event)) {
        CHECK(!is_null_stream(handle), hipErrorInvalidHandle);
    } else {
        // Unlike CUDA, HIP also refuses an event from before its stream's capture began.
        CHECK(!stream->captures() && !(recorder && recorder->captures()), hipErrorStreamCaptureIsolation);
    }
    return from_driver(cuStreamWaitEvent(stream, event, 0));
}

hipError_t hipEventQuery(hipEvent_t event) {
    ENTER;
    CHECK(event, hipErrorInvalidHandle);
    return is_captured(event) ? invalidate_captures(hipErrorCapturedEvent) : from_driver(cuEventQuery(event));
}

hipError_t hipEventSynchronize(hipEvent_t event) {
    ENTER;
    CHECK(event, hipErrorInvalidHandle);
    return is_captured(event) ? invalidate_captures(hipErrorCapturedEvent) : from_driver(cuEventSynchronize(event));
}

static_assert(int(hipStreamCaptureModeThreadLocal) == THREAD_LOCAL && int(hipStreamCaptureModeRelaxed) == RELAXED);

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
    CHECK(mode && unsigned(*mode) <= hipStreamCaptureModeRelaxed, hipErrorInvalidValue);
    *mode = hipStreamCaptureMode(std::exchange(capture_mode, CaptureMode(*mode)));
    return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t handle, hipStreamCaptureMode mode) {
    ENTER;
    CHECK(!is_null_stream(handle), hipErrorStreamCaptureUnsupported);
    CHECK(unsigned(mode) <= hipStreamCaptureModeRelaxed, hipErrorInvalidValue);
    hipStream_t const stream = resolve(handle);
    CHECK(!stream->captures(), hipErrorIllegalState);
    open_captures++;
    blocking_captures += stream->is_blocking;
    return from_driver(cuStreamBeginCapture_v2(stream, CaptureMode(mode)));
}

hipError_t hipStreamEndCapture(hipStream_t handle, hipGraph_t* graph) {
    ENTER;
    CHECK(graph, hipErrorInvalidValue);
    hipStream_t const stream = resolve(handle);
    CHECK(stream->captures(), hipErrorIllegalState);
    open_captures--;
    blocking_captures -= stream->is_blocking;
    return from_driver(cuStreamEndCapture(stream, (Graph**)graph));
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t handle, hipStreamCaptureStatus* status, unsigned long long* id,
                                      hipGraph_t* graph, const hipGraphNode_t** nodes, size_t* node_count) {
    ENTER;
    CHECK(status, hipErrorInvalidValue);
    CHECK(!is_null_stream(handle) || !blocking_captures, hipErrorStreamCaptureImplicit);
    if (graph || nodes || node_count) forbid("graphs have no nodes to show");
    hipStream_t const stream = resolve(handle);
    *status = stream->captures() ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    if (id && stream->captures()) *id = stream->capture->id;
    return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* instance, hipGraph_t graph, unsigned long long flags) {
    CHECK(instance && graph && flags == 0, hipErrorInvalidValue);
    return from_driver(cuGraphInstantiateWithFlags((Graph**)instance, (Graph*)graph, 0));
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
    CHECK(graph, hipErrorInvalidValue);
    return from_driver(cuGraphDestroy((Graph*)graph));
}

hipError_t hipGraphExecDestroy(hipGraphExec_t instance) {
    CHECK(instance, hipErrorInvalidValue);
    return from_driver(cuGraphExecDestroy((Graph*)instance));
}

hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream) {
    ENTER;
    CHECK(instance, hipErrorInvalidValue);
    return from_driver(cuGraphLaunch((Graph*)instance, resolve(stream)));
}
}
