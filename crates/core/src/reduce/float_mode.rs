//! Protects reductions from a thread that flushes subnormals or uses another rounding mode, as programs
//! linked with `-ffast-math` do.

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR's flush-to-zero, rounding and denormals-are-zero bits.
    pub(super) const NOT_IEEE: u32 = 0xe040;

    #[inline(always)]
    pub(super) fn read() -> u32 {
        let mut mode = 0u32;
        // SAFETY: stores four bytes in `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    pub(super) fn write(mode: u32) {
        // SAFETY: the mode is either the one that Rust assumes or the one that the thread had.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR's flush-to-zero, rounding, half-precision flush and input flush bits.
    pub(super) const NOT_IEEE: u32 = 0x1c8_0001;

    #[inline(always)]
    pub(super) fn read() -> u32 {
        let mode: u64;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode as u32
    }

    pub(super) fn write(mode: u32) {
        // SAFETY: the mode is either the one that Rust assumes or the one that the thread had.
        unsafe { asm!("msr fpcr, {}", in(reg) u64::from(mode), options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) const NOT_IEEE: u32 = 0;

    pub(super) fn read() -> u32 {
        0
    }

    pub(super) fn write(_: u32) {}
}

/// Keeps IEEE arithmetic in force until it is dropped.
pub(super) struct Ieee(u32);

impl Ieee {
    #[inline(always)]
    pub(super) fn enter() -> Self {
        let mode = register::read();
        if mode & register::NOT_IEEE != 0 {
            register::write(mode & !register::NOT_IEEE);
        }
        Self(mode)
    }
}

impl Drop for Ieee {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0 & register::NOT_IEEE != 0 {
            register::write(self.0);
        }
    }
}
