//! Communicators with NCCL's life cycle, for bindings: groups, non-blocking start-up, and abort from any
//! thread. Buffers are device memory, or host memory for a communicator that has no GPU.

mod calls;
pub mod group;
mod host;
mod jobs;
mod lifecycle;
mod state;

pub use jobs::Progress;
pub use state::{AsyncComm, AsyncConfig, InUse, Started};
