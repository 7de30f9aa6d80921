//! Modules, their functions, and launches.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::Arc;

use super::Out;
use super::counts::{Counter, count};
use super::state::{self, Handle};
use super::work::{Argument, Work, submit};
use crate::error::{Code, Result, require};
use crate::kernel::{Kernel, Shape};
use crate::object::Parameter;
use crate::source::Source;
use crate::{gpu, image};

// Values of `CUfunction_attribute`.
const MAX_THREADS_PER_BLOCK: u32 = 0;
const SHARED_SIZE_BYTES: u32 = 1;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;

pub struct Module {
    source: Source,
    functions: BTreeMap<String, Handle>,
}

/// Calls `act` on a kernel without holding the lock, since it may run g++.
fn with_kernel<T>(function: Handle, act: impl FnOnce(&Kernel) -> Result<T>) -> Result<T> {
    let kernel = state::current()?.kernels.get(function)?.clone();
    act(&kernel).map_err(|failure| failure.within(format_args!("kernel {}", kernel.name)))
}

/// Copies the arguments of a launch.
///
/// # Safety
/// `values` has a pointer to a value for each parameter.
unsafe fn read_arguments(parameters: &[Parameter], values: *const *const u8) -> Vec<Argument> {
    // SAFETY: by the caller's promise. No number is longer than 8 bytes.
    let read = |(position, parameter): (usize, &Parameter)| unsafe {
        let value = *values.add(position);
        match *parameter {
            Parameter::Pointer => Argument::Pointer(value.cast::<usize>().read_unaligned()),
            Parameter::Number { bytes } => {
                let mut bits = [0; 8];
                value.copy_to(bits.as_mut_ptr(), bytes);
                Argument::Number(u64::from_ne_bytes(bits))
            }
        }
    };
    parameters.iter().enumerate().map(read).collect()
}

/// Checks a launch, and copies its arguments.
///
/// # Safety
/// `values` is null, or has a pointer to a value for each parameter.
pub unsafe fn launch(
    function: Handle,
    shape: Shape,
    values: *const *const u8,
    extra: *const u8,
) -> Result<Work> {
    let arguments = with_kernel(function, |kernel| {
        kernel.check(&shape)?;
        let parameters = &kernel.reference()?.parameters;
        require!(extra.is_null(), NotSupported, "packed arguments are not simulated");
        require!(parameters.is_empty() || !values.is_null(), InvalidValue, "no arguments");
        // SAFETY: by the caller's promise.
        Ok(unsafe { read_arguments(parameters, values) })
    })?;
    let kernel = state::current()?.kernels.get(function)?.clone();
    Ok(Work::Launch { function, kernel, shape, arguments })
}

exports! {
    fn cuModuleLoadData(module: Out<Handle>, cubin: *const u8) {
        require!(!cubin.is_null(), InvalidValue, "the image is null");
        // SAFETY: the caller passes an image.
        let (arch, text) = unsafe { image::detach(cubin) }?;
        let device = gpu::get()?.arch;
        let runs = arch / 10 == device / 10 && arch <= device;
        require!(runs, NoBinaryForGpu, "a cubin for sm_{arch} does not run on sm_{device}");
        let loaded = Module { source: Source::new(&text), functions: BTreeMap::new() };
        module.set(state::current()?.modules.add(loaded))
    }

    fn cuModuleUnload(module: Handle) {
        let mut state = state::current()?;
        let functions = state.modules.remove(module)?.functions;
        functions.into_values().try_for_each(|function| state.kernels.remove(function).map(drop))
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        require!(!name.is_null(), InvalidValue, "the name is null");
        // SAFETY: the caller passes a string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        let state = &mut *state::current()?;
        let module = state.modules.get(module)?;
        if !module.functions.contains_key(&name) {
            let missing = || Code::NotFound.because(format!("there is no kernel {name}"));
            let kernel = Kernel::new(name.clone(), module.source.isolate(&name).ok_or_else(missing)?);
            module.functions.insert(name.clone(), state.kernels.add(Arc::new(kernel)));
        }
        function.set(module.functions[&name])
    }

    fn cuFuncGetAttribute(value: Out<u32>, attribute: u32, function: Handle) {
        value.set(with_kernel(function, |kernel| match attribute {
            MAX_THREADS_PER_BLOCK => Ok(kernel.reference()?.launch_bound),
            SHARED_SIZE_BYTES => Ok(kernel.reference()?.layout.static_shared as u32),
            MAX_DYNAMIC_SHARED_SIZE_BYTES => Ok(kernel.max_dynamic_shared()? as u32),
            _ => Err(Code::NotSupported.because(format!("attribute {attribute} is not simulated"))),
        })?)
    }

    fn cuFuncSetAttribute(function: Handle, attribute: u32, value: u32) {
        with_kernel(function, |kernel| match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES => kernel.opt_in(value as usize),
            PREFERRED_SHARED_MEMORY_CARVEOUT => Ok(()),
            _ => Err(Code::InvalidValue.because(format!("attribute {attribute} cannot be set"))),
        })
    }

    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared: u32,
        stream: Handle,
        values: *const *const u8,
        extra: *const u8,
    ) {
        let shape = Shape {
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            dynamic_shared: dynamic_shared as usize,
        };
        count(Counter::Launches, 1);
        // SAFETY: the caller passes a value for each parameter.
        submit(stream, &[unsafe { launch(function, shape, values, extra) }?])
    }
}
