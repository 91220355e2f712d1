//! Ranks that disagree, leave, are late or abort: on shared memory, and again over UCX.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Barrier, Mutex};

use allfold_coll::{Communicator, UniqueId, raw, with_threads};
use allfold_core::{DataType, Error, ErrorKind, ReduceOp, Result};
use allfold_engine::{Operation, Signature};
use allfold_testkit::have_ucx;
use allfold_testkit::jobs::{self, Outputs, on_each_transport};

const SUM: ReduceOp = ReduceOp::Sum;

/// Every rank's error. None leaves before all have theirs.
fn errors(ranks: usize, body: impl Fn(&Communicator) -> Result<()> + Sync) -> Vec<Error> {
    let all_failed = Barrier::new(ranks);
    let results = with_threads(ranks, |comm| (body(&comm), all_failed.wait()).0);
    results.unwrap().into_iter().map(Result::unwrap_err).collect()
}

#[track_caller]
fn assert_all(errors: &[Error], kind: ErrorKind, words: &[&str]) {
    let fits =
        |error: &Error| error.kind() == kind && words.iter().all(|word| error.to_string().contains(word));
    assert!(errors.iter().all(fits), "{errors:#?}");
}

/// Makes no call, for at most a minute.
fn await_failure(comm: &Communicator) -> Result<()> {
    (0..6000).try_for_each(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        raw::health(comm).check()
    })
}

#[test]
fn a_disagreement_names_the_call_the_field_and_both_values() {
    type Call = fn(&Communicator) -> Result<()>;
    let usual: Call = |comm| comm.all_reduce_in_place(&mut [1f32; 4], SUM);
    let cases: [(Call, Call, [&str; 3]); 7] = [
        (usual, |comm| comm.all_reduce_in_place(&mut [1f32; 5], SUM), ["count", "has 4", "rank 2 has 5"]),
        // So far apart that the algorithms differ.
        (
            usual,
            |comm| comm.all_reduce_in_place(&mut vec![1f32; 3_000_000], SUM),
            ["count", "has 4", "rank 2 has 3000000"],
        ),
        (usual, |comm| comm.all_reduce_in_place(&mut [1u32; 4], SUM), ["type", "has f32", "rank 2 has u32"]),
        (
            usual,
            |comm| comm.all_reduce_in_place(&mut [1f32; 4], ReduceOp::Max),
            ["operator", "has sum", "rank 2 has max"],
        ),
        (usual, |comm| comm.barrier(), ["operation", "has all-reduce", "rank 2 has barrier"]),
        // Both roots only send, and in the next case nobody does.
        (
            |comm| comm.broadcast(&mut [1u8], 0),
            |comm| comm.broadcast(&mut [1u8], 2),
            ["root", "has 0", "rank 2 has 2"],
        ),
        (
            |comm| comm.broadcast(&mut [1u8], 2),
            |comm| comm.broadcast(&mut [1u8], 1),
            ["root", "has 2", "rank 2 has 1"],
        ),
    ];
    on_each_transport(&[], |_| {
        // Twelve ranks of a node use its exchange buffers.
        for ((most, odd, [field, theirs, its]), ranks) in
            cases.into_iter().flat_map(|case| [(case, 5), (case, 12)])
        {
            let errors = errors(ranks, |comm| {
                comm.barrier()?;
                if comm.rank() == 2 { odd(comm) } else { most(comm) }?;
                comm.barrier()
            });
            assert_all(&errors, ErrorKind::Mismatch, &[&format!("on the {field} of call 2"), theirs, its]);
        }
        let errors = errors(2, |comm| {
            if comm.rank() == 0 { comm.send(&[1u8; 3], 1) } else { comm.recv(&mut [0u8; 4], 0) }?;
            comm.barrier()
        });
        assert_all(
            &errors,
            ErrorKind::Mismatch,
            &["count of a message from rank 0 to rank 1: rank 0 has 3, rank 1 has 4"],
        );
    });
}

