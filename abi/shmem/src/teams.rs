//! Teams, active sets and contexts.
//!
//! All contexts share one ordered stream to each PE, so a context only changes the numbering of PEs.

use std::ptr::{null, without_provenance};
use std::sync::Arc;

use allfold_coll::raw::{self, ApiCallScope};
use allfold_core::error;
use allfold_shmem::{Members, Team};

use crate::ending::{OrEnd, fail};
use crate::runtime::{runtime, space};
use crate::table::Name;
use crate::team_table::{Config, Split};

/// As `export`, for the pair `shmem…` and `shmem_ctx…`, whose last argument is a PE. The body gets that
/// PE's world rank.
macro_rules! export_with_context {
    ($([$($part:literal),*] ($($argument:ident: $type:ty),*) $(-> $result:ty)? = |$call:ident, $rank:ident| $body:expr;)*) => {$(
        export! {
            ["shmem", $($part),*] ($($argument: $type,)* pe: i32) $(-> $result)? = |$call| {
                let $rank = pe as usize;
                $body
            };
            ["shmem_ctx", $($part),*] (context: $crate::teams::Context, $($argument: $type,)* pe: i32) $(-> $result)? = |$call| {
                let $rank = context.rank($call, pe);
                $body
            };
        }
    )*};
}

/// The bit of a mask that selects the number of contexts in a [`Config`].
const NUM_CONTEXTS: i64 = 1;

/// A `shmem_team_t`. It is null, 1 for the world, 2 for the shared team, or a pointer to a [`Split`].
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TeamHandle(*const Split);

/// A `shmem_ctx_t`. It is null, 1 for the default context, or a box that holds the handle of its team.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Context(*const TeamHandle);

/// Runs a collective on `team`, under the name of the program's call. A failure ends the job. If the
/// collective moves bytes, messages count them in elements of `element_size`.
#[inline(always)]
fn on_team<T>(
    team: &Team,
    call: Name,
    element_size: usize,
    body: impl FnOnce(&Team) -> allfold_core::Result<T>,
) -> T {
    let engine = raw::engine(team.communicator().or_end(call));
    let _call = ApiCallScope::counted(engine, call, element_size);
    body(team).or_end(call)
}

impl TeamHandle {
    const INVALID: Self = Self(null());
    const WORLD: Self = Self(without_provenance(1));
    const SHARED: Self = Self(without_provenance(2));

    /// # Safety
    /// The team has not been destroyed, and is not destroyed while the result is in use.
    #[inline]
    pub(crate) unsafe fn get(self, call: Name) -> Option<&'static Team> {
        let teams = &runtime(call).teams;
        match self.0.addr() {
            1 => Some(&teams.world),
            2 => Some(&teams.shared),
            // SAFETY: any other handle is null, or points to a `Split` that the caller has not destroyed.
            _ => unsafe { self.0.as_ref() }.map(|split| &split.team),
        }
    }

    /// Runs a collective on the team, and returns its C status.
    ///
    /// # Safety
    /// As for [`get`](Self::get).
    #[inline(always)]
    pub(crate) unsafe fn run(
        self,
        call: Name,
        element_size: usize,
        body: impl FnOnce(&Team) -> allfold_core::Result<()>,
    ) -> i32 {
        // SAFETY: the caller does not destroy the team during the call.
        let Some(team) = (unsafe { self.get(call) }) else { return 1 };
        on_team(team, call, element_size, body);
        0
    }
}

/// The PEs of a deprecated collective: the first, the base-2 logarithm of their distance, and their number.
#[derive(Clone, Copy)]
pub(crate) struct ActiveSet(pub i32, pub i32, pub i32);

impl ActiveSet {
    /// Runs a collective on it.
    #[inline(always)]
    pub(crate) fn run(
        self,
        call: Name,
        element_size: usize,
        body: impl FnOnce(&Team) -> allfold_core::Result<()>,
    ) {
        let world = &runtime(call).teams.world;
        let other =
            ((self.0, self.1, self.2 as usize) != (0, 0, world.members().size())).then(|| self.team(call));
        on_team(other.as_deref().unwrap_or(world), call, element_size, body);
    }

