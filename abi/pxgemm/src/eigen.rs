//! `p?syevd` and `p?heevd` on a GPU, and their first stage on CPUs: `p?sytrd` and `p?hetrd`.
//!
//! Workspace queries, bad arguments and all calls that we cannot speed up go to ScaLAPACK's own routines.

use allfold_core::Result;
use allfold_linalg::{Scalar, Uplo};

use crate::Address;
use crate::blacs::Grid;
use crate::call::Call;
use crate::comm_cache::{self, CachedComm, all_agree};
use crate::descriptor::{ArgumentError, Matrix, Submatrix};
use crate::messages::stop;
use crate::options::UPLO;
use crate::size::Size;

/// The last arguments of a routine that has workspaces.
pub(crate) struct Workspaces<'a> {
    /// Each array and its length: `WORK`, then any `RWORK`, and then any `IWORK`.
    pub arguments: &'a [Address],
    pub info: Address,
    /// Calls ScaLAPACK's own routine with other `arguments`. Returns false if the program has none.
    pub call_original: &'a dyn Fn(&[Address]) -> bool,
}

impl Call<'_> {
    /// Asks ScaLAPACK for the least sizes of the workspaces, which also checks all other arguments, and writes
    /// them to their first elements. Returns whether the caller's are that large.
    ///
    /// # Safety
    /// The workspace arguments must be valid, and not a query.
    unsafe fn has_enough<T: Scalar>(&self, workspaces: &Workspaces<'_>) -> bool {
        // It is -1 as an integer of either width.
        let mut ask = -1i64;
        let (pairs, ask) = (workspaces.arguments.as_chunks::<2>().0, (&raw mut ask).cast());
        let query: Vec<Address> = pairs.iter().flat_map(|&[array, _]| [array, ask]).collect();
        let is_enough = |(index, &[array, len]): (usize, &[Address; 2])| {
            let has_integers = index > 0 && index + 1 == pairs.len();
            // SAFETY: each array has an element, and the real part of a complex number comes first.
            unsafe {
                let least = if has_integers {
                    self.blacs.read(array, 0) as f64
                } else {
                    (*array.cast::<T::Real>()).to_f64().re
                };
                self.blacs.read(len, 0) as f64 >= least
            }
        };
        (workspaces.call_original)(&query) && pairs.iter().enumerate().all(is_enough)
    }

    /// Runs `work` if the call is large enough and ScaLAPACK accepts its arguments. Unless `work` then returns true,
    /// ScaLAPACK's own routine runs. The `matrices` are all of order `n`.
    ///
    /// # Safety
    /// The workspace arguments must be valid.
    unsafe fn instead_of_scalapack<T: Scalar>(
        &self,
        (uplo, n, size): (u8, i64, Size),
        matrices: &[&Submatrix],
        workspaces: &Workspaces<'_>,
        work: impl FnOnce(&mut CachedComm, &Grid, Uplo) -> Result<bool>,
    ) {
        if self.hand_over_if_small(matrices[0].context(), size) {
            return;
        }
        let is_over = self.blacs.grid(matrices[0].context()).is_some_and(|grid| {
            // Only whether there is an error matters here, and not its number.
            let mut first_error = ArgumentError::default();
            let uplo = UPLO.read(uplo, 1, &mut first_error);
            matrices.iter().for_each(|matrix| matrix.check(&mut first_error, &grid, 'A', [(n, 2); 2], 6));
            // SAFETY: every second workspace argument points to an integer, and so does `info`.
            unsafe {
                let has_arrays = workspaces.arguments.chunks(2).all(|pair| self.blacs.read(pair[1], 0) > 0);
                if !all_agree(&grid, first_error.into_first().is_none() && has_arrays && n > 0) {
                    return false;
                }
                self.blacs.write(workspaces.info, 0, 0);
                let has_enough = self.has_enough::<T>(workspaces);
                // ScaLAPACK has then reported a bad argument, on all processes.
                if self.blacs.read(workspaces.info, 0) != 0 {
                    return true;
                }
                let mut is_done = false;
                let run = |cached: &mut CachedComm| {
                    cached.cpu.prepare(cached.session.comm(), None)?;
                    work(cached, &grid, uplo).map(|done| is_done = done)
                };
                all_agree(&grid, has_enough) && comm_cache::with(&grid, self.routine, run).is_ok() && is_done
            }
        });
        if !is_over && !self.hand_over() {
            stop(self.routine, "it needs ScaLAPACK's own routine, which is not in this program");
        }
    }

    /// # Safety
    /// The descriptors must describe the data correctly, and all other arguments must be valid for ScaLAPACK.
    pub(crate) unsafe fn heevd<T: Scalar>(
        &self,
        [job, uplo]: [u8; 2],
        n: i64,
        [a, z]: [Matrix<T>; 2],
        values: Address,
        workspaces: &Workspaces<'_>,
    ) {
        let (size, shape) = (Size::eigenproblem(n), [n as usize; 2]);
        // SAFETY: `instead_of_scalapack` checks the descriptors first, and the caller does not touch the data
        // during the call. `values` has n real numbers.
        unsafe {
            self.instead_of_scalapack::<T>(
                (uplo, n, size),
                &[&a.described, &z.described],
                workspaces,
                |cached, grid, uplo| {
                    let Some((leaders, host)) =
                        cached.gpus_for(size)?.filter(|_| job.eq_ignore_ascii_case(&b'V'))
                    else {
                        return Ok(false);
                    };
                    let Some(found) =
                        leaders.heevd(host, uplo, &a.input(shape, grid), z.output(shape, grid))?
                    else {
                        return Ok(false);
                    };
                    values.cast::<T::Real>().copy_from_nonoverlapping(found.as_ptr(), found.len());
                    self.note_gpu(false);
                    Ok(true)
                },
            );
        }
    }

    /// # Safety
    /// As for [`heevd`](Self::heevd).
    pub(crate) unsafe fn hetrd<T: Scalar>(
        &self,
        uplo: u8,
        n: i64,
        a: Matrix<T>,
        [d, e, tau]: [Address; 3],
        workspaces: &Workspaces<'_>,
    ) {
        // SAFETY: `instead_of_scalapack` checks the descriptor first, and the caller does not touch the data during
        // the call. D, E and TAU have an element for each local column, except that E may lack the last of a lower
        // triangle.
        unsafe {
            self.instead_of_scalapack::<T>(
                (uplo, n, Size::reduction::<T>(n)),
                &[&a.described],
                workspaces,
                |cached, grid, uplo| {
                    let n = n as usize;
                    let found = cached.session.hetrd(&cached.cpu, uplo, a.output([n; 2], grid))?;
                    for (local, col) in a.described.local_indices(1, grid, n) {
                        d.cast::<T::Real>().add(local).write(found.diagonal[col]);
                        tau.cast::<T>().add(local).write(found.factors[col]);
                        if uplo == Uplo::Upper || col + 1 < n {
                            e.cast::<T::Real>().add(local).write(found.beside[col]);
                        }
                    }
                    Ok(true)
                },
            );
        }
    }
}
