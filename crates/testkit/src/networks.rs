//! The mock of libfabric, whose source is in `mock/`.

use std::ffi::OsString;
use std::process::Command;

use crate::{built_once, have, have_libfabric, stdout_of};

const SOURCE: &str = include_str!("../mock/libfabric.cc");

/// The variables with which a job's data goes over the mock. Records a skip if that cannot be built.
pub fn mock() -> Option<Vec<(&'static str, OsString)>> {
    if !have(&["c++"]) || !have_libfabric() {
        return None;
    }
    let folder = built_once("mock-libfabric", SOURCE, |folder| {
        std::fs::write(folder.join("libfabric.cc"), SOURCE).expect("there is room");
        let arguments = "-std=c++20 -O1 -shared -fPIC libfabric.cc -o libfabric.so.1".split(' ');
        stdout_of(Command::new("c++").args(arguments).current_dir(folder));
    });
    Some(vec![("ALLFOLD_NETWORK", "ofi".into()), ("LD_LIBRARY_PATH", folder.into())])
}