/// Rank 1 waits for a broadcast from rank 2, which makes calls that do not involve it until its history has lost the first.
#[test]
fn a_rank_that_has_run_far_past_a_disagreement_is_named() {
    on_each_transport(&[], |_| {
        let has_run_ahead = Barrier::new(2);
        let errors = errors(3, |comm| {
            if comm.rank() == 1 {
                has_run_ahead.wait();
                return comm.broadcast(&mut [0u8], 2);
            }
            let signature = Signature {
                operation: Operation::Gather,
                count: 1,
                data_type: DataType::U8,
                op: SUM,
                root: 0,
            };
            for _ in 0..100 {
                raw::engine(comm).record_call(&signature);
            }
            if comm.rank() == 2 {
                has_run_ahead.wait();
            }
            await_failure(comm)
        });
        assert_all(&errors, ErrorKind::Mismatch, &["rank 1 and rank 2", "call 1", "too long ago"]);
    });
}

#[test]
fn a_rank_that_leaves_a_full_node_is_named() {
    let results = with_threads(12, |comm| {
        comm.barrier()?;
        if comm.rank() == 7 { Ok(()) } else { comm.all_reduce_in_place(&mut [1f32; 4000], SUM) }
    });
    let errors: Vec<Error> = results.unwrap().into_iter().filter_map(Result::err).collect();
    assert_eq!(errors.len(), 11);
    assert_all(&errors, ErrorKind::PeerLost, &["rank 7", "left"]);
}

#[test]
fn ranks_that_each_broadcast_as_root_are_told_when_they_close() {
    on_each_transport(&[], |_| {
        let closed =
            with_threads(3, |comm| comm.broadcast(&mut [1u8], comm.rank()).and_then(|()| comm.close()));
        let errors: Vec<Error> = closed.unwrap().into_iter().map(Result::unwrap_err).collect();
        assert_all(&errors, ErrorKind::Mismatch, &["on the root of call 1 (broadcast)"]);

        let closed = with_threads(3, |comm| comm.broadcast(&mut [1u8], 1).and_then(|()| comm.close()));
        assert_eq!(closed.unwrap(), [Ok(()), Ok(()), Ok(())]);
    });
}

#[test]
fn or_by_a_warning_if_they_only_drop_the_communicator() {
    if jobs::role().is_some() {
        with_threads(2, |comm| comm.broadcast(&mut [1u8], comm.rank()).unwrap()).unwrap();
        return;
    }
    for transport in ["auto"].into_iter().chain(have_ucx().then_some("ucx")) {
        let ended = Outputs::of(jobs::copy("ranks").env("ALLFOLD_TRANSPORT", transport));
        let warning = "root of call 1 (broadcast): rank 0 has 0, rank 1 has 1";
        assert!(ended.status == Some(0) && ended.stderr.contains(warning), "{ended:?}");
    }
}

#[test]
fn a_split_is_one_call_and_has_its_own_name() {
    let errors = errors(2, |comm| {
        comm.split(Some(0), 0)?;
        if comm.rank() == 0 { comm.barrier() } else { comm.split(Some(0), 0).map(drop) }
    });
    assert_all(&errors, ErrorKind::Mismatch, &["operation of call 2: rank 0 has barrier, rank 1 has split"]);
}

/// Runs the current test again as rank 1 of 2, unless this is that copy. Returns rank 0's outcome.
fn with_a_second_process(variables: &[(&str, &str)], as_rank_1: fn(Result<Communicator>)) -> Result<()> {
    if let Some(id) = jobs::role() {
        let id = UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap();
        as_rank_1(Communicator::join(&id, 1, 2));
        std::process::exit(0);
    }
    let id = UniqueId::new().unwrap();
    let mut second = jobs::copy(&hex::encode(id.to_bytes()));
    let mut second = second.envs(variables.iter().copied()).stdout(Stdio::null()).spawn().unwrap();
    let outcome =
        Communicator::join(&id, 0, 2).and_then(|comm| comm.barrier().and_then(|()| await_failure(&comm)));
    second.kill().and_then(|()| second.wait()).unwrap();
    outcome
}

