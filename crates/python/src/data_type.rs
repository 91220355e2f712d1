//! Element types and reduction operators, by their names in Python.

use allfold::{DataType, ReduceOp};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyString;

/// An element type, in the terms of each protocol.
#[derive(Debug, PartialEq)]
pub(crate) struct Dtype {
    /// The name that NumPy or PyTorch gives it.
    pub name: &'static str,
    pub data_type: DataType,
    /// Its `DLDataTypeCode`.
    pub dlpack_code: u8,
    /// Its letter in the array interface, if NumPy has the type.
    pub kind: Option<char>,
}

const fn dtype(name: &'static str, data_type: DataType, dlpack_code: u8, kind: Option<char>) -> Dtype {
    Dtype { name, data_type, dlpack_code, kind }
}

/// The most common come first.
static DTYPES: [Dtype; 19] = [
    dtype("float32", DataType::F32, 2, Some('f')),
    dtype("float64", DataType::F64, 2, Some('f')),
    dtype("bfloat16", DataType::BF16, 4, None),
    dtype("float16", DataType::F16, 2, Some('f')),
    dtype("int64", DataType::I64, 0, Some('i')),
    dtype("int32", DataType::I32, 0, Some('i')),
    dtype("int16", DataType::I16, 0, Some('i')),
    dtype("int8", DataType::I8, 0, Some('i')),
    dtype("uint8", DataType::U8, 1, Some('u')),
    dtype("uint16", DataType::U16, 1, Some('u')),
    dtype("uint32", DataType::U32, 1, Some('u')),
    dtype("uint64", DataType::U64, 1, Some('u')),
    dtype("bool", DataType::U8, 6, Some('b')),
    dtype("complex64", DataType::C32, 5, Some('c')),
    dtype("complex128", DataType::C64, 5, Some('c')),
    dtype("float8_e4m3fn", DataType::F8E4M3, 10, None),
    dtype("float8_e4m3fnuz", DataType::F8E4M3Fnuz, 11, None),
    dtype("float8_e5m2", DataType::F8E5M2, 12, None),
    dtype("float8_e5m2fnuz", DataType::F8E5M2Fnuz, 13, None),
];

impl Dtype {
    pub(crate) fn size(&self) -> usize {
        self.data_type.size()
    }

    pub(crate) fn from_name(name: &str) -> PyResult<&'static Self> {
        DTYPES.iter().find(|dtype| dtype.name == name).ok_or_else(|| {
            let names: Vec<&str> = DTYPES.iter().map(|dtype| dtype.name).collect();
            PyTypeError::new_err(format!("allfold has no element type {name:?}, only {}", names.join(", ")))
        })
    }

    /// From a name, a dtype of NumPy's or PyTorch's, or a scalar type such as `numpy.float32`.
    pub(crate) fn from_object(object: &Bound<'_, PyAny>) -> PyResult<&'static Self> {
        let name: Bound<'_, PyString> = match object.getattr_opt("__name__")? {
            Some(name) => name.str()?,
            None => object.str()?,
        };
        Self::from_name(name.to_str()?.trim_start_matches("torch."))
    }

    pub(crate) fn from_dlpack(code: u8, bits: u8) -> Option<&'static Self> {
        DTYPES.iter().find(|dtype| dtype.dlpack_code == code && dtype.size() * 8 == usize::from(bits))
    }

    /// From a buffer's format, in the syntax of the module `struct`. Every supported machine is little-endian.
    pub(crate) fn from_format(format: &[u8], size: usize) -> Option<&'static Self> {
        let letters = match format {
            [b'@' | b'=' | b'<', letters @ ..] => letters,
            letters => letters,
        };
        let kind = match letters {
            b"e" | b"f" | b"d" => 'f',
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => 'i',
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" | b"c" => 'u',
            b"Zf" | b"Zd" => 'c',
            b"?" => 'b',
            _ => return None,
        };
        DTYPES.iter().find(|dtype| dtype.kind == Some(kind) && dtype.size() == size)
    }

    /// The operator that reduces this type as `name` says. Booleans travel as bytes, which must stay 0 or 1.
    pub(crate) fn operator(&self, name: &str) -> PyResult<ReduceOp> {
        let Some(&op) = ReduceOp::ALL.iter().find(|op| op.name() == name) else {
            let names: Vec<&str> = ReduceOp::ALL.iter().map(|op| op.name()).collect();
            return Err(PyValueError::new_err(format!(
                "there is no operator {name:?}, only {}",
                names.join(", ")
            )));
        };
        match (self.kind, op) {
            (Some('b'), ReduceOp::Sum) => Ok(ReduceOp::Max),
            (Some('b'), ReduceOp::Average) => {
                Err(PyValueError::new_err("the operator avg is not defined for bool"))
            }
            _ => Ok(op),
        }
    }
}

/// Evaluates `$body` with `$T` as the Rust type of `$data_type`, which must be among those listed.
macro_rules! with_type {
    ($data_type:expr, $T:ident => $body:expr, [$($variant:ident $type:ty),*], $otherwise:expr) => {
        match $data_type {
            $(allfold::DataType::$variant => {
                type $T = $type;
                $body
            })*
            _ => $otherwise,
        }
    };
}

/// As [`with_type`], for every type that a [`Dtype`] has.
macro_rules! with_element {
    ($data_type:expr, $T:ident => $body:expr) => {
        $crate::data_type::with_type!($data_type, $T => $body, [
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64,
            F16 allfold::f16, BF16 allfold::bf16, F32 f32, F64 f64,
            C32 allfold::Complex<f32>, C64 allfold::Complex<f64>,
            F8E4M3 allfold::F8E4M3, F8E5M2 allfold::F8E5M2,
            F8E4M3Fnuz allfold::F8E4M3Fnuz, F8E5M2Fnuz allfold::F8E5M2Fnuz
        ], unreachable!("no Dtype has another type"))
    };
}

pub(crate) use {with_element, with_type};
