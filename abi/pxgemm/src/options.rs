//! The arguments that are single letters.

use allfold_linalg::{Diag, Op, Side, Uplo};

use crate::descriptor::ArgumentError;

/// An argument's name, and its letters with their meanings.
pub(crate) struct Choices<V: 'static>(pub &'static str, pub &'static [(u8, V)]);

pub(crate) const SIDE: Choices<Side> = Choices("SIDE", &[(b'L', Side::Left), (b'R', Side::Right)]);
pub(crate) const UPLO: Choices<Uplo> = Choices("UPLO", &[(b'U', Uplo::Upper), (b'L', Uplo::Lower)]);
pub(crate) const DIAG: Choices<Diag> = Choices("DIAG", &[(b'N', Diag::NonUnit), (b'U', Diag::Unit)]);
pub(crate) const TRANS: Choices<Op> =
    Choices("TRANS", &[(b'N', Op::None), (b'T', Op::Transpose), (b'C', Op::Adjoint)]);

impl<V: Copy> Choices<V> {
    /// The meaning of `letter`, which is argument `number`. A bad letter goes to `first_error`, and then counts as
    /// the last choice, as it does in PBLAS's other checks.
    pub(crate) fn read(&self, letter: u8, number: i64, first_error: &mut ArgumentError) -> V {
        let Self(name, choices) = *self;
        let found = choices.iter().find(|choice| choice.0 == letter.to_ascii_uppercase());
        first_error.require(found.is_some(), 100 * number, || {
            let letters: Vec<String> = choices.iter().map(|choice| char::from(choice.0).into()).collect();
            format!("{name} is '{}', but must be {}", letter.escape_ascii(), letters.join(" or "))
        });
        found.unwrap_or(&choices[choices.len() - 1]).1
    }
}
