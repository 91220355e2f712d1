//! PMIx, loaded at run time.
//!
//! No call here passes more than one `pmix_info_t`, and a value is only ever handed over by pointer.
//! Nothing therefore depends on the sizes of those structs, which PMIx 3 changed.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use allfold_core::{Result, ensure, error, function_table};

use super::blocking::{ALL_RANKS, is_stuck, with_deadline};
use super::{Store, variable};
use crate::{Deadline, at_exit, name_ranks};

const KEY: &CStr = c"allfold.address";
const JOB_SIZE: &CStr = c"pmix.job.size";
const COLLECT: &[u8] = b"pmix.collect";
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;

/// Slurm's plug-in and distributions put the library in these places, outside the loader's path.
const LIBRARIES: &[&str] =
    &["libpmix.so.2", "/usr/lib64/pmix/lib/libpmix.so.2", "/opt/pmix/lib/libpmix.so.2"];

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [c_char; 256],
    rank: u32,
}

/// The start of a `pmix_value_t`, which is the same in every version.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    string: *mut c_char,
    uint32: u32,
    flag: bool,
    /// As large as the union has ever been.
    _largest: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

function_table! {
    struct Api {
        fn PMIx_Init(own: *mut Proc, info: *const c_void, count: usize) -> c_int;
        fn PMIx_Initialized() -> c_int;
        fn PMIx_Finalize(info: *const c_void, count: usize) -> c_int;
        fn PMIx_Put(scope: u8, key: *const c_char, value: *mut Value) -> c_int;
        fn PMIx_Commit() -> c_int;
        fn PMIx_Fence(procs: *const Proc, proc_count: usize, info: *const c_void, count: usize) -> c_int;
        fn PMIx_Get(owner: *const Proc, key: *const c_char, info: *const c_void, count: usize, value: *mut *mut Value) -> c_int;
        fn PMIx_Get_version() -> *const c_char;
        fn PMIx_Error_string(status: c_int) -> *const c_char;
    }
}

fn load() -> Result<Api> {
    let chosen = variable("ALLFOLD_PMIX");
    let names = chosen.as_deref().map_or(LIBRARIES.to_vec(), |path| vec![path]);
    // SAFETY: the table follows pmix.h.
    unsafe { Api::load(&names) }.map_err(|cause| {
        error!(
            Unavailable,
            "Open MPI's mpirun and `srun --mpi=pmix` need PMIx, but {cause}. Install libpmix2 (Debian) or pmix \
             (RHEL), set ALLFOLD_PMIX to the library's path, or use `srun --mpi=pmi2`"
        )
    })
}

/// The version of the PMIx library that a job would use.
pub fn pmix_version() -> Result<String> {
    // SAFETY: it needs no server, and returns a static string.
    load().map(|api| unsafe { CStr::from_ptr((api.PMIx_Get_version)()) }.to_string_lossy().into_owned())
}

static CLIENT: OnceLock<Result<Client>> = OnceLock::new();

pub(super) struct Client {
    api: Api,
    own: Proc,
    size: usize,
    /// Whether another library, such as the program's MPI, initialised PMIx first.
    is_shared: bool,
}

impl Client {
    pub(super) fn get() -> Result<&'static Self> {
        CLIENT.get_or_init(Self::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Self> {
        let api = load()?;
        // SAFETY: it may be called at any time.
        let is_shared = unsafe { (api.PMIx_Initialized)() } != 0;
        let mut client = Self { api, is_shared, own: Proc { namespace: [0; 256], rank: 0 }, size: 0 };
        // SAFETY: `own` is writable, and the array of options is empty.
        let init = || unsafe { (client.api.PMIx_Init)(&mut client.own, ptr::null(), 0) };
        let status = allfold_sys::without_signals(init);
        client.check("PMIx_Init", status)?;
        // A launcher treats an exit without `PMIx_Finalize` as a crash. PMIx counts initialisations, so this
        // does not disturb an MPI library in the same process.
        at_exit(|| {
            if let Some(Ok(client)) = CLIENT.get().filter(|_| !is_stuck()) {
                // SAFETY: pairs with the `PMIx_Init` above.
                unsafe { (client.api.PMIx_Finalize)(ptr::null(), 0) };
            }
        });
        // SAFETY: `read` has checked that the union holds this field.
        client.size =
            client.read(RANK_WILDCARD, JOB_SIZE, TYPE_UINT32, |data| unsafe { (*data).uint32 })? as usize;
        Ok(client)
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        // SAFETY: PMIx returns a static string for any status.
        let reason = || unsafe { CStr::from_ptr((self.api.PMIx_Error_string)(status)) }.to_string_lossy();
        ensure!(status == 0, System, "{call} failed: {}", reason());
        Ok(())
    }

    fn read<T>(&self, rank: u32, key: &CStr, kind: u16, take: impl FnOnce(*const Data) -> T) -> Result<T> {
        let (owner, mut value) = (Proc { rank, ..self.own }, ptr::null_mut());
        // SAFETY: all pointers are valid for the call.
        let status = unsafe { (self.api.PMIx_Get)(&owner, key.as_ptr(), ptr::null(), 0, &mut value) };
        self.check(&format!("PMIx_Get of {key:?}"), status)?;
        // SAFETY: on success `value` is a value from `malloc` that is now ours.
        unsafe {
            let taken = ((*value).kind == kind).then(|| take(&raw const (*value).data));
            libc::free(value.cast());
            taken.ok_or_else(|| error!(System, "PMIx gave {key:?} an unexpected type"))
        }
    }
}

impl Store for Client {
    fn place(&self) -> (usize, usize) {
        (self.own.rank as usize, self.size)
    }

