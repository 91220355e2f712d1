//! Ranks on a simulated GPU, and the same tests on a real one. Each rank reruns its test in a process.

mod borrowed;
mod collectives;
mod dependent_launch;
mod failures;
mod groups;
mod hierarchy;
mod hip;
mod messages;
mod poison;
mod proxy_sleep;
mod rank;

use allfold_testkit::gpu::Hardware;
use rank::{AS_ADAPTER, Rank, in_processes, in_threads, on_nodes};

fn everything(rank: &Rank<'_>) {
    collectives::every_kind_and_size(rank);
    collectives::in_windows(rank);
    collectives::premultiplied(rank);
    collectives::on_several_streams_and_in_graphs(rank);
    messages::all_at_once(rank);
    messages::through_the_safe_interface(rank);
    borrowed::memory_and_streams(rank);
}

fn on_route(route: &'static str) -> impl Fn(&Rank<'_>) {
    move |rank| {
        let description = rank.device().describe();
        assert!(description.contains(route), "{description}");
        everything(rank);
    }
}

const STAGED: (&str, &str) = ("NCCL_P2P_DISABLE", "1");
const UCX: (&str, &str) = ("ALLFOLD_TRANSPORT", "ucx");
const IPC: (&str, &str) = ("UCX_TLS", "tcp,cuda_copy,cuda_ipc");
/// The stand-in's copies must not queue behind our kernels.
const DIRECT: [(&str, &str); 4] = [UCX, IPC, AS_ADAPTER, ("CUDA_DEVICE_MAX_CONNECTIONS", "32")];
const DIRECT_IN_TURNS: [(&str, &str); 5] = [UCX, IPC, AS_ADAPTER, DIRECT[3], ("SIMULATED_MPS", "0")];
/// UCX would take device memory, but only to copy it through the host.
const INDIRECT: [(&str, &str); 4] = [UCX, IPC, AS_ADAPTER, ("UCX_CUDA_IPC_LAT", "1s")];

