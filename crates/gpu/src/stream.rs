//! Streams, events and graphs.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;

use allfold_core::Result;

use crate::api::{self, Handle};
use crate::context::{RelaxedCapture, call_in, call_relaxed};
use crate::{Context, Vendor};

/// A stream that someone else owns, borrowed for `'a`.
#[derive(Clone, Copy, PartialEq)]
pub struct RawStream<'a> {
    pub(crate) context: Context,
    handle: usize,
    owner: PhantomData<&'a ()>,
}

impl RawStream<'_> {
    /// Wraps a `cudaStream_t` or a `hipStream_t`.
    ///
    /// # Safety
    /// `handle` must be null or a stream of `context`, and stay so while methods are called on it.
    pub unsafe fn new(context: Context, handle: *mut c_void) -> Self {
        Self { context, handle: handle as usize, owner: PhantomData }
    }

    /// The `cudaStream_t` or `hipStream_t`.
    pub fn handle(self) -> *mut c_void {
        self.handle as Handle
    }

    /// The GPU that it belongs to.
    pub fn context(self) -> Context {
        self.context
    }

    /// Whether the handle means a different stream in each thread.
    pub fn is_per_thread(self) -> bool {
        self.handle == 2
    }

    /// Blocks until the stream is idle.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call_relaxed!(self.context, stream_synchronize(self.handle())) }
    }

    /// Enqueues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges must be valid until the copy has run.
    pub unsafe fn copy(self, to: u64, from: u64, bytes: usize) -> Result<()> {
        let (context, stream) = (self.context, self.handle());
        let kind = context.api.constant(api::HIP_COPY_DEFAULT);
        // SAFETY: both ranges stay valid until the copy has run.
        unsafe {
            match context.api.vendor {
                Vendor::Cuda => call_in!(context, cuda_copy(to, from, bytes, stream)),
                Vendor::Hip => call_in!(context, hip_copy(to, from, bytes, kind, stream)),
            }
        }
    }

    /// Copies once the stream's earlier work has run, and waits for that.
    ///
    /// # Safety
    /// Both ranges must be valid during the call.
    pub unsafe fn copy_and_wait(self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // A copy of pageable memory waits inside the runtime, where it can hold up other threads' launches,
        // and those may be the very ranks that the stream is waiting for.
        self.synchronize()?;
        if bytes > 0 {
            let (_current, _mode) = (self.context.enter()?, RelaxedCapture::enter(self.context.api)?);
            // SAFETY: both ranges stay valid during this call, which waits for the copy.
            unsafe { self.copy(to, from, bytes) }?;
        }
        self.synchronize()
    }

    /// Enqueues the zeroing of device memory.
    ///
    /// # Safety
    /// The range must be valid until that has run.
    pub unsafe fn zero(self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the range stays valid until the fill has run.
        unsafe { self.fill(address, 0, bytes) }
    }

    /// Enqueues the setting of each byte of some device memory to `value`.
    ///
    /// # Safety
    /// The range must be valid until that has run.
    pub unsafe fn fill(self, address: u64, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the range stays valid until the fill has run.
        unsafe { call_in!(self.context, fill(address, value, bytes, self.handle())) }
    }

    /// Enqueues a store of one word. This and [`wait_word`](Self::wait_word) are for CUDA alone, where
    /// processes may be time-sliced. HIP cannot capture its forms of them.
    ///
    /// # Safety
    /// The word must be valid until the store has run.
    pub unsafe fn write_word(self, address: u64, value: u32) -> Result<()> {
        // SAFETY: the word stays valid until the store has run.
        unsafe { call_in!(self.context, write_value(self.handle(), address, value, 0)) }
    }

    /// Holds later work until a word equals `value`. Meanwhile the GPU is free for other processes.
    ///
    /// # Safety
    /// The word must be valid until the wait has ended.
    pub unsafe fn wait_word(self, address: u64, value: u32) -> Result<()> {
        let equal = self.context.api.flag(api::WAIT_EQUAL);
        // SAFETY: the word stays valid until the wait has ended.
        unsafe { call_in!(self.context, wait_value(self.handle(), address, value, equal)) }
    }

    /// Holds later work until what `event` last recorded has run.
    pub fn wait(self, event: &Event) -> Result<()> {
        let (api, _current) = (self.context.api, self.context.enter()?);
        let function = api.functions.stream_wait_event;
        // SAFETY: the stream and the event are live.
        let status = unsafe { function.address.expect("both have it")(self.handle(), event.handle(), 0) };
        let outcome = api.check(function.name, status);
        // HIP refuses if the stream that recorded the event has since begun a capture. Then the host waits.
        let is_isolated = api.vendor == Vendor::Hip && status == api.constant(api::HIP_CAPTURE_ISOLATION);
        if is_isolated && self.capture_id()?.is_none() { event.synchronize() } else { outcome }
    }

    /// Records `event` after the work enqueued so far.
    pub fn record(self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        unsafe { call_in!(self.context, event_record(event.handle(), self.handle())) }
    }

    /// During capture: makes each launch of the graph do what [`wait`](Self::wait) does.
    /// This and [`record_in_graph`](Self::record_in_graph) need [`Context::has_external_events`].
    pub fn wait_in_graph(self, event: &Event) -> Result<()> {
        let flags = self.context.api.flag(api::WAIT_EXTERNAL);
        // SAFETY: the stream and the event are live.
        unsafe { call_in!(self.context, stream_wait_event(self.handle(), event.handle(), flags)) }
    }

    /// During capture: makes each launch of the graph do what [`record`](Self::record) does.
    pub fn record_in_graph(self, event: &Event) -> Result<()> {
        let flags = self.context.api.flag(api::RECORD_EXTERNAL);
        // SAFETY: the stream and the event are live.
        unsafe { call_in!(self.context, event_record_with(event.handle(), self.handle(), flags)) }
    }

    /// The number of the capture that this stream is part of.
    #[inline]
    pub fn capture_id(self) -> Result<Option<u64>> {
        let (context, mut status, mut id) = (self.context, 0, 0);
        // SAFETY: the pointers are to locals, or null for what we do not ask.
        unsafe {
            call_in!(
                context,
                capture_info(self.handle(), &mut status, &mut id, null_mut(), null_mut(), null_mut())
            )
        }?;
        Ok((status != context.api.constant(api::NOT_CAPTURING)).then_some(id))
    }

    /// Records what `enqueue` puts on this stream, without running it. Only tests capture: programs
    /// do so through their own runtime.
    pub fn capture(self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (context, mut graph, mut instance) = (self.context, null_mut(), null_mut());
        // SAFETY: the stream is live, the pointers are to locals, and the instance does not need the graph.
        unsafe {
            call_in!(context, capture_begin(self.handle(), context.api.constant(api::CAPTURE_THREAD_LOCAL)))?;
            let enqueued = enqueue();
            let ended = call_in!(context, capture_end(self.handle(), &mut graph));
            let made = enqueued
                .and(ended)
                .and_then(|()| call_in!(context, graph_instantiate(&mut instance, graph, 0)));
            let _ = call_in!(context, graph_destroy(graph));
            made.map(|()| Graph { context, handle: instance as usize })
        }
    }
}

