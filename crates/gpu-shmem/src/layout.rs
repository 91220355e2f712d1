//! The library's side of `include/rocshmem/allfold/layout.hpp` and of `kernels/library.cu`. The compiler
//! of the kernels checks that they agree.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, AtomicU64};

use allfold_core::{DataType, ReduceOp, Result, error};
use allfold_shmem::Members;
use bytemuck::{Pod, Zeroable};

/// The version of all that programs compile in.
pub const LAYOUT: u32 = 4;
/// A team handle has 10 bits for the index of its sync area, and the last value means none.
pub const MOST_TEAMS: usize = 1022;
/// A handle has 18 bits for each of its other numbers.
pub(crate) const MOST_PES: usize = (1 << 18) - 1;
pub(crate) const CACHED_HEAPS: usize = 32;
pub(crate) const SLOTS: usize = 512;
pub(crate) const SLOT_BYTES: usize = 16 << 10;
pub(crate) const STAGING_SLOTS: usize = 4;
/// The most bytes in a batch, and in its results.
pub(crate) const BATCH_BYTES: usize = 512 << 10;
/// The values of `Request::fetches`, besides 0.
pub(crate) const TO_SLOT: u32 = 1;
pub(crate) const TO_HEAP: u32 = 2;
pub(crate) const DIRECT: u32 = 3;
/// The length of the messages between two heaps.
pub(crate) const DIRECT_BYTES: usize = 256 << 10;
/// The sizes of `TeamSync` and of `Local`, whose fields only kernels use.
pub(crate) const TEAM_SYNC_BYTES: usize = 1024 + 4096 + (64 << 10);
pub(crate) const LOCAL_BYTES: usize = 48;

macro_rules! kinds {
    ($($kind:ident = $name:literal,)*) => {
        /// What an [`Operation`] or a request does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        #[allow(missing_docs, reason = "they are named for what they do")]
        pub enum Kind { $($kind),* }

        impl Kind {
            /// Each, with its name in the header.
            pub(crate) const ALL: &[(Self, &str)] = &[$((Self::$kind, $name)),*];
        }
    };
}

kinds! {
    Load = "LOAD", Swap = "SWAP", CompareSwap = "COMPARE_SWAP", Add = "ADD", And = "AND", Or = "OR", Xor = "XOR",
    Store = "STORE", Put = "PUT", Get = "GET", PutSignal = "PUT_SIGNAL", Wait = "WAIT", Quiet = "QUIET",
    Sync = "SYNC", Barrier = "BARRIER", Broadcast = "BROADCAST", AllToAll = "ALL_TO_ALL", Collect = "COLLECT",
    Reduce = "REDUCE", ReduceScatter = "REDUCE_SCATTER",
}

impl Kind {
    /// The kind that has this number in the header.
    pub(crate) fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).map(|&(kind, _)| kind)
    }

    /// Whether it is an atomic operation on one word.
    pub(crate) fn is_atomic(self) -> bool {
        use Kind::*;
        matches!(self, Load | Swap | CompareSwap | Add | And | Or | Xor | Store)
    }

    /// Whether every member of a team calls it.
    pub fn is_collective(self) -> bool {
        matches!(self, Self::Sync | Self::Barrier) || self.is_data_collective()
    }

    /// Whether it is a collective that has buffers.
    pub(crate) fn is_data_collective(self) -> bool {
        use Kind::*;
        matches!(self, Broadcast | AllToAll | Collect | Reduce | ReduceScatter)
    }
}

/// What a kernel may have done wrong.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    NoSuchPe = 1,
    OutsideHeap,
    NotAMember,
    Disagreement,
}

impl Fault {
    pub(crate) const ALL: [Self; 4] =
        [Self::NoSuchPe, Self::OutsideHeap, Self::NotAMember, Self::Disagreement];
}

