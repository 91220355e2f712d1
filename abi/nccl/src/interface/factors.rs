//! Pre-multiplied sums: the operators that a program makes.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use allfold_base::{DataType, Result, ensure, error};
use allfold_device::Factor;

use super::handle::Comm;
use super::types::{OPERATORS, output};

/// A communicator's, by their number less that of the built-in operators.
#[derive(Default)]
pub(crate) struct Factors(Mutex<Vec<Option<(DataType, Factor)>>>);

impl Factors {
    fn all(&self) -> MutexGuard<'_, Vec<Option<(DataType, Factor)>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The factor of pre-multiplied sum `code`.
    #[cold]
    pub(crate) fn get(&self, code: c_int, data_type: DataType) -> Result<Factor> {
        let found = self.all().get((code as usize).wrapping_sub(OPERATORS.len())).copied().flatten();
        let (made_for, factor) =
            found.ok_or_else(|| error!(InvalidArgument, "{code} is not an operator of this communicator"))?;
        ensure!(
            made_for == data_type,
            InvalidArgument,
            "operator {code} was made for {made_for}, not for {data_type}"
        );
        Ok(factor)
    }

    /// # Safety
    /// `scalar` is null or points to an element.
    unsafe fn add(&self, scalar: *const c_void, data_type: DataType, residence: c_int) -> Result<c_int> {
        ensure!(!scalar.is_null(), InvalidArgument, "the scalar is null");
        ensure!(matches!(residence, 0 | 1), InvalidArgument, "{residence} is not a scalar's residence");
        let mut value = [0; 16];
        let factor = if residence == 0 {
            Factor::At(scalar as u64)
        } else {
            // SAFETY: the caller's contract, and no element is larger than `value`.
            unsafe { value.as_mut_ptr().copy_from(scalar.cast(), data_type.size()) };
            Factor::Value(value)
        };
        let mut factors = self.all();
        let index = factors.iter().position(Option::is_none).unwrap_or(factors.len());
        let len = factors.len().max(index + 1);
        factors.resize(len, None);
        factors[index] = Some((data_type, factor));
        Ok((index + OPERATORS.len()) as c_int)
    }

    fn remove(&self, code: c_int) -> Result<()> {
        let removed =
            self.all().get_mut((code as usize).wrapping_sub(OPERATORS.len())).and_then(Option::take);
        ensure!(
            removed.is_some(),
            InvalidArgument,
            "{code} is not an operator that was made for this communicator"
        );
        Ok(())
    }

    pub(crate) fn clear(&self) {
        *self.all() = Vec::new();
    }
}

exports! {
    fn ncclRedOpCreatePreMulSum(out: *mut c_int, scalar: *const c_void, code: c_int, residence: c_int, comm: Comm) {
        let (out, handle) = (output(out)?, comm.get()?.open()?);
        out.write(handle.factors.add(scalar, handle.data_type(code)?, residence)?);
        Ok(())
    }

    fn ncclRedOpDestroy(code: c_int, comm: Comm) { comm.get()?.open()?.factors.remove(code) }
}
