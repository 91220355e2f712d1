//! The same cases on the simulated HIP runtime, and those that are there because of HIP's own rules.

use allfold_core::ReduceOp;
use allfold_gpu::{DeviceBuffer, Vendor};
use allfold_gpu_coll::DeviceCommunicator;

use super::*;

macro_rules! on_simulated_hip {
    ($($name:ident: $launch:ident($ranks:expr, $variables:expr, $body:expr);)*) => {
        mod simulated {
            use super::*;
            $(#[test] fn $name() { $launch(Hardware::SimulatedHip, $ranks, &$variables, as_amd($body)) })*
        }
    };
}

fn as_amd(body: impl Fn(&Rank<'_>) + Sync) -> impl Fn(&Rank<'_>) + Sync {
    move |rank| {
        assert_eq!(rank.gpu.context().vendor(), Vendor::Hip);
        body(rank);
    }
}

const TWO_GPUS: (&str, &str) = ("SIMULATED_GPUS", "2");

on_simulated_hip! {
    one_rank: in_processes(1, [], everything);
    three_processes: in_processes(3, [TWO_GPUS], on_route("through peer memory"));
    threads_with_a_gpu_each: in_threads(2, [TWO_GPUS], on_route("through peer memory"));
    every_type_and_operator: in_processes(3, [], collectives::every_type_and_operator);
    fnuz_has_its_own_arithmetic: in_processes(2, [], collectives::fnuz_on_two_ranks);
    four_on_a_ring: in_processes(4, [("SIMULATED_GPUS", "4"), ("SIMULATED_LINKS", "ring")], on_route("ring"));
    two_without_peer_access: in_processes(2, [STAGED], on_route("host memory"));
    two_over_ucx: in_processes(2, [UCX], on_route("staging buffers"));
    a_disagreement_is_named: in_processes(3, [], failures::disagreement);
    a_disagreement_is_named_without_peer_access: in_processes(2, [STAGED], failures::disagreement);
    a_message_of_another_length_is_refused: in_processes(2, [], failures::wrong_length);
    a_death_in_start_up_is_named: in_processes(3, [("NCCL_ALGO", "Ring")], failures::death_in_start_up);
    a_death_ends_kernels: in_processes(2, [], failures::death);
    a_kill_releases_the_others: in_processes(3, [], failures::kill);
    an_abort_ends_kernels: in_processes(3, [], failures::abort);
    a_panic_in_a_proxy_fails_every_rank: in_processes(2, [STAGED], failures::panic_in_a_proxy);
    a_departure_is_named: in_processes(2, [], failures::departure);
    a_late_rank_is_named: in_processes(2, [], failures::lateness);
    failed_calls_are_poisoned: in_processes(3, [], poison::every_call);
    failed_calls_are_poisoned_without_peer_access: in_processes(3, [STAGED], poison::every_call);
    poison_is_never_summed: in_processes(3, [], poison::an_abort_amid_sums);
    bad_arguments_are_refused: in_processes(1, [], failures::bad_arguments);
    exported_memory_is_freed_once_no_peer_maps_it: in_processes(2, [], failures::late_unmapping);
    a_capture_leaves_other_streams_usable: in_processes(2, [], call_beside_a_capture);
    a_capture_outlasts_the_end_of_a_communicator: in_processes(2, [], drop_during_a_capture);
}

mod real {
    use super::*;

    #[test]
    fn a_capture_leaves_other_streams_usable() {
        in_processes(Hardware::Real, 2, &[], call_beside_a_capture);
    }
}

fn ones(on: &Rank<'_>) -> DeviceBuffer<u32> {
    DeviceBuffer::from_slice(&[1; 100], &on.streams[0]).unwrap()
}

/// The stream of the latest call is being captured when another stream makes the next.
fn call_beside_a_capture(on: &Rank<'_>) {
    let ([captured, other], mut buffer) = (&on.streams, ones(on));
    on.on_gpu.all_reduce_in_place(&mut buffer, ReduceOp::Sum, captured).unwrap();
    captured.raw().capture(|| on.on_gpu.all_reduce_in_place(&mut buffer, ReduceOp::Sum, other)).unwrap();
    on.on_gpu.synchronize(other).unwrap();
    assert_eq!(buffer.to_vec(other).unwrap(), [4; 100]);
}

/// A garbage collector may end a communicator that has graphs at any time.
fn drop_during_a_capture(on: &Rank<'_>) {
    let (stream, mut buffer) = (&on.streams[0], ones(on));
    let old = DeviceCommunicator::new(on.comm, &on.gpu).unwrap();
    stream.raw().capture(|| old.all_reduce_in_place(&mut buffer, ReduceOp::Sum, stream)).unwrap();
    let graph = stream.raw().capture(|| {
        drop(old);
        on.on_gpu.all_reduce_in_place(&mut buffer, ReduceOp::Sum, stream)
    });
    // SAFETY: the buffer and the graph's communicator are still there.
    unsafe { graph.unwrap().launch(stream.raw()) }.unwrap();
    assert_eq!(buffer.to_vec(stream).unwrap(), [2; 100]);
}