#[repr(C)]
pub(crate) struct Status {
    pub failed: AtomicU32,
    pub awaited: AtomicU32,
    pub advanced: AtomicU32,
    pub fault: AtomicU32,
    pub details: [AtomicU64; 3],
    pub completed: AtomicU64,
    pub writable: AtomicU64,
    pub wanted: AtomicU64,
    pub started: AtomicU64,
    pub ended: AtomicU64,
    pub offered: AtomicU64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Request {
    pub kind: u32,
    pub bytes: u32,
    pub pe: u32,
    pub fences: u32,
    pub offset: u64,
    pub operand: u64,
    pub expected: u64,
    pub fetches: u32,
    pub payload: u32,
    pub run_end: u32,
    pub signal_kind: u32,
}

/// A slot of the request queue. Its `sequence` says whether the rest belongs to a kernel or to the proxy
/// thread.
#[repr(C, align(64))]
pub(crate) struct Slot {
    pub sequence: AtomicU64,
    pub request: UnsafeCell<Request>,
    pub payload: UnsafeCell<[u8; SLOT_BYTES]>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CachedHeap {
    pub heap: u64,
    pub pe: i32,
    pub unused: u32,
}

/// What the headers know of the job.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct State {
    pub(crate) pe: i32,
    pub(crate) pes: i32,
    pub(crate) system: u32,
    pub(crate) most_contexts: u32,
    pub(crate) has_rdma: u64,
    pub(crate) heap: u64,
    pub(crate) heap_bytes: u64,
    pub(crate) shared_team: u64,
    pub(crate) status: u64,
    pub(crate) local: u64,
    pub(crate) slots: u64,
    pub(crate) staging: u64,
    pub(crate) heaps: u64,
    pub(crate) lacks_atomics: u64,
    pub(crate) cached: [CachedHeap; CACHED_HEAPS],
}

impl State {
    /// All that the host's half of the headers reads: who this PE is, and who shares its node.
    pub fn new(pe: usize, pes: usize, shared: Members) -> Self {
        Self {
            pe: pe as i32,
            pes: pes as i32,
            shared_team: team_handle(1, shared),
            // An empty entry's `pe` maps to another index, so no PE number matches it, not even -1.
            cached: std::array::from_fn(|index| CachedHeap { heap: 0, pe: index as i32 + 1, unused: 0 }),
            ..Self::zeroed()
        }
    }
}

/// The handle of a team whose members are in ascending order. Sync area 0 is the world's, and 1 the node's.
pub fn team_handle(sync_area: usize, members: Members) -> u64 {
    let start = members.rank(0).unwrap_or(0);
    let stride = members.rank(1).map_or(1, |second| second - start);
    ((sync_area + 1) | start << 10 | stride << 28 | members.size() << 46) as u64
}

/// What a team's handle holds.
#[derive(Clone, Copy, Debug)]
pub struct TeamFields {
    /// The index of its sync area.
    pub sync_area: usize,
    /// Its first PE.
    pub start: i64,
    /// The distance between its PEs.
    pub stride: i64,
    /// Their number.
    pub size: i64,
}

impl TeamFields {
    /// The inverse of [`team_handle`].
    pub fn of(handle: u64) -> Self {
        let field = |shift: u32| (handle >> shift) as i64 & MOST_PES as i64;
        Self {
            sync_area: (handle as usize % 1024).wrapping_sub(1),
            start: field(10),
            stride: field(28),
            size: field(46),
        }
    }
}

/// A call that the host makes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Operation {
    /// What it does.
    pub kind: Kind,
    /// The target, or the root within the team.
    pub pe: i32,
    /// Where it writes, or its word.
    pub dest: u64,
    /// Where it reads.
    pub source: u64,
    /// In one block, or in the word.
    pub bytes: usize,
    /// What an atomic operation, a signal or a wait works with. In a broadcast, the size of an element.
    pub operand: u64,
    /// What a compare-and-swap must find.
    pub expected: u64,
    /// The signal, or where the word's old value goes.
    pub signal: u64,
    /// A team's handle.
    pub team: u64,
    /// A `ROCSHMEM_OP`, a signal's operation, or a comparison.
    pub op: u32,
    /// The header's `Type`.
    pub r#type: u32,
}

