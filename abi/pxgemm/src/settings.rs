//! The variables that only this library reads. They are read once.

use std::sync::OnceLock;

use allfold_core::{DeviceChoice, Result, env};
use allfold_linalg::Blas;

use crate::messages::stop;

/// `ALLFOLD_PXGEMM`: which calls are handed over to ScaLAPACK.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// All.
    Off,
    /// The small ones.
    On,
    /// None.
    Always,
}

pub(crate) struct Settings {
    pub mode: Mode,
    /// Whether `ALLFOLD_DEVICE` sends every product to the GPU.
    pub insists_on_gpu: bool,
    /// `COSMA_CPU_MAX_MEMORY`, in bytes.
    pub limit: Option<u64>,
    /// `COSMA_ADAPT_STRATEGY`.
    pub adapts: bool,
    /// `COSMA_DIM_THRESHOLD`.
    pub threshold: u64,
}

fn switch(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "on" | "true" | "1" => Some(true),
        "off" | "false" | "0" => Some(false),
        _ => None,
    }
}

fn mode(text: &str) -> Option<Mode> {
    match switch(text) {
        Some(is_on) => Some(if is_on { Mode::On } else { Mode::Off }),
        None => text.eq_ignore_ascii_case("always").then_some(Mode::Always),
    }
}

impl Settings {
    pub(crate) fn get(routine: &str) -> &'static Self {
        static READ: OnceLock<Settings> = OnceLock::new();
        READ.get_or_init(|| Self::from_env().unwrap_or_else(|cause| stop(routine, cause)))
    }

    fn from_env() -> Result<Self> {
        let mebibytes = |text: &str| text.parse::<u64>().ok().map(|count| count.saturating_mul(1 << 20));
        let mode = env::parse("ALLFOLD_PXGEMM", "on, off or always", mode)?.unwrap_or(Mode::On);
        if mode != Mode::Off {
            // This checks the common settings too. If a bad one were found later, it would look like a
            // network failure.
            Blas::requested()?;
        }
        Ok(Self {
            mode,
            insists_on_gpu: mode != Mode::Off
                && allfold_core::Settings::from_env()?.device == DeviceChoice::Gpu,
            limit: env::parse("COSMA_CPU_MAX_MEMORY", "a whole number of MiB", mebibytes)?,
            adapts: env::parse("COSMA_ADAPT_STRATEGY", "on or off", switch)?.unwrap_or(true),
            threshold: env::parse("COSMA_DIM_THRESHOLD", "a whole number", |text| text.parse().ok())?
                .unwrap_or(0),
        })
    }
}