#[test]
fn a_rank_that_calls_exec_is_named() {
    let outcome = with_a_second_process(&[], |comm| {
        comm.as_ref().unwrap().barrier().unwrap();
        panic!("{}", Command::new("sleep").arg("100").exec())
    });
    assert_all(
        &[outcome.unwrap_err()],
        ErrorKind::PeerLost,
        &["rank 1 on ", "called exec, and now runs", "sleep"],
    );
}

#[test]
fn a_rank_that_refuses_a_setting_is_named_with_it() {
    let outcome = with_a_second_process(&[("ALLFOLD_TIMEOUT", "soon")], |comm| drop(comm.unwrap_err()));
    assert_all(&[outcome.unwrap_err()], ErrorKind::InvalidArgument, &["rank 1: ALLFOLD_TIMEOUT is \"soon\""]);
}

#[test]
fn a_panic_on_the_helper_thread_fails_the_communicator_and_spares_later_ones() {
    on_each_transport(&[], |_| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        let _watch = allfold_bootstrap::watch(&reader, || panic!("on purpose")).unwrap();
        let trigger = Mutex::new(&mut writer);
        let failed = errors(2, |comm| {
            comm.barrier()?;
            trigger.lock().unwrap().write_all(b"x").unwrap();
            await_failure(comm)
        });
        assert_all(&failed, ErrorKind::Internal, &["had a panic in its helper thread: on purpose"]);
        // Between nodes, only the helper thread hears of an abort.
        let aborted = errors(2, |comm| {
            comm.barrier()?;
            if comm.rank() == 1 {
                comm.abort();
            }
            await_failure(comm)
        });
        assert_all(&aborted, ErrorKind::Aborted, &["rank 1 on "]);
    });
}

#[test]
fn a_rank_that_leaves_is_named() {
    on_each_transport(&[], |_| {
        let stayers = Barrier::new(3);
        let results = with_threads(4, |comm| {
            (comm.rank() != 3).then(|| (comm.barrier().unwrap_err(), stayers.wait()).0)
        });
        let errors: Vec<Error> = results.unwrap().into_iter().flatten().collect();
        assert_all(&errors, ErrorKind::PeerLost, &["rank 3 on ", "left while", "call 1 (barrier)"]);
    });
}

#[test]
fn a_rank_that_skips_a_call_or_never_starts_is_named_at_the_timeout() {
    on_each_transport(&[("ALLFOLD_TIMEOUT", "3")], |_| {
        // Rank 0 waits for rank 1, which is not to blame.
        let errors = errors(3, |comm| match comm.rank() {
            2 => await_failure(comm),
            rank => comm.recv(&mut [0u8], rank + 1),
        });
        assert_all(&errors, ErrorKind::Timeout, &["has waited 3 s for rank 2 in a receive of 1 u8"]);
        let alone = Communicator::join(&UniqueId::new().unwrap(), 1, 3).unwrap_err();
        assert_all(&[alone], ErrorKind::Timeout, &["rank 0, rank 2", "ALLFOLD_TIMEOUT"]);
    });
}

#[test]
fn an_abort_from_another_thread_ends_every_wait_and_the_rest_can_shrink() {
    on_each_transport(&[], |_| {
        let formed = Barrier::new(4);
        with_threads(4, |comm| {
            formed.wait();
            let error = std::thread::scope(|scope| {
                (comm.rank() == 1).then(|| scope.spawn(|| comm.abort()));
                comm.recv(&mut vec![0u8; 1 << 20], (comm.rank() + 1) % 4).unwrap_err()
            });
            assert_all(&[error, comm.barrier().unwrap_err()], ErrorKind::Aborted, &["rank 1 on "]);
            if comm.rank() != 1 {
                let mut total = [comm.rank() as u32];
                comm.shrink(&[1]).unwrap().all_reduce_in_place(&mut total, SUM).unwrap();
                assert_eq!(total, [5]);
            }
        })
        .unwrap();
    });
}

