//! When the proxy thread sleeps.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allfold_core::{DataType, ReduceOp};
use allfold_gpu_coll::{Kind, OneSided};
use allfold_gpu_runtime::HostMemory;

use crate::collectives::{Case, enqueue};
use crate::messages;
use crate::rank::Rank;

/// The proxy thread's status file. The thread names itself when it first runs, and a listing can miss it while others end.
fn proxy_status() -> PathBuf {
    let listings = (0..1000).flat_map(|_| {
        std::thread::sleep(Duration::from_millis(10));
        std::fs::read_dir("/proc/self/task").unwrap()
    });
    let mut files = listings.flatten().map(|task| task.path().join("status"));
    files.find(|file| std::fs::read_to_string(file).is_ok_and(|it| it.contains("allfold-proxy"))).unwrap()
}

/// How often a thread has blocked.
fn sleeps(status: &Path) -> u64 {
    let status = std::fs::read_to_string(status).unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

/// It does not sleep while a call waits in its stream. It does again once every call has run, whatever graphs hold.
pub(crate) fn only_while_no_call_is_enqueued(on: &Rank<'_>) {
    let proxy = proxy_status();
    let (stream, gate) = (on.streams[0].raw(), HostMemory::new(on.gpu.context(), 4).unwrap());
    for (turn, count) in [(1, 100), (2, 1 << 16)] {
        let case = Case::new(Kind::AllReduce, count, DataType::F32, ReduceOp::Sum, 0);
        let call = case.prepare(on);
        // SAFETY: the gate outlives the wait.
        unsafe { stream.wait_word(gate.address(0), turn) }.unwrap();
        enqueue(on, &call, 0);
        // On a busy machine it also blocks now and then, to move to another CPU.
        let stays_awake = (0..50).any(|_| {
            let before = sleeps(&proxy);
            std::thread::sleep(Duration::from_millis(20));
            sleeps(&proxy) == before
        });
        // SAFETY: the gate is aligned, and the stream only reads it.
        unsafe { gate.at(0).cast::<u32>().write_volatile(turn) };
        case.verify(on, &call);
        assert!(stays_awake);
        let capture = || {
            enqueue(on, &call, 0);
            Ok(())
        };
        stream.capture(capture).unwrap();
    }
    messages::all_at_once(on);
    let peers = (0..on.comm.size()).filter(|&peer| peer != on.comm.rank());
    let calls: Vec<_> = peers
        .flat_map(|peer| [OneSided::Signal { peer, put: None }, OneSided::Wait { peer, signals: 1 }])
        .collect();
    // SAFETY: the stream is the rank's own.
    unsafe {
        on.device().send_signals(&calls, stream.handle()).unwrap();
        on.device().wait_for_signals(&calls, stream.handle()).unwrap();
    }
    on.on_gpu.synchronize(&on.streams[0]).unwrap();
    let (start, before) = (Instant::now(), sleeps(&proxy));
    while sleeps(&proxy) < before + 100 {
        assert!(start.elapsed() < Duration::from_secs(30), "it stays awake");
        std::thread::sleep(Duration::from_millis(10));
    }
}
