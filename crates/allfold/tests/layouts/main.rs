//! Every layer in every placement of [`LAYOUTS`](allfold_testkit::layouts::LAYOUTS), with each rank
//! late in turn and with seeded random delays. Each rank is a process.

mod collectives;
mod gpu;
mod linalg;
mod one_sided;
mod rank;

use allfold_testkit::gpu::Hardware;
use rank::in_each_layout;

#[test]
fn collectives() {
    in_each_layout(Vec::new(), collectives::all);
}

#[test]
fn collectives_and_one_sided_ordering_over_ucx() {
    if allfold_testkit::have_ucx() {
        in_each_layout(vec![("ALLFOLD_NETWORK", "ucx".into())], |rank| {
            collectives::all(rank);
            one_sided::ordering(rank);
        });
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