#[test]
fn a_late_rank_is_named_through_one_that_waits_in_an_inner_communicator() {
    on_each_transport(&[("ALLFOLD_TIMEOUT", "3")], |_| {
        let errors = errors(3, |comm| {
            let inner = raw::split(comm, (comm.rank() > 0).then_some(0))?;
            match (comm.rank(), inner) {
                (1, Some(inner)) => inner.recv(&mut [0u8], 1),
                (2, _) => await_failure(comm),
                _ => comm.recv(&mut [0u8], 1),
            }
        });
        assert_all(&errors, ErrorKind::Timeout, &["has waited 3 s for rank 2 in"]);
    });
}

#[test]
fn an_abort_reaches_a_rank_whose_neighbours_have_all_left() {
    on_each_transport(&[], |_| {
        let (four_have_gone, both_know) = (Barrier::new(6), Barrier::new(2));
        with_threads(6, |comm| {
            let comm = Some(comm).filter(|comm| comm.rank() % 3 == 0);
            four_have_gone.wait();
            let Some(comm) = comm else { return };
            (comm.rank() == 3).then(|| comm.abort());
            let error = (comm.recv(&mut [0u8], 3 - comm.rank()).unwrap_err(), both_know.wait()).0;
            assert_all(&[error], ErrorKind::Aborted, &["rank 3 on "]);
        })
        .unwrap();
    });
}

#[test]
fn a_rank_that_exits_in_the_middle_of_a_send_is_named() {
    let join = |id, rank| Communicator::join(&id, rank, 2).unwrap();
    if let Some(id) = jobs::role() {
        let comm = join(UniqueId::from_bytes(&hex::decode(id).unwrap().try_into().unwrap()).unwrap(), 1);
        let message = vec![1u8; 8 << 20];
        let _: Result<()> = comm.scope(|scope| scope.send(&message, 0).map(|_| std::process::exit(0)));
    }
    let id = UniqueId::new().unwrap();
    let mut sender = jobs::copy(&hex::encode(id.to_bytes())).stdout(Stdio::null()).spawn().unwrap();
    let comm = join(id, 0);
    assert!(sender.wait().unwrap().success());
    let error = comm.recv(&mut vec![0u8; 8 << 20], 1).unwrap_err();
    assert_all(&[error], ErrorKind::PeerLost, &["rank 1 on ", "left while"]);
}

#[test]
fn a_second_loss_is_named_by_its_old_number_and_the_rest_shrink_again() {
    let two_have_gone = Barrier::new(5);
    with_threads(5, |comm| {
        let comm = Some(comm).filter(|comm| ![0, 3].contains(&comm.rank()));
        two_have_gone.wait();
        let Some(comm) = comm else { return };
        let error = comm.shrink(&[0]).unwrap_err();
        assert_eq!(error.rank(), Some(3));
        assert_all(&[error], ErrorKind::PeerLost, &["rank 3 on "]);
        assert_eq!(comm.shrink(&[0, 3]).unwrap().size(), 3);
    })
    .unwrap();
}

#[test]
fn callers_that_disagree_at_start_up_are_told() {
    for (places, words) in [([(0, 2), (1, 3)], "counts 3"), ([(1, 2), (1, 2)], "both joined as rank 1")] {
        let id = &UniqueId::new().unwrap();
        let errors = std::thread::scope(|scope| {
            places
                .map(|(rank, size)| scope.spawn(move || Communicator::join(id, rank, size).unwrap_err()))
                .map(|thread| thread.join().unwrap())
        });
        assert!(errors.iter().all(|error| error.to_string().contains(words)), "{errors:?}");
    }
}
