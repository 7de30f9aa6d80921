//! Graphs, and what capture forbids.

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::CUstreamCaptureMode::*;
use cudarc::driver::{CudaGraph, result};

use crate::harness::{Gpu, Result, code, config, isolated};

fn begin(gpu: &Gpu) {
    gpu.stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
}

fn end(gpu: &Gpu) -> Result<CudaGraph> {
    gpu.stream.end_capture(CUgraphInstantiate_flags(0)).map(Option::unwrap)
}

fn allocate(gpu: &Gpu) -> Result {
    gpu.context.bind_to_thread()?;
    // SAFETY: the memory is never read.
    unsafe { result::malloc_sync(4) }.map(drop)
}

fn on_another_thread(call: impl FnOnce() -> Result + Send) -> Result {
    std::thread::scope(|scope| scope.spawn(call).join().unwrap())
}

#[test]
fn captured_work_runs_at_each_replay_while_its_memory_lives() {
    isolated(&["kernel planted: argument 0", "is freed"], |gpu| {
        let (kernel, x) =
            (gpu.kernel("int", "x[t] += n;"), gpu.stream.alloc_zeros::<i32>(2).unwrap());
        begin(&gpu);
        gpu.launch(&kernel, &x, config(1, 2, 0)).unwrap();
        let graph = end(&gpu).unwrap();
        for expected in [0, 2, 4] {
            assert_eq!(gpu.stream.clone_dtoh(&x).unwrap(), [expected; 2]);
            graph.launch().unwrap();
        }
        drop(x);
        assert_eq!(code(graph.launch()), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn forbidden_calls_invalidate_a_capture() {
    isolated(&["not allowed during capture"], |gpu| {
        let earlier = gpu.stream.record_event(None).unwrap();
        let unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        let calls: [(&dyn Fn() -> Result, CUresult); 6] = [
            (&|| allocate(&gpu), unsupported),
            (&|| gpu.stream.synchronize(), unsupported),
            (&|| gpu.context.synchronize(), unsupported),
            (&|| on_another_thread(|| gpu.context.synchronize()), unsupported),
            (&|| gpu.stream.wait(&earlier), CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
            (&|| gpu.stream.record_event(None)?.synchronize(), CUDA_ERROR_CAPTURED_EVENT),
        ];
        for (call, error) in calls {
            call().unwrap();
            begin(&gpu);
            assert_eq!(code(call()), error);
            assert_eq!(code(end(&gpu)), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        }
    });
}

#[test]
fn only_the_global_mode_restricts_other_threads() {
    isolated(&["not allowed during capture"], |gpu| {
        begin(&gpu);
        on_another_thread(|| allocate(&gpu)).unwrap();
        end(&gpu).unwrap();
        gpu.stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        assert_eq!(
            code(on_another_thread(|| allocate(&gpu))),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        );
    });
}

#[test]
fn capture_begins_on_a_created_stream_and_ends_on_its_thread() {
    isolated(&["legacy stream", "another thread"], |gpu| {
        let legacy = gpu.context.default_stream().begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED);
        assert_eq!(code(legacy), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        begin(&gpu);
        let ended = on_another_thread(|| end(&gpu).map(drop));
        assert_eq!(code(ended), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    });
}

#[test]
fn forks_must_be_joined() {
    isolated(&["not joined"], |gpu| {
        let fork = gpu.context.new_stream().unwrap();
        let mut x = gpu.stream.alloc_zeros::<i32>(1).unwrap();
        let mut begin_and_fork = || {
            begin(&gpu);
            fork.join(&gpu.stream).unwrap();
            fork.memset_zeros(&mut x).unwrap();
        };
        begin_and_fork();
        gpu.stream.join(&fork).unwrap();
        end(&gpu).unwrap();
        begin_and_fork();
        assert_eq!(code(end(&gpu)), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    });
}