    fn publish(&self, address: &str, deadline: &Deadline<'_>) -> Result<()> {
        let address = CString::new(address).map_err(|cause| error!(Internal, "{cause}"))?;
        let mut value = Value { kind: TYPE_STRING, data: Data { string: address.as_ptr().cast_mut() } };
        // SAFETY: PMIx copies the string and does not change it.
        self.check("PMIx_Put", unsafe { (self.api.PMIx_Put)(SCOPE_GLOBAL, KEY.as_ptr(), &mut value) })?;
        // SAFETY: it takes no arguments.
        self.check("PMIx_Commit", unsafe { (self.api.PMIx_Commit)() })?;
        // The fence normally collects no data, and each rank then fetches only the addresses that it needs.
        // But once an MPI library has run a collecting fence, the PMIx server fetches nothing more, so ours
        // must collect too.
        with_deadline(deadline, ALL_RANKS, || {
            let client = Self::get()?;
            let all = Proc { rank: RANK_WILDCARD, ..client.own };
            let value = Value { kind: TYPE_BOOL, data: Data { flag: true } };
            let mut collect = Info { key: [0; 512], flags: 0, value };
            collect.key[..COLLECT.len()].copy_from_slice(COLLECT);
            let (options, count) =
                if client.is_shared { ((&raw const collect).cast(), 1) } else { (ptr::null(), 0) };
            // SAFETY: it reads one process, and so many options.
            client.check("PMIx_Fence", unsafe { (client.api.PMIx_Fence)(&all, 1, options, count) })
        })
    }

    fn look_up(&self, rank: usize, deadline: &Deadline<'_>) -> Result<String> {
        with_deadline(deadline, &name_ranks([rank]), move || {
            // SAFETY: `read` has checked that the union holds a string, which is from `malloc` and ours.
            Self::get()?.read(rank as u32, KEY, TYPE_STRING, |data| unsafe {
                let string = (*data).string;
                let address = CStr::from_ptr(string).to_string_lossy().into_owned();
                libc::free(string.cast());
                address
            })
        })
    }
}

#[test]
fn constants_and_layouts_are_those_of_the_header() {
    allfold_testkit::assert_header(
        "pmix",
        "pmix.h",
        [
            format!("PMIX_RANK_WILDCARD == {RANK_WILDCARD}u && PMIX_GLOBAL == {SCOPE_GLOBAL}"),
            format!("PMIX_STRING == {TYPE_STRING} && PMIX_UINT32 == {TYPE_UINT32}"),
            format!(
                "PMIX_BOOL == {TYPE_BOOL} && offsetof(pmix_info_t, value) == {}",
                std::mem::offset_of!(Info, value)
            ),
            format!("sizeof(pmix_proc_t) == {}", size_of::<Proc>()),
            format!("offsetof(pmix_proc_t, rank) == {}", std::mem::offset_of!(Proc, rank)),
            format!("sizeof(pmix_value_t) == {}", size_of::<Value>()),
            format!("offsetof(pmix_value_t, data) == {}", std::mem::offset_of!(Value, data)),
            "sizeof(pmix_scope_t) == 1 && sizeof(pmix_data_type_t) == 2".into(),
        ],
    );
}
