//! allfold's errors as Python exceptions.

use allfold::ErrorKind;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyType;

pyo3::create_exception!(
    allfold,
    Error,
    PyRuntimeError,
    "A call has failed, for another reason than a wrong argument.\n\n\
     `rank` is the rank that is the cause, or None. `kind` is the name of Rust's `ErrorKind`, such as\n\
     \"PeerLost\", \"Mismatch\", \"Timeout\" or \"Aborted\". After one of those four, every call on the\n\
     communicator raises the same error, and only `shrink` still works."
);

/// `allfold.Error`, with the defaults of its attributes.
pub(crate) fn class(py: Python<'_>) -> PyResult<Bound<'_, PyType>> {
    let class = py.get_type::<Error>();
    class.setattr("rank", py.None())?;
    class.setattr("kind", py.None())?;
    Ok(class)
}

/// A wrong argument is a `ValueError`, and anything else an `allfold.Error`.
#[cold]
pub(crate) fn to_exception(py: Python<'_>, cause: &allfold::Error) -> PyErr {
    if cause.kind() == ErrorKind::InvalidArgument {
        return PyValueError::new_err(cause.to_string());
    }
    // In Python, a timeout more often comes from an argument than from the variable.
    let message =
        cause.to_string().replace("(ALLFOLD_TIMEOUT)", "(the timeout argument, or else ALLFOLD_TIMEOUT)");
    let exception = Error::new_err(message);
    let value = exception.value(py);
    let kind = format!("{:?}", cause.kind());
    match value.setattr("rank", cause.rank()).and_then(|()| value.setattr("kind", kind)) {
        Ok(()) => exception,
        Err(failure) => failure,
    }
}

/// An error that becomes a `ValueError`.
pub(crate) fn invalid(message: impl Into<String>) -> allfold::Error {
    allfold::Error::new(ErrorKind::InvalidArgument, message)
}
