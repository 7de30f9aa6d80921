//! Work runs as late as it can, so that a missing wait shows.

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::{DevicePtr, result};

use crate::harness::{code, config, isolated};

#[test]
fn a_stream_sees_the_work_of_another_only_after_an_event() {
    isolated(&[], |gpu| {
        let (kernel, other) = (gpu.kernel("int", "x[t] = 7;"), gpu.context.new_stream().unwrap());
        let x = gpu.stream.alloc_zeros::<i32>(1).unwrap();
        gpu.stream.synchronize().unwrap();
        gpu.launch(&kernel, &x, config(1, 1, 0)).unwrap();
        assert_eq!(other.clone_dtoh(&x).unwrap(), [0]);
        other.wait(&gpu.stream.record_event(None).unwrap()).unwrap();
        assert_eq!(other.clone_dtoh(&x).unwrap(), [7]);
    });
}

#[test]
fn page_locked_memory_is_read_and_written_only_when_the_copy_runs() {
    isolated(&[], |gpu| {
        let x = gpu.stream.alloc_zeros::<i32>(1).unwrap();
        let (address, stream) = (x.device_ptr(&gpu.stream).0, gpu.stream.cu_stream());
        // SAFETY: the memory has two ints, and nothing runs beside this thread.
        unsafe {
            let host = result::malloc_host(8, 0).unwrap().cast::<[i32; 1]>();
            host.write([1]);
            result::memcpy_htod_async(address, &*host, stream).unwrap();
            result::memcpy_dtoh_async(&mut *host.add(1), address, stream).unwrap();
            host.write_volatile([2]);
            assert_eq!(host.add(1).read_volatile(), [-1]);
            gpu.stream.synchronize().unwrap();
            assert_eq!(host.add(1).read_volatile(), [2]);
        }
    });
}

#[test]
fn memory_must_not_be_freed_under_queued_work() {
    isolated(&["is freed or out of bounds by the time that the work runs"], |gpu| {
        // SAFETY: this is the planted fault, which the simulator checks.
        unsafe {
            let address = result::malloc_sync(4).unwrap();
            result::memset_d8_async(address, 0, 4, gpu.stream.cu_stream()).unwrap();
            result::free_sync(address).unwrap();
        }
        assert_eq!(code(gpu.stream.synchronize()), CUDA_ERROR_ILLEGAL_ADDRESS);
    });
}

#[test]
fn an_event_has_no_time_until_it_is_waited_for() {
    isolated(&["nothing has waited"], |gpu| {
        let _x = gpu.stream.alloc_zeros::<u8>(1).unwrap();
        let timed = Some(cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT);
        let event = gpu.stream.record_event(timed).unwrap();
        // SAFETY: the event is live.
        let elapsed = unsafe { result::event::elapsed(event.cu_event(), event.cu_event()) };
        assert_eq!(code(elapsed), CUDA_ERROR_NOT_READY);
    });
}
