//! Keeps a communicator's launches in order, on whichever streams and in whichever graphs they are.

use allfold_base::Result;
use allfold_gpu::{Context, Event, RawStream};

pub(crate) struct Order {
    /// Stands for the latest launch. It is recorded each time, since a stream may be gone by the next.
    latest: Event,
    /// The handle of that launch's stream, unless a graph may have run since.
    stream: Option<usize>,
    has_graphs: bool,
    /// The latest capture's number, the handle of its latest launch's stream, and that launch.
    capture: Option<(u64, usize)>,
    captured: Event,
}

impl Order {
    pub(crate) fn new(context: Context) -> Result<Self> {
        let (latest, captured) = (Event::new(context)?, Event::new(context)?);
        Ok(Self { latest, stream: None, has_graphs: false, capture: None, captured })
    }

    /// Makes what `enqueue` puts on `stream` run after all earlier launches, and before all later ones.
    pub(crate) fn after_earlier(
        &mut self,
        stream: RawStream<'_>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let handle = stream.handle().addr();
        let Some(id) = stream.capture_id()? else {
            if self.stream != Some(handle) {
                stream.wait(&self.latest)?;
            }
            self.stream = (!self.has_graphs && !stream.is_per_thread()).then_some(handle);
            enqueue()?;
            return stream.record(&self.latest);
        };
        (self.has_graphs, self.stream) = (true, None);
        let external = stream.has_external_events();
        match self.capture.replace((id, handle)) {
            Some(previous) if previous == (id, handle) => {}
            Some((previous, _)) if previous == id => stream.wait(&self.captured)?,
            _ if external => stream.wait_in_graph(&self.latest)?,
            _ => {}
        }
        enqueue()?;
        if external {
            stream.record_in_graph(&self.latest)?;
        }
        stream.record(&self.captured)
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.latest.has_happened()
    }

    /// Blocks until every launch so far has run.
    pub(crate) fn drain(&self) -> Result<()> {
        self.latest.synchronize()
    }
}
