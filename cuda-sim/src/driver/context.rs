//! The device, its primary context, and the names of errors.

use std::ffi::c_char;

use super::Out;
use super::state::{self, CONTEXT, CURRENT, Handle, State};
use crate::error::{Code, Result, describe, require};
use crate::gpu::{self, Gpu};

fn device(ordinal: i32) -> Result<&'static Gpu> {
    drop(state::initialised()?);
    require!(ordinal == 0, InvalidDevice, "there is no device {ordinal}");
    gpu::get()
}

exports! {
    fn cuInit(_flags: u32) {
        gpu::get()?;
        state::lock().initialised = true;
        Ok(())
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(13_000)
    }

    fn cuGetErrorName(result: i32, name: Out<*const c_char>) {
        name.set(describe(result).ok_or(Code::InvalidValue.because("unknown code"))?.0.as_ptr())
    }

    fn cuGetErrorString(result: i32, text: Out<*const c_char>) {
        text.set(describe(result).ok_or(Code::InvalidValue.because("unknown code"))?.1.as_ptr())
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        device(0)?;
        count.set(1)
    }

    fn cuDeviceGet(handle: Out<i32>, ordinal: i32) {
        device(ordinal)?;
        handle.set(ordinal)
    }

    fn cuDeviceGetName(name: *mut u8, capacity: i32, ordinal: i32) {
        let mut text = format!("Simulated sm_{}", device(ordinal)?.arch);
        require!(capacity > 0 && !name.is_null(), InvalidValue, "there is no room for the name");
        text.truncate(capacity as usize - 1);
        text.push('\0');
        // SAFETY: the caller's buffer has `capacity` bytes.
        unsafe { name.copy_from(text.as_ptr(), text.len()) };
        Ok(())
    }

    fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, ordinal: i32) {
        let unknown = || Code::NotSupported.because(format!("attribute {attribute} is not simulated"));
        value.set(device(ordinal)?.attribute(attribute as usize).ok_or_else(unknown)?)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: i32) {
        bytes.set(device(ordinal)?.memory)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, ordinal: i32) {
        device(ordinal)?;
        state::lock().retained += 1;
        context.set(CONTEXT)
    }

    fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) {
        device(ordinal)?;
        let mut state = state::lock();
        require!(state.retained > 0, InvalidContext, "the context is not retained");
        state.retained -= 1;
        if state.retained == 0 {
            *state = State { initialised: true, fault: state.fault, ..State::default() };
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, active: Out<i32>) {
        device(ordinal)?;
        flags.set(0)?;
        active.set(i32::from(state::lock().retained > 0))
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        device(0)?;
        context.set(CURRENT.get())
    }

    fn cuCtxSetCurrent(context: Handle) {
        device(0)?;
        require!(context == 0 || context == CONTEXT, InvalidContext, "{context:#x} is no context");
        CURRENT.set(context);
        Ok(())
    }

    fn cuCtxSetFlags(_flags: u32) {
        state::current().map(drop)
    }
}
