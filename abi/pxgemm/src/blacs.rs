//! The application's BLACS. Its integers may have 32 or 64 bits. They are passed as 64 bits, of which a
//! 32-bit library reads the low half.

use std::ffi::{CString, c_char, c_void};
use std::sync::OnceLock;

use crate::application::find;
use crate::comm_cache::Members;
use crate::messages::{say, stop};

/// Points to one or more of the application's integers.
pub(crate) type Integers = *const c_void;

type GridInfo = unsafe extern "C" fn(i64, &mut i64, &mut i64, &mut i64, &mut i64);
type Sum = unsafe extern "C" fn(i64, *const c_char, *const c_char, i64, i64, *mut f64, i64, i64, i64);
type Abort = unsafe extern "C" fn(i64, i64);
type PblasWarn = unsafe extern "C" fn(i64, i64, *const c_char, *const c_char, ...);
type PblasAbort = unsafe extern "C" fn(i64, *const c_char, i64);

pub(crate) struct Blacs {
    grid_info: GridInfo,
    sum: Sum,
    /// Whether integers have 64 bits.
    pub wide: bool,
}

impl Blacs {
    pub(crate) fn get(routine: &str) -> &'static Self {
        static FOUND: OnceLock<Blacs> = OnceLock::new();
        FOUND.get_or_init(|| {
            // SAFETY: the fields have the C signatures of these BLACS routines.
            let Some((grid_info, sum)) = (unsafe { find(c"Cblacs_gridinfo").zip(find(c"Cdgsum2d")) }) else {
                stop(routine, "this program has no BLACS: link it with ScaLAPACK")
            };
            // Detects the integer width. For an invalid context every answer is -1, in as many bytes as an
            // integer has.
            let probe = Self { grid_info, sum, wide: true };
            Self { wide: probe.query_grid(-1)[0] == -1, ..probe }
        })
    }

    /// # Safety
    /// `integers` must have one at `index`.
    pub(crate) unsafe fn read(&self, integers: Integers, index: usize) -> i64 {
        // SAFETY: `integers` has an element at `index`, of the width that was detected.
        unsafe {
            if self.wide {
                *integers.cast::<i64>().add(index)
            } else {
                (*integers.cast::<i32>().add(index)).into()
            }
        }
    }

    /// # Safety
    /// `integers` must have room for one at `index`.
    pub(crate) unsafe fn write(&self, integers: *mut c_void, index: usize, value: i64) {
        // SAFETY: `integers` has an element at `index`, of the width that was detected.
        unsafe {
            if self.wide {
                integers.cast::<i64>().add(index).write(value);
            } else {
                integers.cast::<i32>().add(index).write(value as i32);
            }
        }
    }

    /// An integer that was passed by value.
    pub(crate) fn value(&self, register: i64) -> i64 {
        if self.wide { register } else { (register as i32).into() }
    }

    /// P, Q, and this process's row and column. All are -1 if it is not in the grid.
    fn query_grid(&self, context: i64) -> [i64; 4] {
        let [mut p, mut q, mut row, mut col] = [0; 4];
        // SAFETY: `Cblacs_gridinfo` accepts any context, and each output has room for 64 bits.
        unsafe { (self.grid_info)(context, &mut p, &mut q, &mut row, &mut col) };
        [p, q, row, col].map(|answer| self.value(answer))
    }

    /// The grid of `context`, if this process is in it.
    pub(crate) fn grid(&'static self, context: i64) -> Option<Grid> {
        let [p, q, row, col] = self.query_grid(context).map(|answer| usize::try_from(answer).ok());
        Some(Grid { blacs: self, context, shape: [p?, q?], here: [row?, col?] })
    }
}

/// Reports a bad argument through PBLAS's two error handlers. A program may replace them, and return from
/// them.
pub(crate) fn report_bad_argument(context: i64, routine: &str, position: i64, why: &str) {
    let [name, text] = [routine, why].map(|text| CString::new(text).expect("the text is ours"));
    // SAFETY: the handlers have these C signatures, and the strings outlive the calls.
    unsafe {
        if let Some((warn, abort)) = find::<PblasWarn>(c"PB_Cwarn").zip(find::<PblasAbort>(c"PB_Cabort")) {
            warn(context, -1, name.as_ptr(), c"%s".as_ptr(), text.as_ptr());
            return abort(context, name.as_ptr(), -position);
        }
        say(format_args!(
            "PBLAS ERROR 'Parameter number {position} had an illegal value' in routine '{routine}': {why}"
        ));
        if let Some(abort) = find::<Abort>(c"Cblacs_abort") {
            abort(context, -position);
        }
    }
    std::process::exit(1)
}

/// A BLACS grid that this process is in. Its ranks are numbered in row-major order.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    blacs: &'static Blacs,
    pub context: i64,
    pub shape: [usize; 2],
    pub here: [usize; 2],
}

impl Grid {
    pub(crate) fn rank_at(&self, [row, col]: [usize; 2]) -> usize {
        row * self.shape[1] + col
    }
}

impl Members for Grid {
    fn rank(&self) -> usize {
        self.rank_at(self.here)
    }

    fn size(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    fn handle(&self) -> u64 {
        self.context as u64
    }

    fn sum(&self, values: &mut [f64]) {
        let len = values.len() as i64;
        // SAFETY: the context is live, and the matrix is one column of this length.
        unsafe {
            (self.blacs.sum)(
                self.context,
                c"All".as_ptr(),
                c" ".as_ptr(),
                len,
                1,
                values.as_mut_ptr(),
                len,
                -1,
                -1,
            )
        }
    }
}