    fn team(self, call: Name) -> Arc<Team> {
        let (Self(start, log_stride, size), runtime) = (self, runtime(call));
        let (world, stride) = (runtime.space.world(), (0..32).contains(&log_stride).then(|| 1 << log_stride));
        let members = Members::all(world.size()).subset(start.into(), stride.unwrap_or(0), size.into());
        let Some(members) = members.filter(|members| members.index(world.rank()).is_some()) else {
            let fault = if members.is_some() {
                "lacks this PE".into()
            } else {
                format!("is not one of {} PEs", world.size())
            };
            fail(
                call,
                &error!(
                    InvalidArgument,
                    "the active set with PE_start {start}, logPE_stride {log_stride} and PE_size {size} {fault}"
                ),
            );
        };
        runtime.teams.active_set(world, members)
    }
}

impl Context {
    const INVALID: Self = Self(null());
    const DEFAULT: Self = Self(without_provenance(1));

    pub(crate) fn is_valid(self) -> bool {
        !self.0.is_null()
    }

    /// # Safety
    /// The context has not been destroyed.
    #[inline]
    unsafe fn team(self) -> TeamHandle {
        if self.0 == Self::DEFAULT.0 {
            return TeamHandle::WORLD;
        }
        // SAFETY: any other context is null, or a box from `create` that the caller has not destroyed.
        unsafe { self.0.as_ref() }.copied().unwrap_or(TeamHandle::INVALID)
    }

    /// The rank in the world of the context's `pe`.
    ///
    /// # Safety
    /// Neither the context nor its team has been destroyed.
    #[inline(never)]
    pub(crate) unsafe fn rank(self, call: Name, pe: i32) -> usize {
        // SAFETY: the caller has destroyed neither the context nor its team.
        let Some(members) = unsafe { self.team().get(call) }.map(Team::members) else {
            fail(call, &error!(InvalidArgument, "the context is SHMEM_CTX_INVALID"));
        };
        members.rank(pe as usize).unwrap_or_else(|| {
            fail(call, &error!(InvalidArgument, "there is no PE {pe} among {}", members.size()))
        })
    }

    fn create(team: TeamHandle, context: &mut Self) -> i32 {
        *context =
            if team == TeamHandle::INVALID { Self::INVALID } else { Self(Box::into_raw(Box::new(team))) };
        (!context.is_valid()).into()
    }
}

/// One of the teams that a split makes.
struct SplitRequest<'a> {
    /// Its start, stride and size in the parent.
    shape: [i64; 3],
    config: Option<&'a Config>,
    mask: i64,
    new: &'a mut TeamHandle,
}

/// `arguments` are the caller's, on which all members must agree.
fn split(
    call: Name,
    parent: Option<&Team>,
    arguments: [i32; 3],
    SplitRequest { shape, config, mask, new }: SplitRequest<'_>,
) -> i32 {
    *new = TeamHandle::INVALID;
    let Some(parent) = parent else { return 1 };
    let members = parent.members().subset(shape[0], shape[1], shape[2]);
    let team = on_team(parent, call, 1, |parent| parent.split(arguments.map(i64::from), members));
    if let Some(team) = team {
        let config = config.copied().filter(|_| mask & NUM_CONTEXTS != 0).unwrap_or_default();
        *new = TeamHandle(runtime(call).teams.keep(Split { team, config }));
    }
    members.is_none().into()
}

/// The row and the column of this PE when its team is laid out in rows of `width`.
fn axes(parent: Option<&Team>, width: i32) -> [[i64; 3]; 2] {
    let Some(parent) = parent.filter(|_| width > 0) else { return [[0; 3]; 2] };
    let (index, size) = (parent.index() as i64, parent.members().size() as i64);
    let width = size.min(width.into());
    let (row, column) = (index / width * width, index % width);
    [[row, 1, width.min(size - row)], [column, width, (size - column + width - 1) / width]]
}

