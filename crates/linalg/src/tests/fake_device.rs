//! A CPU back end that takes the code paths of a GPU.

use std::cell::Cell;

use allfold_core::{Result, ensure};

use crate::backend::{AlphaBeta, Backend, GemmArgs, Progress, Span, Triangle};
use crate::dense::Dense;
use crate::pivoting::Recursion;
use crate::view::{Operand, View, ViewMut};
use crate::{Cpu, Diag, Scalar, Uplo};

/// The CPU, with `HOST` false and a small `kc`. Small problems then take the paths of a GPU, in many steps.
pub(super) struct FakeDevice(pub Cpu, pub Cell<Fault>);

/// Whether its next triangular solve fails, or one has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    None,
    Coming,
    Happened,
}

impl Backend for FakeDevice {
    const HOST: bool = false;

    fn kc(&self) -> usize {
        24
    }
    fn cpu(&self) -> &Cpu {
        &self.0
    }
    fn name(&self) -> String {
        self.0.name()
    }
    fn allocate<T: Scalar>(&self, rows: usize, cols: usize) -> Result<Dense<T>> {
        self.0.allocate(rows, cols)
    }
    fn host_staging<T: Scalar>(&self, len: usize) -> Result<Dense<T>> {
        self.0.host_staging(len)
    }
    fn full_rate_order(&self) -> usize {
        self.0.full_rate_order()
    }
    fn wait(&self, _: Progress<'_>) -> Result<()> {
        ensure!(self.1.get() != Fault::Happened, Internal, "the device has failed");
        Ok(())
    }
    fn getrf_panel<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        how: Recursion,
        pivots: &mut [u64],
        progress: Progress<'_>,
    ) -> Result<Option<usize>> {
        self.0.getrf_panel(panel, how, pivots, progress)
    }
    fn gemm<T: Scalar>(&self, product: GemmArgs<'_, T>, _: Progress<'_>) {
        self.0.gemm(product, &mut || false);
    }
    fn copy<T: Scalar>(
        &self,
        from: Operand<'_, T>,
        to: ViewMut<'_, T>,
        spans: [&[Span]; 2],
        coeffs: AlphaBeta<T>,
    ) {
        self.0.copy(from, to, spans, coeffs);
    }
    fn scale<T: Scalar>(&self, c: ViewMut<'_, T>, beta: T) {
        self.0.scale(c, beta);
    }
    fn laswp_trsm<T: Scalar>(&self, x: ViewMut<'_, T>, partners: &[usize], lower: Option<View<'_, T>>) {
        self.0.laswp_trsm(x, partners, lower);
    }
    fn trsm_right<T: Scalar>(&self, uplo: Uplo, diag: Diag, t: Operand<'_, T>, x: ViewMut<'_, T>) {
        self.0.trsm_right(uplo, diag, t, x);
    }
    fn trsm<T: Scalar>(&self, triangle: Triangle, t: Operand<'_, T>, x: ViewMut<'_, T>) {
        self.1.update(|fault| if fault == Fault::None { fault } else { Fault::Happened });
        self.0.trsm(triangle, t, x);
    }
}
