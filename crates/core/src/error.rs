//! The error type of all crates. It can be cloned and serialised, because the first cause of a failure is
//! sent to every rank.

use std::fmt::{self, Display};
use std::io;

use serde::{Deserialize, Serialize};

/// The result of any allfold call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of failure an [`Error`] is.
///
/// After `PeerLost`, `Timeout`, `Aborted`, or a `Mismatch` of collective calls, every call on the
/// communicator returns the same error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or an input file is wrong. The communicator stays usable.
    InvalidArgument,
    /// Calls were made in an order or a combination that cannot work.
    InvalidUsage,
    /// Ranks disagree on a call.
    Mismatch,
    /// A rank died, was cut off, or left while it was awaited.
    PeerLost,
    /// A live rank was later than `ALLFOLD_TIMEOUT` allows.
    Timeout,
    /// A rank aborted the communicator.
    Aborted,
    /// The operating system or the network refused something.
    System,
    /// Host or device memory ran out, or a limit on it is too small.
    OutOfMemory,
    /// A library or a device is missing. The message says what to install.
    Unavailable,
    /// allfold does not offer this.
    Unsupported,
    /// The GPU's driver or compiler failed.
    Gpu,
    /// A matrix is singular.
    Singular,
    /// A bug in allfold.
    Internal,
}

/// A failure, with a message that names its cause.
///
/// ```
/// # use allfold_core::{Error, ErrorKind};
/// let error = Error::new(ErrorKind::PeerLost, "rank 3 on node7 died").with_rank(3);
/// assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(3)));
/// assert_eq!(error.to_string(), "rank 3 on node7 died");
/// ```
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

/// Boxed, so that a `Result<()>` on a hot path is one word.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    exit_status: Option<i32>,
    message: String,
}

impl Error {
    /// An error of `kind` that reads `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, rank: None, exit_status: None, message: message.into() }))
    }

    /// Names the rank that is the cause.
    #[must_use]
    pub fn with_rank(mut self, rank: usize) -> Self {
        self.0.rank = Some(rank);
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank that is the cause, where one is known.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }
}

/// An error like `cause`, with a new message.
pub fn reword(cause: &Error, message: impl Into<String>) -> Error {
    Error(Box::new(Details { message: message.into(), ..*cause.0 }))
}

/// The error with which `rank` makes every process of its job exit with `status`.
pub fn job_exit(rank: usize, status: i32) -> Error {
    let message = format!("PE {rank} ended the job with status {status}");
    Error(Box::new(Details {
        kind: ErrorKind::Aborted,
        rank: Some(rank),
        exit_status: Some(status),
        message,
    }))
}

/// The status of an error that [`job_exit`] has made.
pub fn exit_status_of(cause: &Error) -> Option<i32> {
    cause.0.exit_status
}

/// This is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

/// Makes an [`Error`] from a kind and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($format)+))
    };
}

/// Returns an [`Error`] unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($format:tt)+) => {
        if !$condition {
            return Err($crate::error!($kind, $($format)+));
        }
    };
}

/// Turns an error of the operating system into an [`Error`] that says what was being tried.
pub trait Context<T> {
    /// `action` completes "cannot …".
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| match cause.into() {
            cause if cause.kind() == io::ErrorKind::OutOfMemory => {
                error!(OutOfMemory, "cannot {action}: {cause}")
            }
            cause => error!(System, "cannot {action}: {cause}"),
        })
    }
}
