//! Ending on a signal without leaving temporary files.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::sync::Once;

use crate::files::Draft;

/// From now on, being asked to end removes any unfinished files, and then ends the process as usual.
pub fn watch() {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        Draft::track();
        system::watch();
    });
}
