//! Every layer in every placement of [`LAYOUTS`](allfold_testkit::layouts::LAYOUTS), with each rank
//! late in turn and with seeded random delays. Each rank is a process.

mod collectives;
mod gpu;
mod linalg;
mod one_sided;
mod rank;

use allfold_testkit::gpu::Hardware;
use rank::{Rank, in_each_layout};

#[test]
fn collectives() {
    in_each_layout(Vec::new(), collectives::all);
}

fn collectives_and_one_sided_ordering(rank: &Rank) {
    collectives::all(rank);
    one_sided::ordering(rank);
}

#[test]
fn over_ucx() {
    if allfold_testkit::have_ucx() {
        in_each_layout(vec![("ALLFOLD_NETWORK", "ucx".into())], collectives_and_one_sided_ordering);
    }
}

#[test]
fn over_libfabric() {
    if allfold_testkit::have_libfabric() {
        in_each_layout(vec![("ALLFOLD_NETWORK", "ofi".into())], collectives_and_one_sided_ordering);
    }
}

#[test]
fn one_sided_ordering_on_a_network_that_reorders() {
    if let Some(variables) = allfold_testkit::networks::mock() {
        in_each_layout(variables, one_sided::ordering);
    }
}

#[test]
fn subcommunicators() {
    in_each_layout(Vec::new(), collectives::in_subcommunicators);
}

#[test]
fn one_sided_ordering() {
    in_each_layout(Vec::new(), one_sided::ordering);
}

#[test]
fn products_and_factorisations() {
    in_each_layout(vec![("OMP_NUM_THREADS", "1".into())], linalg::gemm_and_lu);
}

#[test]
fn gpu_collectives() {
    if let Some(variables) = Hardware::Simulated.variables() {
        in_each_layout(variables, gpu::collectives);
    }
}

#[test]
fn calls_in_kernels() {
    if let Some(variables) = Hardware::Simulated.variables() {
        in_each_layout(variables, gpu::calls_in_kernels);
    }
}
