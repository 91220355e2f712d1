//! The host's side of `kernels/layout.h`: the constants that kernels are compiled with, the memory
//! that both sides use, and the kernels' arguments. The compiler of the kernels checks that they agree.

use std::cell::UnsafeCell;
use std::fmt::Write;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use allfold_core::{DataType, ReduceOp};
use bytemuck::{Pod, Zeroable};

use crate::plan::Protocol;

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub(crate) const $name: usize = $value;)*
        const CONSTANTS: &[(&str, usize)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    /// The most ranks that share device memory.
    MAX_RANKS = 16;
    /// Stands for all ranks, where a call has no root.
    EVERYONE = MAX_RANKS;
    /// Stands for the proxy thread, where a wait names a rank.
    PROXY = MAX_RANKS;
    /// The most blocks in a launch. They fill NVLink, and their memory stays under 48 MiB.
    MOST_BLOCKS = 32;
    /// The most LL data that one block receives, from all ranks together.
    LL_BYTES = 16 << 10;
    /// A block's slots for one step.
    STEP_BYTES = 384 << 10;
    /// A block's slots for sends from all ranks.
    FIFO_BYTES = 512 << 10;
    /// The most sends and receives in the arguments of the transfer kernel.
    MAX_TRANSFERS = 32;
    /// How many of a longer list one launch stores. Arguments are limited to 4 KiB.
    LIST_PART = 120;
    /// The most LL calls that share a launch.
    GROUP_CALLS = 40;
    /// In place of an index in a list: no transfer follows, or the proxy thread will say which does.
    END_OF_LIST = u32::MAX as usize;
    UNASSIGNED = END_OF_LIST - 1;
    /// How many sends, and as many receives, the proxy thread can serve at once.
    PROXY_FIFOS = 8;
    PROXY_SLOT_BYTES = 256 << 10;
    /// The bytes of a put in one slot.
    PUT_CHUNK_BYTES = PROXY_SLOT_BYTES - size_of::<PutHeader>();
    FIFOS = 2 * MAX_RANKS + 2 * PROXY_FIFOS;
    /// The most blocks that copy to and from host memory: enough to fill PCIe.
    STAGED_BLOCKS = 8;
    STAGED_BYTES = 2 << 20;
    /// The commands that a block of the worker kernel can have queued. It is a power of two.
    QUEUE_DEPTH = 32;
    /// The most sources and targets of a command. With its other two words, they fill three cache lines.
    COMMAND_ADDRESSES = 22;
    /// The words of a command that the kernel polls. Most commands need no more.
    POLLED_WORDS = 8;
    /// Where a polled word has the low 8 bits of its command's number.
    TAG_SHIFT = 56;
    OPCODE_COPY = 0;
    OPCODE_REDUCE = 1;
    OPCODE_FINISH = 2;
    /// The size of `ChannelState`, whose fields only kernels use.
    CHANNEL_BYTES = 3 * 1024 + 4 * LL_BYTES + 2 * STEP_BYTES + FIFO_BYTES;
}

pub(crate) type Flag128 = [u64; 2];

#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub(crate) struct Aligned<T>(pub T);

/// A step flag: 96 bits of signature and a 16-bit step number. Each half carries the step, so each shows that
/// it has arrived.
#[repr(C, align(16))]
pub(crate) struct Flag([AtomicU64; 2]);

impl Flag {
    /// The signature, if the flag has been raised for `step`. Acquires the kernels' `release`.
    pub(crate) fn raised(&self, step: u32) -> Option<Flag128> {
        let halves = self.0.each_ref().map(|half| half.load(Acquire));
        halves.iter().all(|&half| half as u16 == step as u16).then(|| halves.map(|half| half & !0xffff))
    }

    /// Acquired by the kernels' `load_acquire`.
    pub(crate) fn raise(&self, signature: Flag128, step: u32) {
        for (word, half) in self.0.iter().zip(signature) {
            word.store(half | u64::from(step as u16), Release);
        }
    }

