//! The exported functions. `include/tenfuse.h` documents them, and what each asks of its pointers.

use std::ffi::c_char;

use tenfuse_runtime_cpu::Pool;
use tenfuse_runtime_cpu::image::Descriptor;

use crate::call::Call;
use crate::load::{STAMP, load};
use crate::model::{Handle, Model, Options};
use crate::pointer::{check_size, create, exclusive, free, shared, store, text};
use crate::status::{Status, guard, last_error, require};
use crate::types::{PortView, TensorView};

#[unsafe(no_mangle)]
pub extern "C" fn tenfuse_version() -> *const c_char {
    STAMP.version.as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn tenfuse_last_error() -> *const c_char {
    last_error()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_options_create(options: *mut *mut Options) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe { create(options, "options", || Ok(Options::default())) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_options_set_threads(
    options: *mut Options,
    threads: usize,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let most = Pool::MAX_THREADS;
        require!(
            threads <= most,
            Argument,
            "the thread count must be at most {most}, not {threads}"
        );
        exclusive(options, "options").map(|options| options.threads = threads)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_options_set_memory_limit(
    options: *mut Options,
    bytes: usize,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let limits = &mut exclusive(options, "options")?.limits;
        *limits = limits.clone().memory_limit(bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_options_set_depth_limit(
    options: *mut Options,
    depth: usize,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let limits = &mut exclusive(options, "options")?.limits;
        *limits = limits.clone().depth_limit(depth);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_options_set_shared_weights(
    options: *mut Options,
    shared: i32,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        exclusive(options, "options").map(|options| options.shared_weights = shared != 0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_options_free(options: *mut Options) {
    // SAFETY: the header's contract.
    guard(|| unsafe { free(options) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_model_create(
    object: *const Descriptor,
    options: *const Options,
    model: *mut *mut Handle,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        create(model, "model", || {
            let defaults = Options::default();
            let options = if options.is_null() { &defaults } else { shared(options, "options")? };
            let (machine, defaults) = load(object, options)?;
            Ok(Handle::new(Model::new(machine, defaults, options.limits.clone())))
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_model_input_count(
    model: *const Handle,
    count: *mut usize,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe { store(count, "count", shared(model, "model")?.inputs.count()) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_model_output_count(
    model: *const Handle,
    count: *mut usize,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe { store(count, "count", shared(model, "model")?.outputs.count()) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_model_input(
    model: *const Handle,
    index: usize,
    port: *mut PortView,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        check_size(port, "port")?;
        store(port, "port", shared(model, "model")?.inputs.view(index)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_model_output(
    model: *const Handle,
    index: usize,
    port: *mut PortView,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        check_size(port, "port")?;
        store(port, "port", shared(model, "model")?.outputs.view(index)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_model_free(model: *mut Handle) {
    // SAFETY: the header's contract.
    guard(|| unsafe { free(model) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_call_create(model: *const Handle, call: *mut *mut Call) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe { create(call, "call", || Ok(Call::new(shared(model, "model")?.clone()))) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_call_set_input(
    call: *mut Call,
    name: *const c_char,
    tensor: *const TensorView,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        check_size(tensor, "tensor")?;
        exclusive(call, "call")?.set_input(text(name, "name")?, shared(tensor, "tensor")?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_call_run(call: *mut Call) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe { exclusive(call, "call")?.run() })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_call_output(
    call: *const Call,
    name: *const c_char,
    tensor: *mut TensorView,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        check_size(tensor, "tensor")?;
        store(tensor, "tensor", shared(call, "call")?.output(text(name, "name")?)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_call_carry(
    call: *mut Call,
    output: *const c_char,
    input: *const c_char,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        exclusive(call, "call")?.carry(text(output, "output")?, text(input, "input")?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_call_carried(
    call: *mut Call,
    input: *const c_char,
    tensor: *mut TensorView,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        check_size(tensor, "tensor")?;
        store(tensor, "tensor", exclusive(call, "call")?.carried(text(input, "input")?)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_call_reset(call: *mut Call) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe { exclusive(call, "call").map(Call::reset) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenfuse_call_free(call: *mut Call) {
    // SAFETY: the header's contract.
    guard(|| unsafe { free(call) });
}