impl Operation {
    pub(crate) const QUIET: Self = Self {
        kind: Kind::Quiet,
        pe: 0,
        dest: 0,
        source: 0,
        bytes: 0,
        operand: 0,
        expected: 0,
        signal: 0,
        team: 0,
        op: 0,
        r#type: 0,
    };

    /// A reduction's type and operator.
    pub fn reduction(&self) -> Result<(DataType, ReduceOp)> {
        reduction(self.r#type, self.op).ok_or_else(|| error!(InvalidArgument, "there is no such reduction"))
    }
}

pub(crate) fn reduction(data_type: u32, op: u32) -> Option<(DataType, ReduceOp)> {
    use {DataType::*, ReduceOp::*};
    let types = [I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64];
    let ops = [Sum, Max, Min, Product, And, Or, Xor];
    Some((*types.get(data_type as usize)?, *ops.get(op as usize)?))
}

#[repr(C)]
pub(crate) struct Launch {
    pub operation: Operation,
    pub phases: Phases,
}

/// Which parts of a collective a launch does. Each field is 0 or 1.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Phases {
    opening_barrier: u32,
    moves_data: u32,
    closing_barrier: u32,
}

impl Phases {
    pub(crate) const ALL: Self = Self { opening_barrier: 1, moves_data: 1, closing_barrier: 1 };
    pub(crate) const OPENING_BARRIER: Self = Self { opening_barrier: 1, moves_data: 0, closing_barrier: 0 };
    pub(crate) const DATA: Self = Self { opening_barrier: 0, moves_data: 1, closing_barrier: 0 };
    pub(crate) const CLOSING_BARRIER: Self = Self { opening_barrier: 0, moves_data: 0, closing_barrier: 1 };
}

/// It belongs to the proxy thread while `applied` equals `posted`, and otherwise to the kernels.
#[repr(C, align(64))]
pub(crate) struct StagingSlot {
    pub posted: AtomicU64,
    _gap: [u64; 7],
    pub applied: AtomicU64,
    _second_gap: [u64; 7],
    pub batch: UnsafeCell<[u8; BATCH_BYTES]>,
    pub results: UnsafeCell<[u8; BATCH_BYTES]>,
}

/// C++ that fails to compile unless the headers say the same as this file.
pub(crate) fn assertions() -> String {
    let mut claims: Vec<(String, usize)> = vec![
        ("LAYOUT".into(), LAYOUT as usize),
        ("SLOTS".into(), SLOTS),
        ("STAGING_SLOTS".into(), STAGING_SLOTS),
        ("TO_SLOT".into(), TO_SLOT as usize),
        ("TO_HEAP".into(), TO_HEAP as usize),
        ("DIRECT".into(), DIRECT as usize),
        ("DIRECT_BYTES".into(), DIRECT_BYTES),
        ("DISAGREEMENT".into(), Fault::Disagreement as usize),
        ("sizeof(TeamSync)".into(), TEAM_SYNC_BYTES),
        ("sizeof(Local)".into(), LOCAL_BYTES),
    ];
    claims.extend(Kind::ALL.iter().map(|&(kind, name)| (name.into(), kind as usize)));
    macro_rules! same {
        ($($name:ident $($field:ident)*;)*) => {$(
            claims.push((format!("sizeof({})", stringify!($name)), size_of::<$name>()));
            $(claims.push((format!("OFFSET({}, {})", stringify!($name), stringify!($field)), offset_of!($name, $field)));)*
        )*};
    }
    same! {
        Status awaited fault details completed writable wanted started ended offered;
        Request pe offset fetches run_end signal_kind;
        Slot request payload;
        State most_contexts has_rdma heap shared_team local slots staging lacks_atomics cached;
        Operation pe bytes signal team op;
        Launch phases;
        Phases moves_data closing_barrier;
        StagingSlot applied batch results;
    }
    let offset = "#ifdef __CUDACC_RTC__\n#define OFFSET(type, field) __INTADDR__(&((type*)0)->field)\n\
                  #else\n#define OFFSET __builtin_offsetof\n#endif\n";
    let lines = claims.iter().map(|(what, value)| format!("static_assert({what} == {value});\n"));
    [offset.to_owned()].into_iter().chain(lines).collect()
}
