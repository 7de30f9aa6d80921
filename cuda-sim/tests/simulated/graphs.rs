//! Building and replaying graphs.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::{DevicePtr, sys};

use crate::harness::isolated;

#[test]
fn a_chain_of_nodes_runs_at_each_replay_while_its_memory_lives() {
    isolated(&["must wait for the one before", "kernel planted: argument 0", "is freed"], |gpu| {
        let kernel = gpu.kernel("int", "x[t] += n;");
        let x = gpu.stream.alloc_zeros::<i32>(2).unwrap();
        let (mut address, mut n) = (x.device_ptr(&gpu.stream).0, 0);
        let (mut graph, mut executable, mut first, mut second) = Default::default();
        // SAFETY: the arguments match the parameters, and the simulator checks the rest.
        unsafe {
            let count = &raw mut n;
            let mut values: [*mut c_void; 2] = [(&raw mut address).cast(), count.cast()];
            let mut node: sys::CUDA_KERNEL_NODE_PARAMS = std::mem::zeroed();
            (node.func, node.kernelParams) = (kernel.cu_function(), values.as_mut_ptr());
            (node.gridDimX, node.gridDimY, node.gridDimZ) = (1, 1, 1);
            (node.blockDimX, node.blockDimY, node.blockDimZ) = (2, 1, 1);
            assert_eq!(sys::cuGraphCreate(&mut graph, 0), CUDA_SUCCESS);
            let add = |made, after: *const sys::CUgraphNode, step: i32| {
                count.write(step);
                sys::cuGraphAddKernelNode_v2(made, graph, after, (!after.is_null()).into(), &node)
            };
            assert_eq!(add(&raw mut first, ptr::null(), 1), CUDA_SUCCESS);
            assert_eq!(add(&raw mut second, ptr::null(), 100), CUDA_ERROR_NOT_SUPPORTED);
            assert_eq!(add(&raw mut second, &first, 10), CUDA_SUCCESS);
            assert_eq!(sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0), CUDA_SUCCESS);
            for expected in [0, 11, 22] {
                assert_eq!(gpu.stream.clone_dtoh(&x).unwrap(), [expected; 2]);
                assert_eq!(sys::cuGraphLaunch(executable, gpu.stream.cu_stream()), CUDA_SUCCESS);
            }
            drop(x);
            let replayed = sys::cuGraphLaunch(executable, gpu.stream.cu_stream());
            assert_eq!(replayed, CUDA_ERROR_INVALID_VALUE);
        }
    });
}