    /// For a flag that is a plain count. Acquires the kernels' `release`.
    pub(crate) fn count(&self) -> u32 {
        self.0[0].load(Acquire) as u32
    }

    /// Acquired by the kernels' `load_acquire`.
    pub(crate) fn set_count(&self, count: u32) {
        self.0[0].store(count.into(), Release);
    }
}

#[repr(C, align(128))]
pub(crate) struct Status {
    pub abort: AtomicU32,
    pub doorbell: AtomicU32,
    pub awaited: AtomicU32,
    pub advanced: AtomicU32,
    ours: Flag,
    theirs: Flag,
    call: AtomicU32,
    disagrees: AtomicU32,
    pub left: AtomicU32,
    failed_call: AtomicU32,
}

/// What a kernel found when a peer's flag carried another signature.
pub(crate) struct Disagreement {
    pub peer: usize,
    /// How many collectives came before.
    pub call: u32,
    pub ours: Flag128,
    pub theirs: Flag128,
}

impl Status {
    pub(crate) fn disagreement(&self) -> Option<Disagreement> {
        // Acquires the fence in the kernels' `agrees`.
        let peer = self.disagrees.load(Acquire).checked_sub(1)? as usize;
        let read = |flag: &Flag| flag.0.each_ref().map(|half| half.load(Relaxed) & !0xffff);
        Some(Disagreement {
            peer,
            call: self.call.load(Relaxed),
            ours: read(&self.ours),
            theirs: read(&self.theirs),
        })
    }

    /// Whether a kernel has ever ended a call in failure.
    pub(crate) fn has_failed_call(&self) -> bool {
        self.failed_call.load(Relaxed) != 0
    }

    /// Whether one has since this was last asked. Only the watchdog asks.
    pub(crate) fn take_failed_call(&self) -> bool {
        const SET_BY_KERNEL: u32 = 1;
        const SEEN: u32 = 2;
        self.failed_call.compare_exchange(SET_BY_KERNEL, SEEN, Relaxed, Relaxed).is_ok()
    }

    /// Rings the doorbell, so that the stream runs the next launch of a call that yielded.
    pub(crate) fn ring_doorbell(&self) {
        // Acquired by the stream's wait.
        self.doorbell.store(1, Release);
    }

    /// Ends every wait of this rank's kernels and streams, now and later.
    pub(crate) fn release_all(&self) {
        self.abort.store(1, Relaxed);
        self.ring_doorbell();
    }
}

/// Bytes that belong to a kernel and to the proxy thread alternately, as the flags say.
#[repr(C, align(64))]
pub(crate) struct Slot<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: only a raw pointer is ever given out.
unsafe impl<const N: usize> Sync for Slot<N> {}

impl<const N: usize> Slot<N> {
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.0.get().cast()
    }
}

#[repr(C)]
pub(crate) struct ProxyFifo {
    pub filled: [Flag; 2],
    pub drained: Flag,
    pub wanted: Flag,
    pub assigned: Flag,
    pub slots: [Slot<PROXY_SLOT_BYTES>; 2],
}

#[repr(C)]
pub(crate) struct Staging {
    pub filled: [[Flag; STAGED_BLOCKS]; 2],
    pub done: [LoneFlag; STAGED_BLOCKS],
    pub listed: Flag,
    pub inputs: [Slot<STAGED_BYTES>; 2],
    pub outputs: [Slot<STAGED_BYTES>; 2],
    pub fifos: [ProxyFifo; 2 * PROXY_FIFOS],
    pub outgoing_puts: ProxyFifo,
    pub incoming_puts: ProxyFifo,
}

