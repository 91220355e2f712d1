//! What a binding to another language needs: handles that own what they use, and buffers typed at run time.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use allfold::{
    Buffer, Config, DataType, ErrorKind, Heap, ReduceOp, UniqueId, with_interrupt_check, with_threads,
};

#[test]
fn handles_outlive_those_that_they_were_made_from() {
    let made = with_threads(3, |comm| {
        let word = Heap::new(&comm).unwrap().allocate::<u32>(1).unwrap();
        let request = comm.non_blocking().all_gather(vec![comm.rank() as u16].into(), vec![9u16; 3].into());
        (word, request.unwrap())
    });
    let (words, requests): (Vec<_>, Vec<_>) = made.unwrap().into_iter().unzip();
    for request in requests {
        assert_eq!(request.wait().unwrap().as_slice::<u16>().unwrap(), [0, 1, 2]);
    }
    words[0].store(2, 0, 7).unwrap();
    assert_eq!(words[2].load(2, 0), Ok(7));
}

#[test]
fn buffers_that_do_not_suit_a_call_are_refused_and_leave_it_usable() {
    with_threads(2, |comm| {
        let mut memory = [1.0f32; 8];
        let start: *mut u8 = memory.as_mut_ptr().cast();
        // SAFETY: `memory` outlives the buffers, and only the calls use it.
        let [mut read_only, mut first, mut overlapping, mut second, mut integers] = unsafe {
            [
                Buffer::read_only(start, 4, DataType::F32, ()),
                Buffer::writable(start, 4, DataType::F32, ()),
                Buffer::writable(start.add(12), 4, DataType::F32, ()),
                Buffer::writable(start.add(16), 4, DataType::F32, ()),
                Buffer::writable(start.add(16), 4, DataType::I32, ()),
            ]
        };
        let (calls, sum) = (comm.blocking(), ReduceOp::Sum);
        for (outcome, words) in [
            (calls.all_reduce_in_place(&mut read_only, sum), "read-only"),
            (calls.all_reduce(&first, &mut overlapping, sum), "overlap"),
            (
                calls.all_reduce(&first, &mut integers, sum),
                "has f32 elements, but the receive buffer has i32",
            ),
            (calls.all_gather(&second, &mut first), "has 4 elements, but needs 8"),
            (first.as_slice::<u32>().map(drop), "has f32 elements, not u32"),
        ] {
            let error = outcome.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words),
                "{error}"
            );
        }
        calls.all_reduce(&read_only, &mut second, sum).unwrap();
        assert_eq!(second.as_slice::<f32>().unwrap(), [2.0; 4]);
    })
    .unwrap();
}

#[test]
fn a_request_keeps_the_owner_of_its_memory_until_the_call_is_over() {
    with_threads(2, |comm| {
        let memory = Arc::new(vec![comm.rank() as u8; 4 << 20]);
        // SAFETY: the buffer has a share in the vector, which nothing writes.
        let buffer =
            unsafe { Buffer::read_only(memory.as_ptr(), memory.len(), DataType::U8, memory.clone()) };
        let send = comm.non_blocking().send(buffer, 1 - comm.rank()).unwrap();
        assert_eq!(Arc::strong_count(&memory), 2);
        let mut theirs = vec![9u8; memory.len()];
        comm.recv(&mut theirs, 1 - comm.rank()).unwrap();
        assert!(send.wait().unwrap().is_empty() && theirs.iter().all(|&byte| byte == 1 - comm.rank() as u8));
        assert_eq!(Arc::strong_count(&memory), 1);
    })
    .unwrap();
}

#[test]
fn a_configuration_overrides_the_environment() {
    let alone = |config: Config| config.join(&[UniqueId::new().unwrap()], 0, 2).unwrap_err().kind();
    assert_eq!(alone(Config::from_env().timeout(Some(Duration::from_millis(100)))), ErrorKind::Timeout);
    assert_eq!(alone(Config::from_env().cancel_flag(Arc::new(AtomicBool::new(true)))), ErrorKind::Aborted);
    assert_eq!(alone(Config::from_env().interfaces("=none-such")), ErrorKind::InvalidArgument);
}

#[test]
fn repeated_per_rank_counts_get_their_own_schedules() {
    with_threads(3, |comm| {
        for counts in [[1, 2, 3], [3, 2, 1], [1, 2, 3], [3, 2, 1], [1, 2, 3], [2, 2, 2]] {
            let (own, mut all) = (vec![comm.rank() as u8; counts[comm.rank()]], [9; 6]);
            comm.all_gather_v(&own, &mut all, &counts).unwrap();
            let expected: Vec<u8> = (0..3).flat_map(|rank| vec![rank as u8; counts[rank]]).collect();
            assert_eq!(all[..], expected);

            let mut received = vec![9; 3 * own.len()];
            comm.all_to_all_v(&expected, &counts, &mut received, &[own.len(); 3]).unwrap();
            assert!(received.iter().all(|&byte| byte == comm.rank() as u8));
        }
    })
    .unwrap();
}

#[test]
fn an_interrupt_ends_a_wait_and_names_its_rank_to_the_others() {
    let errors = with_threads(2, |comm| {
        let (peer, mut word) = (1 - comm.rank(), [0u8]);
        if comm.rank() == 0 {
            comm.send(&word, peer).and_then(|()| comm.recv(&mut word, peer)).unwrap_err()
        } else {
            comm.recv(&mut word, peer).unwrap();
            with_interrupt_check(|| true, || comm.recv(&mut word, peer)).unwrap_err()
        }
    });
    for error in errors.unwrap() {
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Aborted, Some(1)), "{error}");
    }
}
