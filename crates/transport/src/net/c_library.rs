//! What the bindings of UCX and libfabric share: declarations that a test checks against the header, and safe
//! loading.

/// Declares constants under their C names. In tests, `CONSTANTS` lists them.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(super) const $name: $type = $value;)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

/// Declares C structs, or their first fields. In tests, `FIELDS` lists the offsets.
macro_rules! structs {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Default)]
            pub(super) struct $name {
                $(pub $field: $type,)*
            }
        )*
        #[cfg(test)]
        const FIELDS: &[(&str, &str, usize)] =
            &[$($(($c_name, stringify!($field), std::mem::offset_of!($name, $field)),)*)*];
    };
}

pub(super) use {constants, structs};

/// C expressions that hold if the declarations are the header's.
#[cfg(test)]
pub(super) fn claims(constants: &[(&str, i64)], fields: &[(&str, &str, usize)]) -> Vec<String> {
    let constants = constants.iter().map(|(name, value)| format!("{name} == {value}"));
    let fields = fields
        .iter()
        .map(|(of, field, offset)| format!("offsetof({of}, {}) == {offset}", field.trim_start_matches("r#")));
    constants.chain(fields).collect()
}

/// Loading a network library installs handlers for these signals. This restores the application's.
pub(super) fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    let signals = [
        libc::SIGHUP,
        libc::SIGINT,
        libc::SIGTERM,
        libc::SIGABRT,
        libc::SIGSEGV,
        libc::SIGBUS,
        libc::SIGILL,
        libc::SIGFPE,
    ];
    // SAFETY: each action is plain data that one call fills and another puts back.
    unsafe {
        let saved = signals.map(|signal| {
            let mut action = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            (signal, action)
        });
        let loaded = load();
        for (signal, action) in &saved {
            libc::sigaction(*signal, action, std::ptr::null_mut());
        }
        loaded
    }
}
