//! Who is in the job, and whether they still live.
//!
//! Each rank opens a door and describes it on a card. However the cards travel (through the maker
//! of a unique id, a launcher, or the caller's own all-gather), a rank needs only those of its
//! O(log P) neighbours to join the [`Mesh`], which carries the rest of start-up and, between
//! nodes, news of failure.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod card;
mod descriptor;
mod dial;
mod door;
mod group;
mod handout;
mod helper;
mod interfaces;
mod job;
mod launcher;
mod link;
mod mesh;
mod patience;
mod processes;
mod topology;
mod unique_id;

pub use card::Card;
pub use descriptor::{at_exit, run_exit_handlers};
pub use group::{Group, agree, decode, encode};
pub use handout::{exchange_descriptors, share_descriptors};
pub use helper::{PanicCallback, Watch, on_helper_panic, watch};
pub use job::{Applicant, Job, Regroup, check_place};
pub use launcher::{Launcher, local_job_variable, pmix_version};
pub use mesh::Mesh;
pub use patience::{Patience, WARNING_INTERVAL, name_ranks};
pub use processes::{LivenessPipe, Process};
pub use topology::Topology;
pub use unique_id::UniqueId;
