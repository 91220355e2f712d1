//! The rest of NCCL 2.32's names. They are exported so that, under `LD_PRELOAD`, no call reaches the
//! real library with one of our handles. None reads its arguments, so none declares them.

use std::ffi::c_int;

use allfold_core::{Result, error};

pub(crate) fn refuse(what: &str) -> Result<()> {
    Err(error!(Unsupported, "allfold does not support {what}"))
}

macro_rules! refusals {
    ($($what:tt: $($name:ident)*;)*) => { exports! { $($(fn $name() { refuse($what) })*)* } };
}

const DEVICE_API: &str = "NCCL's device-side API";

refusals! {
    DEVICE_API: ncclDevCommCreate ncclDevCommDestroy ncclGetCftDeviceLeInfo
        ncclGetMultimemDeviceLeInfo ncclGetMultimemDevicePointer ncclGetPeerDeviceLeInfo
        ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
        ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement;
    "encryption": ncclSetEncryption;
    "NCCL's parameters": ncclParamBind ncclParamGet ncclParamGetAllParameterKeys ncclParamGetParameter
        ncclParamGetStr ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
}

/// `ncclTeam_t`: its size, this rank's index and its stride.
#[repr(C)]
struct Team([c_int; 3]);

/// For the helpers that cannot return a code.
fn without_device_api<T>(nothing: T) -> T {
    super::report::guard("a team or slot query", || refuse(DEVICE_API));
    nothing
}

infallible_exports! {
    fn ncclTeamCft() -> Team { without_device_api(Team([0; 3])) }
    fn ncclTeamCftMultimem() -> Team { without_device_api(Team([0; 3])) }
    fn ncclTeamLsa() -> Team { without_device_api(Team([0; 3])) }
    fn ncclTeamRail() -> Team { without_device_api(Team([0; 3])) }
    fn ncclTeamWorld() -> Team { without_device_api(Team([0; 3])) }
    fn ncclTeamRankToLsa() -> c_int { without_device_api(-1) }
    fn ncclTeamRankToWorld() -> c_int { without_device_api(-1) }
    fn ncclLLA2ACalcSlots() -> c_int { without_device_api(0) }
    fn ncclParamDumpAll() -> () {}
}
