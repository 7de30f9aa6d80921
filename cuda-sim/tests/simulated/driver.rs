//! Faults in the host's use of the driver.

use std::os::unix::process::ExitStatusExt;

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::{DevicePtr, LaunchConfig, PushKernelArg, result};

use crate::harness::{assert_says, code, config, cubin, isolated, spawn};

#[test]
fn launch_limits() {
    let phrases = ["kernel planted: the grid", "kernel planted: the block", "launch bound of 128"];
    isolated(&phrases, |gpu| {
        let (kernel, x) = (gpu.kernel("int", ""), gpu.stream.alloc_zeros::<i32>(1).unwrap());
        let launch = |grid_dim, block_dim| {
            gpu.launch(&kernel, &x, LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 })
        };
        let one = (1, 1, 1);
        for grid in [(0, 1, 1), (1 << 31, 1, 1), (1, 65_536, 1), (1, 1, 65_536)] {
            assert_eq!(code(launch(grid, one)), CUDA_ERROR_INVALID_VALUE);
        }
        for block in [(1, 0, 1), (1, 1, 65), (1025, 1, 1), (43, 3, 1)] {
            assert_eq!(code(launch(one, block)), CUDA_ERROR_INVALID_VALUE);
        }
        launch((1, 65_535, 1), one).unwrap();
        launch(one, (2, 1, 64)).unwrap();
    });
}

#[test]
fn large_shared_memory_needs_an_opt_in_that_the_device_allows() {
    let output = spawn(&[("CUDA_SIM_ARCH", "sm_86")], |gpu| {
        let kernel = gpu.kernel("int", "__shared__ int s[256]; s[t] = n; x[0] = s[0];");
        let x = gpu.stream.alloc_zeros::<i32>(1).unwrap();
        let launch = |bytes| gpu.launch(&kernel, &x, config(1, 1, bytes));
        let opt_in =
            |bytes| kernel.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
        launch(47 << 10).unwrap();
        assert_eq!(code(launch((47 << 10) + 1)), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(code(opt_in((98 << 10) + 1)), CUDA_ERROR_INVALID_VALUE);
        opt_in(98 << 10).unwrap();
        launch(98 << 10).unwrap();
    });
    assert_says(&output, &["kernel planted: 48129 bytes of dynamic shared memory"]);
}

#[test]
fn cubin_for_another_architecture() {
    isolated(&["sm_90 does not run on sm_80"], |gpu| {
        let loaded = gpu.context.load_module(cubin("int", "", "sm_90"));
        assert_eq!(code(loaded), CUDA_ERROR_NO_BINARY_FOR_GPU);
    });
}

#[test]
fn host_and_freed_pointers_as_arguments() {
    isolated(&["kernel planted: argument 0", "is a host pointer", "is freed"], |gpu| {
        let (kernel, x) = (gpu.kernel("int", "*x = n;"), gpu.stream.alloc_zeros::<i32>(1).unwrap());
        // SAFETY: the simulator checks the pointer.
        let launch = |pointer: u64| unsafe {
            gpu.stream.launch_builder(&kernel).arg(&pointer).arg(&1).launch(config(1, 1, 0))
        };
        let (address, host) = (x.device_ptr(&gpu.stream).0, 0);
        launch(address).unwrap();
        assert_eq!(code(launch(&raw const host as u64)), CUDA_ERROR_INVALID_VALUE);
        drop(x);
        assert_eq!(code(launch(address)), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn host_use_of_a_device_pointer() {
    let output = spawn(&[], |gpu| {
        let x = gpu.stream.alloc_zeros::<i32>(1).unwrap();
        // SAFETY: this is the planted fault, and it ends the process.
        unsafe { (x.device_ptr(&gpu.stream).0 as *const i32).read_volatile() };
    });
    assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
    assert!(String::from_utf8_lossy(&output.stderr).contains("host dereferenced a device pointer"));
}

#[test]
fn copies_and_fills_stay_inside_an_allocation() {
    isolated(&["9 bytes overrun an allocation with 8 left"], |gpu| {
        let x = gpu.stream.alloc_zeros::<u8>(8).unwrap();
        let address = x.device_ptr(&gpu.stream).0;
        gpu.context.synchronize().unwrap();
        // SAFETY: the simulator checks the ranges.
        unsafe {
            assert_eq!(
                code(result::memcpy_htod_sync(address, &[0u8; 9])),
                CUDA_ERROR_INVALID_VALUE
            );
            assert_eq!(code(result::memset_d8_sync(address + 4, 7, 5)), CUDA_ERROR_INVALID_VALUE);
            result::memset_d8_sync(address + 4, 7, 4).unwrap();
        }
        gpu.context.synchronize().unwrap();
        assert_eq!(gpu.stream.clone_dtoh(&x).unwrap(), [0, 0, 0, 0, 7, 7, 7, 7]);
    });
}

#[test]
fn memory_is_poisoned_and_runs_out() {
    let output = spawn(&[("CUDA_SIM_MEMORY", "1000")], |gpu| {
        // SAFETY: any bits are a float.
        let allocate = |count| unsafe { gpu.stream.alloc::<f32>(count) };
        let first = allocate(200).unwrap();
        assert!(gpu.stream.clone_dtoh(&first).unwrap().iter().all(|x| x.is_nan()));
        assert_eq!(code(allocate(51)), CUDA_ERROR_OUT_OF_MEMORY);
        drop(first);
        allocate(250).unwrap();
        assert_eq!(code(allocate(0)), CUDA_ERROR_INVALID_VALUE);
    });
    assert_says(&output, &["cannot be empty"]);
}

#[test]
fn each_thread_needs_a_current_context() {
    isolated(&["no current context"], |gpu| {
        let thread = std::thread::spawn(move || {
            assert_eq!(code(result::mem_get_info()), CUDA_ERROR_INVALID_CONTEXT);
            gpu.context.bind_to_thread().unwrap();
            result::mem_get_info().unwrap();
        });
        thread.join().unwrap();
    });
}

#[test]
fn events_count_operations_instead_of_time() {
    isolated(&["timing disabled"], |gpu| {
        let timed = Some(cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT);
        let start = gpu.stream.record_event(timed).unwrap();
        gpu.stream.alloc_zeros::<u8>(1 << 20).unwrap();
        assert_eq!(start.elapsed_ms(&gpu.stream.record_event(timed).unwrap()), Ok(0.001));
        let untimed = gpu.stream.record_event(None).unwrap();
        assert_eq!(code(start.elapsed_ms(&untimed)), CUDA_ERROR_INVALID_HANDLE);
    });
}
