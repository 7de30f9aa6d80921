//! Where downloads and compiled kernels are kept.

use std::env;
use std::path::PathBuf;

/// The cache folder: `TENFUSE_CACHE`, or `tenfuse` in the user's cache. There is none if that
/// variable is `off` or the user has no home.
pub fn cache_folder() -> Option<PathBuf> {
    match variable("TENFUSE_CACHE") {
        Some(folder) => (folder.as_os_str() != "off").then_some(folder),
        None => Some(crate::system::user_caches()?.join("tenfuse")),
    }
}

/// The path in an environment variable, unless it is unset or empty.
pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
