//! The PreMulSum operators that a program creates.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard};

use allfold_core::sync::lock;
use allfold_core::{DataType, Result, ensure, error};
use allfold_gpu_coll::PreMulScalar;

use super::types::OPERATORS;

/// A communicator's operators. Operator `code` is at index `code - OPERATORS.len()`.
#[derive(Default)]
pub(crate) struct PreMulOps(Mutex<Vec<Option<(DataType, PreMulScalar)>>>);

impl PreMulOps {
    fn all(&self) -> MutexGuard<'_, Vec<Option<(DataType, PreMulScalar)>>> {
        lock(&self.0)
    }

    /// The scalar of the operator `code`, which must have been created for `data_type`.
    #[cold]
    pub(crate) fn get(&self, code: c_int, data_type: DataType) -> Result<PreMulScalar> {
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
    pub(crate) unsafe fn add(
        &self,
        scalar: *const c_void,
        data_type: DataType,
        residence: c_int,
    ) -> Result<c_int> {
        ensure!(!scalar.is_null(), InvalidArgument, "the scalar is null");
        ensure!(matches!(residence, 0 | 1), InvalidArgument, "{residence} is not a scalar's residence");
        let mut value = [0; 16];
        let factor = if residence == 0 {
            PreMulScalar::At(scalar as u64)
        } else {
            // SAFETY: `scalar` is not null, so it points to one element, and no element is larger than
            // `value`.
            unsafe { value.as_mut_ptr().copy_from(scalar.cast(), data_type.size()) };
            PreMulScalar::Value(value)
        };
        let mut all = self.all();
        let index = all.iter().position(Option::is_none).unwrap_or(all.len());
        if index == all.len() {
            all.push(None);
        }
        all[index] = Some((data_type, factor));
        Ok((index + OPERATORS.len()) as c_int)
    }

    pub(crate) fn remove(&self, code: c_int) -> Result<()> {
        let removed =
            self.all().get_mut((code as usize).wrapping_sub(OPERATORS.len())).and_then(Option::take);
        ensure!(
            removed.is_some(),
            InvalidArgument,
            "{code} is not an operator that was made for this communicator"
        );
        Ok(())
    }
}
