//! Following the pointers that C gives, after the checks that are possible.
//!
//! Each function takes the argument's name for its message. It is unsafe because a pointer that is
//! neither null nor misaligned must be valid for the use that is made of it.

use std::ffi::{CStr, c_char};

use crate::status::{Result, require};

fn check<T>(pointer: *const T, what: &str) -> Result<()> {
    require!(!pointer.is_null(), Argument, "{what} is null");
    let alignment = align_of::<T>();
    require!(pointer.is_aligned(), Argument, "{what} is not aligned to {alignment} bytes");
    Ok(())
}

pub unsafe fn shared<'a, T>(pointer: *const T, what: &str) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    check(pointer, what).map(|()| unsafe { &*pointer })
}

pub unsafe fn exclusive<'a, T>(pointer: *mut T, what: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    check(pointer, what).map(|()| unsafe { &mut *pointer })
}

/// Stores a result. What was there may be uninitialised.
pub unsafe fn store<T>(pointer: *mut T, what: &str, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    check(pointer, what).map(|()| unsafe { pointer.write(value) })
}

/// An array, whose pointer is ignored if it is empty.
pub unsafe fn slice<'a, T>(pointer: *const T, len: usize, what: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise.
    check(pointer, what).map(|()| unsafe { std::slice::from_raw_parts(pointer, len) })
}

pub unsafe fn text<'a>(pointer: *const c_char, what: &str) -> Result<&'a CStr> {
    // SAFETY: the caller's promise.
    check(pointer, what).map(|()| unsafe { CStr::from_ptr(pointer) })
}

/// Checks a struct whose first field is its size. No struct has grown yet, so each has one size.
pub unsafe fn check_size<T>(pointer: *const T, what: &str) -> Result<()> {
    // SAFETY: the caller's promise covers the first field in every version.
    let (given, known) = (*unsafe { shared(pointer.cast::<usize>(), what) }?, size_of::<T>());
    require!(
        given == known,
        Argument,
        "{what}->struct_size is {given}, not {known}; start from this library's TENFUSE_{}_INIT",
        what.to_uppercase()
    );
    Ok(())
}

/// Stores a new handle, or null if making it fails.
pub unsafe fn create<T>(
    handle: *mut *mut T,
    what: &str,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        store(handle, what, std::ptr::null_mut())?;
        store(handle, what, Box::into_raw(Box::new(make()?)))
    }
}

/// Frees a handle from [`create`], unless it is null.
pub unsafe fn free<T>(handle: *mut T) -> Result<()> {
    if !handle.is_null() {
        // SAFETY: `create` made it from a box, and the caller gives it up.
        drop(unsafe { Box::from_raw(handle) });
    }
    Ok(())
}