impl Staging {
    /// Tells the blocks of the staged kernel how many chunks have finished.
    pub(crate) fn set_done(&self, chunks: u32) {
        for flag in &self.done {
            flag.0.set_count(chunks);
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PutHeader {
    pub target: u64,
    pub window: u64,
    pub peer: u32,
    pub bytes: u32,
    pub is_last: u32,
    unused: [u32; 9],
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Command {
    pub count: u32,
    pub opcode: u8,
    pub sources: u8,
    pub targets: u8,
    pub padding: u8,
    pub partials: u64,
    pub addresses: [u64; COMMAND_ADDRESSES],
}

pub(crate) const COMMAND_WORDS: usize = size_of::<Command>() / size_of::<u64>();

/// A flag that has a cache line to itself.
#[repr(C, align(128))]
pub(crate) struct LoneFlag(pub Flag);

#[repr(C)]
pub(crate) struct CommandQueue {
    pub completed: LoneFlag,
    pub commands: [[AtomicU64; COMMAND_WORDS]; QUEUE_DEPTH],
}

#[repr(C)]
pub(crate) struct WorkQueues {
    pub announced: Flag,
    pub send: AtomicU64,
    pub recv: AtomicU64,
    pub queues: [CommandQueue; MOST_BLOCKS],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct DevComm {
    pub channels: [u64; MAX_RANKS],
    pub doorbells: [u64; MAX_RANKS],
    pub status: u64,
    pub staging: u64,
    pub rank: u32,
    pub size: u32,
    pub system: u32,
    pub yields: u16,
    pub resumes: u16,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Poison {
    pub preserved: u64,
    pub value: u8,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Collective {
    pub dev_comm: DevComm,
    pub signature: Aligned<Flag128>,
    pub send: u64,
    pub recv: u64,
    pub piece: u64,
    pub total: u64,
    pub send_stride: u64,
    pub recv_stride: u64,
    pub rounds: u32,
    pub chunk: u32,
    pub slot: u32,
    pub from: u32,
    pub to: u32,
    pub protocol: u8,
    pub reduces: bool,
    pub split: bool,
    pub first_owner: u8,
    pub data_type: u8,
    pub op: u8,
    pub ring: [u8; MAX_RANKS],
    pub send_at: [u64; MAX_RANKS],
    pub recv_at: [u64; MAX_RANKS],
    pub poison: Poison,
}

#[repr(C)]
pub(crate) struct Staged {
    pub dev_comm: DevComm,
    pub signature: Aligned<Flag128>,
    pub send: u64,
    pub recv: u64,
    pub piece: u64,
    pub send_pieces: u32,
    pub recv_pieces: u32,
    pub rounds: u32,
    pub chunk: u32,
    pub poison: Poison,
}

#[repr(C)]
pub(crate) struct Worker {
    pub dev_comm: DevComm,
    pub signature: Aligned<Flag128>,
    pub work: u64,
    pub send: u64,
    pub recv: u64,
    pub piece: u64,
    pub recv_pieces: u32,
    pub ranks: u32,
    pub data_type: u8,
    pub op: u8,
    pub poison: Poison,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Transfer {
    pub data: u64,
    pub bytes: u64,
    pub peer: u32,
    pub next: u32,
    pub fifo: u8,
    pub after: u8,
    pub first: u8,
    pub stripes: u8,
    pub poison: u8,
    pub uses_gdr: u8,
}

impl Transfer {
    /// Its index in [`Staging::fifos`], if it goes through the proxy thread.
    pub(crate) fn proxy_fifo(&self) -> Option<usize> {
        usize::from(self.fifo).checked_sub(2 * MAX_RANKS)
    }
}

#[repr(C)]
pub(crate) struct TransferSetup {
    pub dev_comm: DevComm,
    pub gdr_buffer: u64,
    pub count: u32,
    pub blocks: u32,
    pub slot: u32,
}

#[repr(C)]
pub(crate) struct Transfers {
    pub setup: TransferSetup,
    pub list: [Transfer; MAX_TRANSFERS],
}

#[repr(C)]
pub(crate) struct TransferList {
    pub setup: TransferSetup,
    pub list: u64,
    pub first: [u32; FIFOS],
    pub uses_proxy: u32,
}

#[repr(C)]
pub(crate) struct ListPart {
    pub channel: u64,
    pub on_device: u64,
    pub on_host: u64,
    pub count: u32,
    pub list: [Transfer; LIST_PART],
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Signals {
    pub dev_comm: DevComm,
    pub to_send: [u64; MAX_RANKS],
    pub to_take: [u64; MAX_RANKS],
}

#[repr(C)]
pub(crate) struct ProxyPut {
    pub dev_comm: DevComm,
    pub source: u64,
    pub target: u64,
    pub bytes: u64,
    pub window: u64,
    pub peer: u32,
    pub chunks: u32,
}

#[repr(C)]
pub(crate) struct ProxyWait {
    pub dev_comm: DevComm,
    pub request: Aligned<Flag128>,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct LlCall {
    pub signature: Aligned<Flag128>,
    pub send: u64,
    pub recv: u64,
    pub piece: u32,
    pub total: u32,
    pub send_stride: u32,
    pub recv_stride: u32,
    pub chunk: u32,
    pub blocks: u8,
    pub from: u8,
    pub to: u8,
    pub reduces: bool,
    pub data_type: u8,
    pub op: u8,
    pub poison: Poison,
}

#[repr(C)]
pub(crate) struct LlGroup {
    pub dev_comm: DevComm,
    pub count: u32,
    pub calls: [LlCall; GROUP_CALLS],
}

#[repr(C)]
pub(crate) struct Scale {
    pub factor: Aligned<[u8; 16]>,
    pub factor_at: u64,
    pub from: u64,
    pub to: u64,
    pub stride: u64,
    pub count: u64,
    pub rows: u32,
    pub data_type: u32,
}

/// The C++ that precedes `layout.h`.
pub(crate) fn definitions(threads: usize) -> String {
    let mut text = String::new();
    let mut define = |name: &str, value: usize| {
        writeln!(text, "constexpr u32 {} = {value};", name.to_uppercase()).expect("strings grow");
    };
    define("THREADS", threads);
    define("OCCUPANCY", 2);
    for &(name, value) in CONSTANTS {
        define(name, value);
    }
    for &data_type in DataType::ALL {
        define(&format!("TYPE_{data_type}"), data_type as usize);
    }
    for &op in ReduceOp::ALL {
        define(&format!("OP_{op}"), op as usize);
    }
    for protocol in Protocol::ALL {
        define(&format!("PROTOCOL_{protocol:?}"), protocol as usize);
    }
    text
}

/// The C++ that follows `layout.h`, and fails to compile unless it lays each struct out as we do.
pub(crate) fn assertions() -> String {
    let mut text = "static_assert(sizeof(ChannelState) == CHANNEL_BYTES);\n".to_owned();
    macro_rules! same {
        ($($name:ident $($field:ident)*;)*) => {$(
            let (name, size) = (stringify!($name), size_of::<$name>());
            text += &format!("static_assert(sizeof({name}) == {size});\n");
            $(let (field, offset) = (stringify!($field), offset_of!($name, $field));
            text += &format!("static_assert(OFFSET_OF({name}, {field}) == {offset});\n");)*
        )*};
    }
    same! {
        Status doorbell awaited advanced ours theirs call disagrees left failed_call;
        ProxyFifo drained wanted assigned slots;
        Staging done listed inputs outputs fifos outgoing_puts incoming_puts;
        PutHeader window peer is_last;
        Command opcode targets partials addresses;
        CommandQueue commands;
        WorkQueues send recv queues;
        DevComm doorbells status staging rank system resumes;
        Poison value;
        Collective signature send total rounds slot to protocol op ring send_at recv_at poison;
        Staged signature send piece send_pieces chunk poison;
        Worker signature work piece ranks op poison;
        Transfer bytes peer next fifo stripes uses_gdr;
        TransferSetup gdr_buffer count slot;
        Transfers list;
        TransferList list first uses_proxy;
        ListPart on_host count list;
        Signals to_send to_take;
        ProxyPut source window chunks;
        ProxyWait request;
        LlCall send piece chunk blocks op poison;
        LlGroup count calls;
        Scale factor_at to count rows;
    }
    text
}