macro_rules! on_each_hardware {
    ($($name:ident: $launch:ident($ranks:expr, $variables:expr, $body:expr);)*) => {
        mod simulated {
            use super::*;
            $(#[test] fn $name() { $launch(Hardware::Simulated, $ranks, &$variables, $body) })*
        }
        mod real {
            use super::*;
            $(#[test] fn $name() { $launch(Hardware::Real, $ranks, &$variables, $body) })*
        }
    };
}

on_each_hardware! {
    one_rank: in_processes(1, [], everything);
    two_processes: in_processes(2, [], on_route("through peer memory"));
    three_threads: in_threads(3, [], on_route("through peer memory"));
    three_processes_taking_turns: in_processes(3, [("SIMULATED_MPS", "0")], everything);
    two_shot_from_every_root_of_3: in_processes(3, [], collectives::two_shot_from_every_root);
    two_shot_from_every_root_of_4: in_processes(4, [], collectives::two_shot_from_every_root);
    a_call_waits_for_the_previous_kernel: in_processes(2, [], dependent_launch::after_a_kernel_that_triggers_early);
    a_call_between_nodes_waits_for_the_previous_kernel: on_nodes(&[0, 0, 1], [], dependent_launch::after_a_kernel_that_triggers_early);
    every_type_and_operator_on_2: in_processes(2, [], collectives::every_type_and_operator);
    every_type_and_operator_on_3: in_processes(3, [], collectives::every_type_and_operator);
    every_type_and_operator_on_6: in_threads(6, [], collectives::every_type_and_operator);
    every_type_and_operator_on_9: in_processes(9, [], collectives::every_type_and_operator);
    fnuz_has_its_own_arithmetic: in_processes(2, [], collectives::fnuz_on_two_ranks);
    fnuz_has_its_own_arithmetic_without_peer_access: in_processes(2, [STAGED], collectives::fnuz_on_two_ranks);
    four_on_a_ring: in_processes(4, [("NCCL_ALGO", "Ring"), ("SIMULATED_MPS", "0")], on_route("ring"));
    three_without_peer_access: in_processes(3, [STAGED], on_route("host memory"));
    two_taking_turns_without_peer_access: in_processes(2, [STAGED, ("SIMULATED_MPS", "0")], everything);
    three_over_ucx: in_processes(3, [UCX], on_route("staging buffers"));
    three_hand_ucx_device_memory: in_processes(3, DIRECT, messages::from_device_memory);
    two_taking_turns_hand_ucx_device_memory: in_processes(2, DIRECT_IN_TURNS, messages::from_device_memory);
    messages_in_device_memory_outlast_a_third_rank: in_processes(3, DIRECT, messages::past_a_departure);
    a_ucx_that_would_map_peers_outlasts_a_third_rank: in_processes(3, [UCX, IPC], messages::past_a_departure);
    a_ucx_that_would_copy_gets_host_memory: in_processes(2, INDIRECT, messages::from_host_memory);
    a_ucx_for_cuda_works_over_tcp: in_processes(2, [UCX, ("UCX_TLS", "tcp,cuda_copy")], messages::from_host_memory);
    any_group_completes: in_processes(3, [], groups::many_messages);
    any_group_completes_taking_turns: in_processes(3, [("SIMULATED_MPS", "0")], groups::many_messages);
    any_group_completes_taking_turns_without_peer_access: in_processes(3, [STAGED, ("SIMULATED_MPS", "0")], groups::many_messages);
    any_group_completes_between_nodes: on_nodes(&[0, 0, 1], [], groups::many_messages);
    any_group_completes_in_device_memory: in_processes(3, DIRECT, groups::many_messages);
    peers_that_share_a_fifo_do_not_block_each_other: in_processes(10, [STAGED], groups::peers_that_share_a_fifo);
    a_long_group_compares_lengths: in_processes(2, [STAGED], groups::wrong_length);
    on_2_nodes_of_2: on_nodes(&[0, 0, 1, 1], [], on_route("peer memory within nodes"));
    on_2_nodes_of_4: on_nodes(&[0, 0, 0, 0, 1, 1, 1, 1], [], hierarchy::calls_and_a_kill);
    on_4_nodes_of_2: on_nodes(&[0, 0, 1, 1, 2, 2, 3, 3], [], hierarchy::calls_and_a_kill);
    on_uneven_nodes: on_nodes(&[0, 0, 0, 1, 1, 2], [], hierarchy::calls_and_a_kill);
    on_nodes_with_a_short_last: on_nodes(&[0, 0, 1, 1, 2], [], hierarchy::calls_and_a_kill);
    on_cyclic_nodes: on_nodes(&[0, 1, 2, 0, 1], [], hierarchy::calls_and_a_kill);
    blocks_with_no_work_keep_up: in_processes(8, [UCX, ("SIMULATED_PROCESSORS", "256")], hierarchy::many_short_gathers);
    an_abort_that_cuts_a_call_short_fails_its_peers: on_nodes(&[0, 1], [], hierarchy::released_in_a_call);
    a_group_that_waited_leaves_the_rank_idle: in_processes(2, [STAGED], groups::idle_afterwards);
    every_type_and_operator_between_nodes: on_nodes(&[0, 0, 1], [], hierarchy::every_type_and_operator);
    ten_nodes_sum_in_the_fixed_order: on_nodes(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], [], hierarchy::sums);
    collectives_hand_ucx_device_memory: in_processes(3, DIRECT, hierarchy::from_device_memory);
    a_disagreement_is_named_between_nodes: on_nodes(&[0, 0, 1], [], failures::disagreement);
    a_repeated_call_waits_for_a_late_rank_and_is_compared: on_nodes(&[0, 0, 1, 1], [], hierarchy::repeated_calls);
    the_proxy_sleeps_only_while_no_call_is_enqueued: on_nodes(&[0, 0, 1], [], proxy_sleep::only_while_no_call_is_enqueued);
    a_call_that_only_sends_can_be_closed_at_once: on_nodes(&[0, 1], [], hierarchy::closed_after_a_broadcast);
    an_exit_waits_for_a_rank_that_is_late_for_a_collective: on_nodes(&[0, 1], [], hierarchy::exit_after_broadcasts);
    an_abort_before_the_last_command_fails_its_peers: on_nodes(&[0, 1], [], hierarchy::released_in_a_broadcast);
    a_rank_that_only_sends_runs_ahead: on_nodes(&[0, 1], [], hierarchy::broadcasts_ahead);
    a_repeated_call_takes_no_data_of_another_type: on_nodes(&[0, 1], [], hierarchy::repeated_with_other_operands);
    repeated_calls_that_wait_for_each_other_are_compared: on_nodes(&[0, 1], [], hierarchy::repeated_with_other_roots);
    a_repeated_long_call_is_compared_with_a_short_one: on_nodes(&[0, 1], [], hierarchy::repeated_long_against_short);
    a_rank_that_has_run_far_past_a_long_call_is_named: on_nodes(&[0, 1], [], hierarchy::skipped_far_behind);
    a_short_call_is_not_taken_for_a_long_one: on_nodes(&[0, 1], [], hierarchy::short_against_long);
    failed_calls_are_poisoned_between_nodes: on_nodes(&[0, 0, 1], [], poison::every_call);
    poison_is_never_summed_between_nodes: on_nodes(&[0, 0, 1], [], poison::an_abort_amid_sums);
    a_disagreement_is_named: in_processes(3, [], failures::disagreement);
    a_disagreement_is_named_without_peer_access: in_processes(2, [STAGED], failures::disagreement);
    a_message_of_another_length_is_refused: in_processes(2, [], failures::wrong_length);
    a_message_of_another_length_is_refused_without_peer_access: in_processes(2, [STAGED], failures::wrong_length);
    a_message_of_another_length_is_refused_in_device_memory: in_processes(2, DIRECT, failures::wrong_length);
    a_death_ends_messages_in_device_memory: in_processes(3, DIRECT, failures::death_amid_messages);
    a_death_in_start_up_is_named: in_processes(3, [("NCCL_ALGO", "Ring")], failures::death_in_start_up);
    a_death_ends_kernels: in_processes(2, [], failures::death);
    a_death_ends_stream_waits: in_processes(2, [("SIMULATED_MPS", "0")], failures::death);
    a_kill_releases_ranks_taking_turns: in_processes(3, [("SIMULATED_MPS", "0")], failures::kill);
    an_abort_ends_kernels: in_processes(3, [], failures::abort);
    an_abort_ends_stream_waits: in_processes(3, [("SIMULATED_MPS", "0")], failures::abort);
    a_panic_in_a_watchdog_fails_every_rank: in_processes(2, [], failures::panic_in_a_watchdog);
    a_panic_in_a_proxy_fails_every_rank: in_processes(2, [STAGED], failures::panic_in_a_proxy);
    a_departure_is_named: in_processes(2, [("SIMULATED_MPS", "0")], failures::departure);
    a_late_rank_is_named: in_processes(2, [], failures::lateness);
    failed_calls_are_poisoned: in_processes(3, [], poison::every_call);
    failed_calls_are_poisoned_in_windows: in_processes(3, [], poison::every_call_in_windows);
    failed_calls_are_poisoned_on_a_ring: in_processes(3, [("NCCL_ALGO", "Ring")], poison::every_call);
    failed_calls_are_poisoned_without_peer_access: in_processes(3, [STAGED], poison::every_call);
    failed_calls_are_poisoned_when_taking_turns: in_processes(3, [("SIMULATED_MPS", "0")], poison::every_call_in_windows);
    a_late_peer_keeps_out_of_a_failed_calls_window: in_processes(2, [], poison::a_late_peer_in_windows);
    poison_is_never_summed: in_processes(3, [], poison::an_abort_amid_sums);
    poison_is_never_summed_in_windows: in_processes(3, [], poison::an_abort_amid_sums_in_windows);
    poison_is_never_summed_without_peer_access: in_processes(3, [STAGED], poison::an_abort_amid_sums);
    bad_arguments_are_refused: in_processes(1, [], failures::bad_arguments);
}

#[test]
fn gpus_that_reach_only_their_neighbours_form_a_ring() {
    in_processes(
        Hardware::Simulated,
        5,
        &[("SIMULATED_GPUS", "5"), ("SIMULATED_LINKS", "ring")],
        on_route("ring"),
    );
}

#[test]
fn a_rank_that_cannot_start_is_named() {
    in_processes(Hardware::Simulated, 2, &[STAGED], failures::shortage_in_start_up);
}

#[test]
fn exported_memory_is_freed_once_no_peer_maps_it() {
    in_processes(Hardware::Simulated, 2, &[], failures::late_unmapping);
}

#[test]
fn a_process_that_was_never_given_its_error_exits_with_status_1() {
    let Some(statuses) =
        rank::statuses(Hardware::Simulated, 2, |on| poison::a_sum_that_is_not_checked(on, false))
    else {
        return;
    };
    assert_eq!(statuses, [Some(1), Some(0)]);
}

#[test]
fn an_error_of_the_host_communicator_counts_as_given() {
    in_processes(Hardware::Simulated, 2, &[], |on| poison::a_sum_that_is_not_checked(on, true));
}

#[test]
fn threads_with_a_gpu_each() {
    in_threads(Hardware::Simulated, 2, &[("SIMULATED_GPUS", "2")], on_route("through peer memory"));
}

#[test]
fn each_rank_is_late_in_turn_on_4_nodes_of_2() {
    on_nodes(Hardware::Simulated, &[0, 0, 1, 1, 2, 2, 3, 3], &[], hierarchy::repeated_calls);
}

#[test]
fn ranks_that_forward_a_broadcast_can_close_before_late_ones() {
    on_nodes(Hardware::Simulated, &[0, 0, 1, 1, 2, 2, 3, 3], &[], hierarchy::closed_after_a_broadcast);
}
