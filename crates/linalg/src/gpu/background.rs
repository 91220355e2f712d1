//! A second stream, of lower priority, for LU's trailing updates. The short kernels that factor the next panel
//! then run between their blocks.

use allfold_core::Result;
use allfold_gpu::{Blas, Context, Event, Stream};

use crate::Scalar;
use crate::backend::GemmArgs;

pub(super) struct Background {
    blas: Blas,
    /// Orders one stream after the other.
    event: Event,
    /// Declared last, so that it outlives `blas`.
    stream: Stream,
}

impl Background {
    pub(super) fn new(context: Context) -> Result<Self> {
        let stream = Stream::in_context(context)?;
        // SAFETY: the stream is dropped last.
        Ok(Self { blas: unsafe { Blas::new(stream.raw()) }?, event: Event::new(context)?, stream })
    }

    /// Enqueues a product after the work that `main` has so far.
    ///
    /// # Safety
    /// The matrices must stay valid until the product has run.
    pub(super) unsafe fn multiply<T: Scalar>(&self, main: &Stream, product: GemmArgs<'_, T>) -> Result<()> {
        main.raw().record(&self.event)?;
        self.stream.raw().wait(&self.event)?;
        // SAFETY: the caller guarantees the matrices.
        unsafe { super::multiply(&self.blas, product) }
    }

    /// Holds the later work of `main` until the products have run.
    pub(super) fn join(&self, main: &Stream) -> Result<()> {
        self.stream.raw().record(&self.event)?;
        main.raw().wait(&self.event)
    }
}