/// A point in a stream that other streams and the host can wait for.
pub struct Event {
    context: Context,
    handle: usize,
}

impl Event {
    /// An event that has not been recorded yet.
    pub fn new(context: Context) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call_in!(context, event_create(&mut handle, context.api.flag(api::NO_TIMING))) }?;
        Ok(Self { context, handle: handle as usize })
    }

    /// Whether what it last recorded has run.
    pub fn has_happened(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { call_relaxed!(self.context, event_query(self.handle())) }.is_ok()
    }

    /// As [`has_happened`](Self::has_happened), but it fails if that work never will run.
    pub fn query(&self) -> Result<bool> {
        let (api, _current) = (self.context.api, self.context.enter()?);
        let _mode = RelaxedCapture::enter(api)?;
        let function = api.functions.event_query;
        // SAFETY: the event is live.
        let status = unsafe { function.address.expect("both vendors have the function")(self.handle()) };
        match api.check(function.name, status) {
            Err(_) if status == api.constant(api::NOT_READY) => Ok(false),
            checked => checked.map(|()| true),
        }
    }

    /// Blocks until what it last recorded has run.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call_relaxed!(self.context, event_synchronize(self.handle())) }
    }

    fn handle(&self) -> Handle {
        self.handle as Handle
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        let _ = unsafe { call_in!(self.context, event_destroy(self.handle())) };
    }
}

/// Captured work, ready to launch.
pub struct Graph {
    context: Context,
    handle: usize,
}

impl Graph {
    /// Enqueues the captured work.
    ///
    /// # Safety
    /// All that the work refers to must still be valid.
    pub unsafe fn launch(&self, stream: RawStream<'_>) -> Result<()> {
        // SAFETY: all that the graph refers to is still valid.
        unsafe { call_in!(self.context, graph_launch(self.handle as Handle, stream.handle())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the instance is ours, and the runtime lets launches in flight finish.
        let _ = unsafe { call_in!(self.context, graph_instance_destroy(self.handle as Handle)) };
    }
}
