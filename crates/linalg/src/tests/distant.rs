//! A back end that takes a device's paths on the cores.

use std::cell::Cell;

use allfold_base::{Result, ensure};

use crate::backend::{Backend, Blend, Product, Progress, Span, Triangle};
use crate::dense::Dense;
use crate::pivoting::Recursion;
use crate::view::{Operand, View, ViewMut};
use crate::{Cpu, Scalar};

/// The cores, claiming not to be the host, and a shallow depth: small problems then take the paths of a
/// device, and many steps.
pub(super) struct Distant(pub Cpu, pub Cell<Fault>);

/// Whether its next triangular solve fails, or one has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    None,
    Coming,
    Happened,
}

impl Backend for Distant {
    const HOST: bool = false;

    fn depth(&self) -> usize {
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
    fn mailbox<T: Scalar>(&self, len: usize) -> Result<Dense<T>> {
        self.0.mailbox(len)
    }
    fn full_rate_order(&self) -> usize {
        self.0.full_rate_order()
    }
    fn wait(&self, _: Progress<'_>) -> Result<()> {
        ensure!(self.1.get() != Fault::Happened, Internal, "the device has failed");
        Ok(())
    }
    fn factor<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        how: Recursion,
        pivots: &mut [u64],
        progress: Progress<'_>,
    ) -> Result<Option<usize>> {
        self.0.factor(panel, how, pivots, progress)
    }
    fn gemm<T: Scalar>(&self, product: Product<'_, T>, _: Progress<'_>) {
        self.0.gemm(product, &mut || false);
    }
    fn copy<T: Scalar>(
        &self,
        from: Operand<'_, T>,
        to: ViewMut<'_, T>,
        spans: [&[Span]; 2],
        blend: Blend<T>,
    ) {
        self.0.copy(from, to, spans, blend);
    }
    fn scale<T: Scalar>(&self, c: ViewMut<'_, T>, beta: T) {
        self.0.scale(c, beta);
    }
    fn swap_and_solve<T: Scalar>(&self, x: ViewMut<'_, T>, partners: &[usize], lower: Option<View<'_, T>>) {
        self.0.swap_and_solve(x, partners, lower);
    }
    fn solve<T: Scalar>(&self, triangle: Triangle, t: Operand<'_, T>, x: ViewMut<'_, T>) {
        self.1.update(|fault| if fault == Fault::None { fault } else { Fault::Happened });
        self.0.solve(triangle, t, x);
    }
}
