//! What every transport must do for windows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

use allfold_bootstrap::all_gather_result;
use allfold_transport::{AmoOp, Atomic, Net, RecvBuffer, RmaOp, Window};

use crate::{RANKS, Rank, has_adapter, lengths, pattern};

/// The offsets of two words, and of data. The longer data crosses from one registered region to the next.
const COUNTER: usize = 0;
const FLAG: usize = 8;
const DATA: usize = (16 << 20) - 200_003;

fn word(window: &Window, offset: usize) -> u64 {
    // SAFETY: the word is aligned, and this rank only reads it atomically.
    unsafe { AtomicU64::from_ptr(window.own().add(offset).cast()) }.load(Acquire)
}

fn own_data(window: &Window, len: usize) -> Vec<u8> {
    // SAFETY: the bytes are in the window, and no rank is writing them.
    unsafe { std::slice::from_raw_parts(window.own().add(DATA), len) }.to_vec()
}

impl Rank<'_> {
    fn net(&self) -> Option<Arc<Net>> {
        self.channels.net().cloned()
    }

    /// Returns when all of `access` has been started. Its own memory must last until the next `quiet`.
    fn start(&mut self, window: &Window, rank: usize, offset: usize, access: RmaOp) {
        // SAFETY: every access here is within the window, and its own memory lasts long enough.
        unsafe {
            if let Some(place) = window.local(rank).map(|start| start.add(offset)) {
                return match access {
                    RmaOp::Put { from, len, .. } => allfold_transport::copy_untorn(from, place, len),
                    RmaOp::Get(RecvBuffer { data, len }) => place.copy_to(data, len),
                    RmaOp::Atomic { atomic, old: Some(old) } => old.cast::<u64>().write(atomic.apply(place)),
                    RmaOp::Atomic { atomic, old: None } => _ = atomic.apply(place),
                };
            }
            let mut done = 0;
            self.until(|_| {
                let (rest, whole) = match access {
                    RmaOp::Put { from, len, zero_copy } => {
                        (RmaOp::Put { from: from.add(done), len: len - done, zero_copy }, len)
                    }
                    RmaOp::Get(RecvBuffer { data, len }) => {
                        (RmaOp::Get(RecvBuffer { data: data.add(done), len: len - done }), len)
                    }
                    RmaOp::Atomic { .. } => (access, 8),
                };
                let Some((covered, _)) = window.start(rank, offset + done, rest) else { return false };
                done += covered;
                done == whole
            });
        }
    }

    fn put(&mut self, window: &Window, offset: usize, data: &[u8], zero_copy: bool) {
        self.start(window, self.next, offset, RmaOp::Put { from: data.as_ptr(), len: data.len(), zero_copy });
    }

    fn get(&mut self, window: &Window, offset: usize, len: usize) -> Vec<u8> {
        let mut got = vec![0; len];
        self.start(window, self.next, offset, RmaOp::Get(RecvBuffer { data: got.as_mut_ptr(), len }));
        self.quiet(window);
        got
    }

    fn set_flag(&mut self, window: &Window, value: u64) {
        self.start(
            window,
            self.next,
            FLAG,
            RmaOp::Atomic { atomic: Atomic::of(AmoOp::Swap, value, 0), old: None },
        );
    }

    fn update_counter(&mut self, window: &Window, update: AmoOp, operand: u64) -> u64 {
        let mut old = 0u64;
        let access =
            RmaOp::Atomic { atomic: Atomic::of(update, operand, 0), old: Some((&raw mut old).cast()) };
        self.start(window, 0, COUNTER, access);
        self.quiet(window);
        old
    }

    fn fence(&self) {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        if let Some(net) = self.net() {
            net.fence();
        }
    }

    fn quiet(&mut self, window: &Window) {
        let Some(net) = self.net() else { return };
        for (rank, needs_get) in net.start_flushes() {
            if needs_get {
                self.start(
                    window,
                    rank,
                    0,
                    RmaOp::Get(RecvBuffer { data: std::ptr::dangling_mut(), len: 0 }),
                );
            }
            let mark = net.mark(rank);
            self.until(|_| net.has_completed(rank, mark) && net.has_read_sources(rank));
        }
    }

    pub(crate) fn one_sided_access(&mut self) {
        let window = &Window::new(self.job, self.channels.net(), 22 << 20).unwrap();
        self.flushed_puts_are_at_their_target(window);
        if has_adapter() {
            self.an_adapter_serves_a_stopped_rank(window);
        }
        self.puts_arrive_in_pages_that_were_discarded(window);
        self.atomics_and_fences_keep_order(window);
        self.atomics_are_atomic_against_a_rank_that_computes(window);
    }

    fn flushed_puts_are_at_their_target(&mut self, window: &Window) {
        for (len, zero_copy) in lengths() {
            let data = pattern(len + usize::from(zero_copy), len);
            self.put(window, DATA, &data, zero_copy);
            self.quiet(window);
            self.meet();
            assert!(own_data(window, len) == data && self.get(window, DATA, len) == data, "{len} bytes");
            self.meet();
        }
    }

    fn an_adapter_serves_a_stopped_rank(&mut self, window: &Window) {
        let processes: Vec<u32> = all_gather_result(self.job, Ok(std::process::id())).unwrap();
        // SAFETY: the process is a rank of this test, and waits for this one.
        let signal = |signal| assert_eq!(unsafe { libc::kill(processes[1] as i32, signal) }, 0);
        let is_stopped =
            || std::fs::read_to_string(format!("/proc/{}/stat", processes[1])).unwrap().contains(") T");
        if self.own == 0 {
            signal(libc::SIGSTOP);
            self.until(|_| is_stopped());
            for (len, zero_copy) in [(4, false), (70_000, false), (300_000, true)] {
                let data = pattern(len + 1, len);
                self.put(window, DATA, &data, zero_copy);
                self.quiet(window);
                assert!(self.get(window, DATA, len) == data, "{len} bytes");
            }
            signal(libc::SIGCONT);
        }
        self.meet();
    }

    /// An adapter would go on writing to the old pages.
    fn puts_arrive_in_pages_that_were_discarded(&mut self, window: &Window) {
        // SAFETY: nothing needs the contents.
        if unsafe { window.discard(2 << 20..20 << 20) } {
            assert!(own_data(window, 300_000) == [0; 300_000]);
        }
        self.meet();
        self.put(window, DATA, &pattern(9, 300_000), false);
        self.quiet(window);
        self.meet();
        assert!(own_data(window, 300_000) == pattern(9, 300_000));
        self.meet();
    }

    fn atomics_and_fences_keep_order(&mut self, window: &Window) {
        for round in 0..24 {
            let len = [40, 9000, 70_000][round / 4 % 3];
            let (old, data, flag) =
                (pattern(round + 100, [70_000, 40][round / 12]), pattern(round, len), round as u64 + 1);
            self.put(window, DATA, &old, true);
            self.fence();
            self.put(window, DATA, &data, true);
            match round % 4 {
                0 => self.set_flag(window, flag),
                1 => {
                    self.fence();
                    self.put(window, FLAG, &flag.to_ne_bytes(), false);
                }
                2 => {
                    self.set_flag(window, 0);
                    self.fence();
                    self.put(window, FLAG, &flag.to_ne_bytes(), false);
                }
                _ => {
                    self.fence();
                    assert!(self.get(window, DATA, len) == data, "round {round}");
                    self.set_flag(window, flag);
                }
            }
            self.until(|_| word(window, FLAG) == flag);
            assert!(own_data(window, len) == data, "round {round}");
            self.quiet(window);
            self.meet();
            assert!(word(window, FLAG) == flag && own_data(window, len) == data, "round {round}");
            self.meet();
        }
    }

    /// Rank 0 adds with its own CPU and drives nothing, while the others add through the transport.
    fn atomics_are_atomic_against_a_rank_that_computes(&mut self, window: &Window) {
        let olds: Vec<u64> = (0..300).map(|_| self.update_counter(window, AmoOp::Add, 1)).collect();
        assert!(olds.is_sorted_by(|a, b| a < b));
        while self.own == 0 && word(window, COUNTER) < 300 * RANKS as u64 {
            std::thread::yield_now();
        }
        self.meet();
        assert_eq!(self.update_counter(window, AmoOp::Load, 0), 300 * RANKS as u64);
    }
}
