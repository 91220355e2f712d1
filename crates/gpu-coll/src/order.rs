//! Serialises a communicator's launches, on whichever streams and in whichever graphs they are.
//!
//! Where graphs cannot use external events, as with HIP, a graph's launch is ordered only by its stream.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_core::Result;
use allfold_core::sync::lock;
use allfold_gpu::{Allocation, Context, Event, RawStream};

pub(crate) struct StreamOrder {
    context: Context,
    /// Recorded after the latest launch. It is recorded every time, since a stream may be destroyed before
    /// the next launch.
    latest: Event,
    /// Recorded after the latest launch that was captured.
    captured: Event,
    /// Whether graphs wait for `latest` and record it too.
    orders_graphs: bool,
    /// Whether any launch has been captured.
    pub has_graphs: Arc<AtomicBool>,
    /// It is locked while launching, which blocks for as long as the driver's queue is full.
    streams: Mutex<Streams>,
}

/// Where the latest launches went, by the streams' handles.
#[derive(Default)]
struct Streams {
    /// The stream of the latest launch, unless a graph may have run since.
    latest: Option<usize>,
    /// The latest capture's number, and the stream of its latest launch.
    capture: Option<(u64, usize)>,
}

impl StreamOrder {
    pub(crate) fn new(context: Context) -> Result<Self> {
        Ok(Self {
            context,
            latest: Event::new(context)?,
            captured: Event::new(context)?,
            orders_graphs: context.has_external_events(),
            has_graphs: Arc::default(),
            streams: Mutex::default(),
        })
    }

    fn streams(&self) -> MutexGuard<'_, Streams> {
        lock(&self.streams)
    }

    /// Makes what `enqueue` puts on `stream` run after all earlier launches, and before all later ones.
    pub(crate) fn after_earlier(
        &self,
        stream: RawStream<'_>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (mut streams, handle) = (self.streams(), stream.handle().addr());
        let Some(id) = stream.capture_id()? else {
            if streams.latest != Some(handle) {
                stream.wait(&self.latest)?;
            }
            streams.latest = (!self.has_graphs.load(Relaxed) && !stream.is_per_thread()).then_some(handle);
            enqueue()?;
            return stream.record(&self.latest);
        };
        self.has_graphs.store(true, Relaxed);
        streams.latest = None;
        match streams.capture.replace((id, handle)) {
            Some(previous) if previous == (id, handle) => {}
            Some((previous, _)) if previous == id => stream.wait(&self.captured)?,
            _ if self.orders_graphs => stream.wait_in_graph(&self.latest)?,
            _ => {}
        }
        enqueue()?;
        if self.orders_graphs {
            stream.record_in_graph(&self.latest)?;
        }
        stream.record(&self.captured)
    }

    /// Whether the launches that we can follow have all run. Those in unordered graphs may not have.
    pub(crate) fn is_drained(&self) -> bool {
        self.latest.has_happened()
    }

    /// Blocks until every launch so far has run. Other threads can launch meanwhile.
    pub(crate) fn drain(&self) -> Result<()> {
        // A launch that another thread has begun counts too.
        drop(self.streams());
        if self.has_graphs.load(Relaxed) && !self.orders_graphs {
            // hipDeviceSynchronize spoils every capture in the process. Freeing waits as long, and spoils none.
            return Allocation::new(self.context, 1).map(drop).or_else(|_| self.context.synchronize());
        }
        self.latest.synchronize()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    use allfold_gpu::{Gpu, Stream};
    use allfold_testkit::gpu::Hardware;
    use allfold_testkit::{jobs, stdout_of};

    use super::*;

    #[test]
    fn draining_waits_for_graphs_with_external_events_and_without() {
        if jobs::role().is_none() {
            let Some(variables) = Hardware::Simulated.variables() else { return };
            assert!(stdout_of(jobs::copy("on the simulator").envs(variables)).contains("1 passed"));
            return;
        }
        let gpu = Gpu::open(0).unwrap();
        let stream = Stream::new(&gpu).unwrap();
        for orders_graphs in [true, false] {
            let (order, word) = (
                StreamOrder { orders_graphs, ..StreamOrder::new(gpu.context()).unwrap() },
                AtomicU32::new(0),
            );
            // SAFETY: the simulator's streams can address any memory, and we wait for this one below.
            let wait = || unsafe { stream.raw().wait_word(word.as_ptr() as u64, 1) };
            let graph = stream.raw().capture(|| order.after_earlier(stream.raw(), wait)).unwrap();
            // SAFETY: the word and the events are still there.
            unsafe { graph.launch(stream.raw()) }.unwrap();
            let seen = std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_millis(100));
                    word.store(1, Relaxed);
                });
                order.drain().map(|()| word.load(Relaxed))
            });
            stream.synchronize().unwrap();
            assert_eq!(seen, Ok(1), "orders_graphs is {orders_graphs}");
        }
    }
}
