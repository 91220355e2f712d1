//! Element types and reduction operators.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex;

use crate::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, Result, ensure};

mod sealed {
    pub trait Sealed {}
}

/// A type that collectives can move and reduce.
pub trait Element: bytemuck::Pod + Send + Sync + PartialEq + fmt::Debug + sealed::Sealed {
    /// The type's name at run time.
    const TYPE: DataType;
}

macro_rules! data_types {
    ($($variant:ident $name:literal $type:ty),* $(,)?) => {
        /// An [`Element`] type, named at run time.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant,)*
        }

        impl DataType {
            /// Every type, in the order of the discriminants.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }

            /// The name that messages and the command line use.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        $(impl sealed::Sealed for $type {}
        impl Element for $type {
            const TYPE: DataType = DataType::$variant;
        })*
    };
}

data_types! {
    I8 "i8" i8, U8 "u8" u8, I16 "i16" i16, U16 "u16" u16,
    I32 "i32" i32, U32 "u32" u32, I64 "i64" i64, U64 "u64" u64,
    F8E4M3 "f8e4m3" F8E4M3, F8E5M2 "f8e5m2" F8E5M2, F16 "f16" f16, BF16 "bf16" bf16,
    F32 "f32" f32, F64 "f64" f64, C32 "c32" Complex<f32>, C64 "c64" Complex<f64>,
    F8E4M3Fnuz "f8e4m3fnuz" F8E4M3Fnuz, F8E5M2Fnuz "f8e5m2fnuz" F8E5M2Fnuz,
}

impl DataType {
    /// The type in which a reduction accumulates, and in which partial results travel.
    #[inline]
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz | Self::F16 | Self::BF16 => {
                Self::F32
            }
            other => other,
        }
    }

    /// Whether this is an integer type.
    #[inline]
    pub const fn is_integer(self) -> bool {
        self as u8 <= Self::U64 as u8
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least value. NaN propagates, and -0 is below +0. Not for complex types.
    Min,
    /// The greatest value. NaN propagates, and -0 is below +0. Not for complex types.
    Max,
    /// The finished sum divided by the number of ranks; for integers, truncated toward zero.
    Average,
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
}

impl ReduceOp {
    /// Every operator, in the order of the discriminants.
    pub const ALL: &[Self] =
        &[Self::Sum, Self::Product, Self::Min, Self::Max, Self::Average, Self::And, Self::Or, Self::Xor];

    /// The name that messages and the command line use.
    pub const fn name(self) -> &'static str {
        ["sum", "prod", "min", "max", "avg", "and", "or", "xor"][self as usize]
    }

    /// Fails unless the operator is defined for `data_type`.
    #[inline]
    pub fn check(self, data_type: DataType) -> Result<()> {
        let defined = match self {
            Self::Sum | Self::Product | Self::Average => true,
            Self::Min | Self::Max => !matches!(data_type, DataType::C32 | DataType::C64),
            Self::And | Self::Or | Self::Xor => data_type.is_integer(),
        };
        ensure!(defined, InvalidArgument, "the operator {self} is not defined for {data_type}");
        Ok(())
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
