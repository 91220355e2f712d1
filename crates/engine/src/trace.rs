//! `ALLFOLD_TRACE`: one timeline for the whole job, in the Chrome trace format that Perfetto reads.
//!
//! Every process appends to the same file, which is a complete JSON document after each append. Two
//! byte-range locks coordinate them. Each process holds the first in shared mode while it lives, so a process
//! that finds it free knows that the contents are from an earlier job. The second is held while writing.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use allfold_bootstrap::Topology;
use allfold_core::{Context, Result, sync};
use serde_json::{Value, json};

use crate::{Engine, Signature};

const OPENING: &str =
    "{\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"producer\",\"pid\":0,\"args\":{\"name\":\"allfold\"}}";
const CLOSING: &str = "\n]}\n";
/// Events are written when there are this many, and when the communicator ends.
const BATCH: usize = 1 << 14;

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Whether events of this process could not be written. A warning has said why.
pub fn trace_has_failed() -> bool {
    HAS_FAILED.load(Relaxed)
}

#[derive(Clone, Copy)]
enum Lock {
    Living,
    Writing,
}

/// Takes, changes or drops a lock, and says whether that worked.
fn lock(file: &File, which: Lock, kind: i32, command: i32) -> bool {
    // SAFETY: a lock's description is plain data, which the call only reads.
    unsafe {
        let range =
            libc::flock { l_type: kind as i16, l_start: which as i64, l_len: 1, ..std::mem::zeroed() };
        libc::fcntl(file.as_raw_fd(), command, &range) == 0
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    lock(&file, Lock::Writing, libc::F_WRLCK, libc::F_OFD_SETLKW);
    let mut start = [0; OPENING.len()];
    let length = file.read_at(&mut start, 0)?;
    if start[..length] != OPENING.as_bytes()[..length] {
        return Err(std::io::Error::other("the file exists, and is not a trace of allfold's"));
    }
    if lock(&file, Lock::Living, libc::F_WRLCK, libc::F_OFD_SETLK) || file.metadata()?.len() == 0 {
        file.set_len(0)?;
        file.write_all_at(format!("{OPENING}{CLOSING}").as_bytes(), 0)?;
    }
    lock(&file, Lock::Living, libc::F_RDLCK, libc::F_OFD_SETLK);
    lock(&file, Lock::Writing, libc::F_UNLCK, libc::F_OFD_SETLK);
    Ok(file)
}

/// Time since the epoch, which is the clock that nodes have in common.
pub(crate) fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// A library's call, which the trace shows around its collectives. It ends when this is dropped.
pub struct TraceSpan {
    engine: Arc<Engine>,
    name: &'static str,
    began: Duration,
}

impl Engine {
    /// Begins a span, if there is a trace.
    pub fn trace_span(self: &Arc<Self>, name: &'static str) -> Option<TraceSpan> {
        self.queue().trace.is_some().then(|| TraceSpan { engine: self.clone(), name, began: now() })
    }
}

impl Drop for TraceSpan {
    fn drop(&mut self) {
        if let Some(trace) = &mut self.engine.queue().trace {
            trace.spans.push((self.name, [self.began, now()]));
        }
    }
}

/// The calls of one rank of one communicator.
pub(crate) struct Trace {
    file: Arc<Mutex<File>>,
    /// Perfetto's process and thread.
    track: [u64; 2],
    calls: Vec<(Signature, u64, [Duration; 2])>,
    spans: Vec<(&'static str, [Duration; 2])>,
}

impl Trace {
    /// Opens the process's file, unless that has been done. Only then can [`new`](Self::new) not fail.
    pub(crate) fn open_file(path: &Path) -> Result<()> {
        Self::shared_file(path).map(drop)
    }

    fn shared_file(path: &Path) -> Result<Arc<Mutex<File>>> {
        static FILE: Mutex<Option<Arc<Mutex<File>>>> = Mutex::new(None);
        let mut shared = sync::lock(&FILE);
        if let Some(file) = &*shared {
            return Ok(file.clone());
        }
        let file = open(path).context(format_args!("write {} (ALLFOLD_TRACE)", path.display()))?;
        Ok(shared.insert(Arc::new(Mutex::new(file))).clone())
    }

    pub(crate) fn new(path: &Path, topology: &Topology) -> Result<Self> {
        static COMMUNICATORS: AtomicU32 = AtomicU32::new(0);
        let file = Self::shared_file(path)?;
        // Process ids repeat between nodes.
        let host = topology.host_of(topology.rank()).bytes();
        let process = host.fold(0u32, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into())) << 22
            ^ std::process::id();
        let [pid, tid] = [process & i32::MAX as u32, 1 + COMMUNICATORS.fetch_add(1, Relaxed)].map(u64::from);
        let name = |what: &str, name: String| json!({ "ph": "M", "name": what, "pid": pid, "tid": tid, "args": { "name": name } });
        let thread = name("thread_name", format!("rank {} of {}", topology.rank(), topology.size()));
        let process = (tid == 1).then(|| name("process_name", topology.describe(topology.rank())));
        let trace = Self { file, track: [pid, tid], calls: Vec::new(), spans: Vec::new() };
        trace.append(process.into_iter().chain([thread]));
        Ok(trace)
    }

    /// Records a call that ends now.
    #[cold]
    pub(crate) fn record(&mut self, signature: Signature, number: u64, began: Duration) {
        self.calls.push((signature, number, [began, now()]));
        if self.calls.len() == BATCH {
            self.flush();
        }
    }

    pub(crate) fn flush(&mut self) {
        let ([pid, tid], calls, spans) =
            (self.track, std::mem::take(&mut self.calls), std::mem::take(&mut self.spans));
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let event = |name: &str, [began, ended]: [Duration; 2], arguments: Value| {
            json!({
                "ph": "X", "name": name, "pid": pid, "tid": tid,
                "ts": micros(began), "dur": micros(ended.saturating_sub(began)), "args": arguments,
            })
        };
        let calls = calls.into_iter().map(|(signature, number, times)| {
            event(
                signature.operation.name(),
                times,
                json!({ "call": number, "signature": signature.to_string() }),
            )
        });
        self.append(spans.into_iter().map(|(name, times)| event(name, times, json!({}))).chain(calls));
    }

    fn append(&self, events: impl Iterator<Item = Value>) {
        let text: String = events.map(|event| format!(",\n{event}")).chain([CLOSING.into()]).collect();
        let file = sync::lock(&self.file);
        lock(&file, Lock::Writing, libc::F_WRLCK, libc::F_OFD_SETLKW);
        let end = file.metadata().map(|about| about.len().saturating_sub(CLOSING.len() as u64));
        let write = |end| {
            // After a partial write, as on a full disk, the file is made a complete document again.
            file.write_all_at(text.as_bytes(), end).inspect_err(|_| {
                let _ = file.set_len(end + CLOSING.len() as u64);
                let _ = file.write_all_at(CLOSING.as_bytes(), end);
            })
        };
        if let Err(cause) = end.and_then(write) {
            HAS_FAILED.store(true, Relaxed);
            allfold_core::warn!(target: "allfold", "cannot write the trace: {cause}");
        }
        lock(&file, Lock::Writing, libc::F_UNLCK, libc::F_OFD_SETLK);
    }
}
