//! The four number types of linear algebra.

use std::ops::{Add, Div, Mul, Neg, Sub};

use allfold_core::{Complex, Element};

/// A type that matrices can hold: `f32`, `f64`, `Complex<f32>` or `Complex<f64>`.
///
/// # Example
/// ```
/// # use allfold_linalg::*;
/// # use allfold_core::Result;
/// // C = A B, for any type.
/// fn multiply<T: Scalar + From<f32>>(
///     linalg: &mut Linalg,
///     a: Matrix<'_, T>,
///     b: Matrix<'_, T>,
///     c: MatrixMut<'_, T>,
/// ) -> Result<()> {
///     linalg.gemm(T::from(1.0), a, b, T::from(0.0), c)
/// }
/// # Ok::<(), allfold_core::Error>(())
/// ```
pub trait Scalar:
    Element
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    #[doc(hidden)]
    type Real: Scalar<Real = Self::Real> + PartialOrd;
    #[doc(hidden)]
    const ZERO: Self;
    #[doc(hidden)]
    const ONE: Self;
    /// Real numbers in one element.
    #[doc(hidden)]
    const PARTS: usize = size_of::<Self>() / size_of::<Self::Real>();

    /// The real and the imaginary part.
    #[doc(hidden)]
    fn parts(self) -> [Self::Real; 2];

    /// A real type drops the imaginary part.
    #[doc(hidden)]
    fn from_f64(re: f64, im: f64) -> Self;

    #[doc(hidden)]
    fn to_f64(self) -> Complex<f64>;

    #[doc(hidden)]
    fn conj(self) -> Self;

    /// 1 / self. Unlike a complex division, it does not square the parts, which could overflow.
    #[doc(hidden)]
    fn reciprocal(self) -> Self;

    /// |re| + |im|, by which BLAS chooses pivots.
    #[doc(hidden)]
    fn magnitude(self) -> Self::Real;
}

macro_rules! scalars {
    ($($real:ty),*) => {$(
        impl Scalar for $real {
            type Real = $real;
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;

            #[inline(always)]
            fn parts(self) -> [$real; 2] {
                [self, 0.0]
            }
            #[inline]
            fn from_f64(re: f64, _: f64) -> Self {
                re as $real
            }
            #[inline]
            fn to_f64(self) -> Complex<f64> {
                Complex::new(self.into(), 0.0)
            }
            #[inline(always)]
            fn conj(self) -> Self {
                self
            }
            #[inline(always)]
            fn reciprocal(self) -> Self {
                self.recip()
            }
            #[inline(always)]
            fn magnitude(self) -> $real {
                self.abs()
            }
        }

        impl Scalar for Complex<$real> {
            type Real = $real;
            const ZERO: Self = Complex::new(0.0, 0.0);
            const ONE: Self = Complex::new(1.0, 0.0);

            #[inline(always)]
            fn parts(self) -> [$real; 2] {
                [self.re, self.im]
            }
            #[inline]
            fn from_f64(re: f64, im: f64) -> Self {
                Complex::new(re as $real, im as $real)
            }
            #[inline]
            fn to_f64(self) -> Complex<f64> {
                Complex::new(self.re.into(), self.im.into())
            }
            #[inline(always)]
            fn conj(self) -> Self {
                Complex::new(self.re, -self.im)
            }
            #[inline(always)]
            fn reciprocal(self) -> Self {
                self.finv()
            }
            #[inline(always)]
            fn magnitude(self) -> $real {
                self.re.abs() + self.im.abs()
            }
        }
    )*};
}

scalars!(f32, f64);
