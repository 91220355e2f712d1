//! How the input file reaches the ranks. One process reads it, once: it may be a pipe, or on one node only.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use allfold_bootstrap::OobCollective;
use allfold_coll::{Communicator, agree, raw};
use allfold_core::{Result, ensure, error};
use allfold_hpl::{Benchmark, Input};

use crate::output;

/// The variable that passes the file from the command to the ranks that it starts.
const INPUT_VARIABLE: &str = "ALLFOLD_JOB_INPUT";
const MAX_MIB: u64 = 16;

/// Reads a file, and prints what its author should be told.
pub(super) fn read(benchmark: Benchmark, path: &Path) -> Result<Input> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path).and_then(|file| file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes));
    let advice = format!("`allfold {}` without a file chooses a problem", benchmark.command());
    let length = read.map_err(|cause| error!(InvalidArgument, "cannot read {name}: {cause}; {advice}"))?;
    ensure!(length as u64 <= MAX_MIB << 20, InvalidArgument, "{name} is longer than {MAX_MIB} MiB");
    let refusal = |cause| error!(InvalidArgument, "Illegal input in file {name}: {cause}");
    let (input, notes) = Input::parse(benchmark, &bytes).map_err(refusal)?;
    for note in notes.iter() {
        output::note_on_stderr(format_args!("{name}: {note}"));
    }
    Ok(input)
}

/// Passes `input` to the ranks that this process starts. Call it before starting any thread.
pub(super) fn pass_to_ranks(input: &Input) {
    // SAFETY: no other thread exists yet to read the environment.
    unsafe { std::env::set_var(INPUT_VARIABLE, input.to_dat()) };
}

/// Gives every rank the file at rank 0's `path`. Collective.
pub(super) fn share(
    world: &Communicator,
    benchmark: Benchmark,
    path: Option<&Path>,
) -> Result<Option<Input>> {
    let text = |path| match allfold_core::env::raw(INPUT_VARIABLE) {
        Some(text) => Ok(text.to_string_lossy().into_owned()),
        None => read(benchmark, path).map(|input| input.to_dat()),
    };
    let text = agree(world, path.filter(|_| world.rank() == 0).map(text).transpose())?;
    let bytes = raw::oob(world).all_gather(text.unwrap_or_default().into())?.swap_remove(0);
    (!bytes.is_empty()).then(|| Ok(Input::parse(benchmark, &bytes)?.0)).transpose()
}
