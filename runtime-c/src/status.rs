//! Statuses and messages, and keeping panics from crossing into C.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tenfuse_ir::{Error, ErrorKind};

/// `tenfuse_status`. The numbers never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Status {
    Ok = 0,
    Argument = 1,
    Input = 2,
    Memory = 3,
    Cpu = 4,
    Version = 5,
    Object = 6,
    System = 7,
    Internal = 8,
}

#[derive(Debug)]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Failure>;

/// Makes a [`Failure`] from a status and a format string.
macro_rules! failure {
    ($status:ident, $($format:tt)+) => {
        $crate::status::Failure {
            status: $crate::status::Status::$status,
            message: format!($($format)+),
        }
    };
}

/// Returns a [`failure!`] unless a condition holds.
macro_rules! require {
    ($condition:expr, $($failure:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::status::failure!($($failure)+));
        }
    }};
}
pub(crate) use {failure, require};

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Input => Status::Input,
            ErrorKind::Memory => Status::Memory,
            ErrorKind::Model => Status::Object,
            ErrorKind::Device | ErrorKind::Io => Status::System,
            _ => Status::Internal,
        };
        Self { status, message: error.to_string() }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<Option<CString>> = const { RefCell::new(None) };
}

/// Does the work of an exported function, and keeps the message of a failure or a panic.
pub fn guard(work: impl FnOnce() -> Result<()>) -> Status {
    let failure = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            failure!(Internal, "a fault in tenfuse: {}", text.unwrap_or("a panic"))
        }
    };
    // A thread that is exiting may have lost its slot already.
    let _ = LAST_ERROR.try_with(|last| last.replace(Some(c_string(&failure.message))));
    failure.status
}

pub fn last_error() -> *const c_char {
    let last = LAST_ERROR.try_with(|last| last.borrow().as_ref().map(|text| text.as_ptr()));
    last.ok().flatten().unwrap_or(c"".as_ptr())
}

/// Text for C, with any zero byte spelled out.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("a\0{}", line!() > 0)), Status::Internal);
        // SAFETY: the message lasts until this thread's next failure.
        assert_eq!(unsafe { CStr::from_ptr(last_error()) }, c"a fault in tenfuse: a\\0true");
    }
}