export! {
    ["shmem_team_my_pe"] (team: TeamHandle) -> i32 = |call| team.get(call).map_or(-1, |team| team.index() as i32);
    ["shmem_team_n_pes"] (team: TeamHandle) -> i32 = |call| team.get(call).map_or(-1, |team| team.members().size() as i32);
    ["shmem_team_get_config"] (team: TeamHandle, mask: i64, config: Option<&mut Config>) -> i32 = |_| match (team, config) {
        (TeamHandle::INVALID, _) => 1,
        _ if mask & NUM_CONTEXTS == 0 => 0,
        (_, None) => 1,
        (_, Some(config)) => {
            *config = if team == TeamHandle::WORLD || team == TeamHandle::SHARED { Config::default() } else { (*team.0).config };
            0
        }
    };
    ["shmem_team_translate_pe"] (from: TeamHandle, pe: i32, to: TeamHandle) -> i32 = |call| {
        let rank = from.get(call).and_then(|from| from.members().rank(pe as usize));
        rank.and_then(|rank| to.get(call)?.members().index(rank)).map_or(-1, |index| index as i32)
    };
    ["shmem_team_split_strided"] (parent: TeamHandle, start: i32, stride: i32, size: i32, config: Option<&Config>, mask: i64, new: &mut TeamHandle) -> i32 = |call| {
        let arguments = [start, stride, size];
        split(call, parent.get(call), arguments, SplitRequest { shape: arguments.map(i64::from), config, mask, new })
    };
    ["shmem_team_split_2d"] (parent: TeamHandle, width: i32, row_config: Option<&Config>, row_mask: i64, row: &mut TeamHandle, column_config: Option<&Config>, column_mask: i64, column: &mut TeamHandle) -> i32 = |call| {
        let (parent, arguments) = (parent.get(call), [0, 1, width]);
        let [across, down] = axes(parent, width);
        // The two splits count as one call.
        let _call = parent.map(|parent| raw::api_call(parent.communicator().or_end(call), call));
        let row = SplitRequest { shape: across, config: row_config, mask: row_mask, new: row };
        let column = SplitRequest { shape: down, config: column_config, mask: column_mask, new: column };
        split(call, parent, arguments, row) | split(call, parent, arguments, column)
    };
    ["shmem_team_destroy"] (team: TeamHandle) = |call| if team != TeamHandle::INVALID {
        let split = runtime(call).teams.splits().remove(&team.0.addr());
        split.ok_or_else(|| error!(InvalidArgument, "the team is predefined, or has been destroyed")).or_end(call);
        space(call).quiet(call).or_end(call);
    };
    ["shmem_team_create_ctx"] (team: TeamHandle, _options: i64, context: &mut Context) -> i32 = |_| Context::create(team, context);
    ["shmem_ctx_create"] (_options: i64, context: &mut Context) -> i32 = |_| Context::create(TeamHandle::WORLD, context);
    ["shmem_ctx_destroy"] (context: Context) = |call| if context.0 == Context::DEFAULT.0 {
        fail(call, &error!(InvalidArgument, "SHMEM_CTX_DEFAULT cannot be destroyed"));
    } else if context.is_valid() {
        space(call).quiet(call).or_end(call);
        drop(Box::from_raw(context.0.cast_mut()));
    };
    ["shmem_ctx_get_team"] (context: Context, team: &mut TeamHandle) -> i32 = |_| {
        *team = context.team();
        (!context.is_valid()).into()
    };
    // Sessions are hints, and there is nothing here for them to tune.
    ["shmem_ctx_session_start"] (_context: Context, _options: i64, _config: *const u8, _mask: i64) = |_| ();
    ["shmem_ctx_session_stop"] (_context: Context) = |_| ();
}
