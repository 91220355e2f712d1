//! PMI-2 through the launcher's own library, which is loaded at run time. Cray's PALS offers only that, unless it
//! is asked for PMIx.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

use allfold_core::{Result, ensure, error, function_table};

use super::Store;
use super::blocking::{ALL_RANKS, is_stuck, with_deadline};
use crate::{Deadline, at_exit, name_ranks};

/// The loader's choice, and then where Cray installs it.
const LIBRARIES: [&str; 3] = ["libpmi2.so.0", "libpmi2.so", "/opt/cray/pe/lib64/libpmi2.so.0"];
const MAX_VALUE_BYTES: usize = 1024;

function_table! {
    struct Api {
        fn PMI2_Initialized() -> c_int;
        fn PMI2_Init(spawned: &mut c_int, size: &mut c_int, rank: &mut c_int, application: &mut c_int) -> c_int;
        fn PMI2_Finalize() -> c_int;
        fn PMI2_Job_GetId(id: *mut u8, room: c_int) -> c_int;
        fn PMI2_KVS_Put(key: *const c_char, value: *const c_char) -> c_int;
        fn PMI2_KVS_Fence() -> c_int;
        fn PMI2_KVS_Get(job: *const u8, owner: c_int, key: *const c_char, value: *mut u8, room: c_int, len: &mut c_int) -> c_int;
    }
}

static CLIENT: OnceLock<Result<Client>> = OnceLock::new();

pub(super) struct Client {
    api: Api,
    rank: usize,
    size: usize,
    /// The job's id, as a C string.
    job: [u8; 256],
}

fn check(call: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, System, "{call} failed with {status}: {}", super::detect::PALS);
    Ok(())
}

fn key_of(rank: usize) -> CString {
    CString::new(format!("allfold-{rank}")).expect("a number has no NUL")
}

impl Client {
    pub(super) fn get(deadline: &Deadline<'_>) -> Result<&'static Self> {
        with_deadline(deadline, ALL_RANKS, Self::opened)
    }

    fn opened() -> Result<&'static Self> {
        CLIENT.get_or_init(Self::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Self> {
        // SAFETY: the table follows pmi2.h.
        let api = unsafe { Api::load(&LIBRARIES) }.map_err(|cause| {
            error!(
                Unavailable,
                "Cray's PALS needs PMI-2, but {cause}. Load the module cray-pmi, or {}",
                super::detect::PALS
            )
        })?;
        let ([mut spawned, mut size, mut rank, mut application], mut job) = ([0; 4], [0; 256]);
        // SAFETY: the calls write only to these locals, and leave the id's last byte zero.
        unsafe {
            // If the program's MPI has initialised the library, it finalises it too.
            let is_shared = (api.PMI2_Initialized)() != 0;
            check("PMI2_Init", (api.PMI2_Init)(&mut spawned, &mut size, &mut rank, &mut application))?;
            check("PMI2_Job_GetId", (api.PMI2_Job_GetId)(job.as_mut_ptr(), job.len() as c_int - 1))?;
            if !is_shared {
                at_exit(finalize);
            }
        }
        Ok(Self { api, rank: rank as usize, size: size as usize, job })
    }
}

/// A launcher treats an exit without this as a crash.
fn finalize() {
    if let Some(Ok(client)) = CLIENT.get().filter(|_| !is_stuck()) {
        // SAFETY: pairs with the `PMI2_Init` of `open`, unless another library has finalised it since.
        unsafe {
            if (client.api.PMI2_Initialized)() != 0 {
                (client.api.PMI2_Finalize)();
            }
        }
    }
}

impl Store for Client {
    fn place(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    fn publish(&self, address: &str, deadline: &Deadline<'_>) -> Result<()> {
        let address = CString::new(address).map_err(|cause| error!(Internal, "{cause}"))?;
        // SAFETY: the library copies both strings.
        check("PMI2_KVS_Put", unsafe {
            (self.api.PMI2_KVS_Put)(key_of(self.rank).as_ptr(), address.as_ptr())
        })?;
        with_deadline(deadline, ALL_RANKS, || {
            // SAFETY: it takes no arguments.
            check("PMI2_KVS_Fence", unsafe { (Self::opened()?.api.PMI2_KVS_Fence)() })
        })
    }

    fn look_up(&self, rank: usize, deadline: &Deadline<'_>) -> Result<String> {
        with_deadline(deadline, &name_ranks([rank]), move || {
            let (Self { api, job, .. }, key) = (Self::opened()?, key_of(rank));
            let (mut value, mut len, room) = ([0; MAX_VALUE_BYTES + 1], 0, MAX_VALUE_BYTES as c_int);
            // SAFETY: the id and the key are C strings, and `value` has that much room.
            let status = unsafe {
                (api.PMI2_KVS_Get)(
                    job.as_ptr(),
                    rank as c_int,
                    key.as_ptr(),
                    value.as_mut_ptr(),
                    room,
                    &mut len,
                )
            };
            check("PMI2_KVS_Get", status)?;
            Ok(CStr::from_bytes_until_nul(&value).unwrap_or_default().to_string_lossy().into_owned())
        })
    }
}
