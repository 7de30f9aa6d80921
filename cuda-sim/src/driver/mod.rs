//! The driver's functions.
//!
//! Work runs when the host waits for it, on the thread that waits. As on a GPU, a kernel's fault is
//! returned by that call, and by all later ones.

/// Exports functions of the driver. Their bodies return a [`Result`].
macro_rules! exports {
    ($(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            $crate::driver::report(stringify!($name), || $body)
        }
    )*};
}

mod backlog;
mod context;
mod counts;
mod cublas;
mod graph;
mod memory;
mod module;
mod product;
mod state;
mod stream;
mod work;

use crate::error::{Code, Result};

/// Runs the body of a function, and turns its failure into a message and a `CUresult`.
fn report(function: &str, body: impl FnOnce() -> Result) -> i32 {
    let Err(failure) = body() else { return 0 };
    // Callers recover from a lack of memory, and a kernel's fault was explained when it happened.
    if failure.code != Code::OutOfMemory && !failure.message.is_empty() {
        eprintln!("cuda-sim: {function}: {}", failure.message);
    }
    failure.code as i32
}

/// A pointer through which a function returns a value.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(self, value: T) -> Result {
        crate::error::require!(!self.0.is_null(), InvalidValue, "a pointer for a result is null");
        // SAFETY: an `Out` comes only from the driver's caller, who promises that it is writable.
        unsafe { self.0.write(value) };
        Ok(())
    }
}
