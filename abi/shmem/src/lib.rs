//! `libshmem.so.1`: OpenSHMEM's C interface. It checks arguments and translates; `allfold-shmem` does the work.
//!
//! OpenSHMEM's calls have no way to fail, so a failure ends the job with a message.

#[macro_use]
mod table;
#[macro_use]
mod teams;

mod atomics;
mod collectives;
mod ending;
mod long_double;
mod memory;
mod ordering;
mod reductions;
mod runtime;
mod state;
mod team_table;
mod transfers;
mod waits;
