//! The variables that only this library reads. They are read once.

use std::sync::OnceLock;

use allfold_core::{Result, env};
use allfold_linalg::Blas;

use crate::messages::stop;

pub(crate) struct Settings {
    /// `ALLFOLD_PXGEMM`.
    pub on: bool,
    /// `COSMA_CPU_MAX_MEMORY`, in bytes.
    pub limit: Option<u64>,
    /// `COSMA_ADAPT_STRATEGY`.
    pub adapts: bool,
    /// `COSMA_DIM_THRESHOLD`.
    pub threshold: u64,
}

fn switch(name: &str) -> Result<bool> {
    let parse = |text: &str| match &*text.to_lowercase() {
        "on" | "true" | "1" => Some(true),
        "off" | "false" | "0" => Some(false),
        _ => None,
    };
    Ok(env::parse(name, "on or off", parse)?.unwrap_or(true))
}

impl Settings {
    pub(crate) fn get(routine: &str) -> &'static Self {
        static READ: OnceLock<Settings> = OnceLock::new();
        READ.get_or_init(|| Self::from_env().unwrap_or_else(|cause| stop(routine, cause)))
    }

    fn from_env() -> Result<Self> {
        let mebibytes = |text: &str| text.parse::<u64>().ok().map(|count| count.saturating_mul(1 << 20));
        let on = switch("ALLFOLD_PXGEMM")?;
        if on {
            // This checks the common settings too. If a bad one were found later, it would look like a
            // network failure.
            Blas::requested()?;
        }
        Ok(Self {
            on,
            limit: env::parse("COSMA_CPU_MAX_MEMORY", "a whole number of MiB", mebibytes)?,
            adapts: switch("COSMA_ADAPT_STRATEGY")?,
            threshold: env::parse("COSMA_DIM_THRESHOLD", "a whole number", |text| text.parse().ok())?
                .unwrap_or(0),
        })
    }
}
