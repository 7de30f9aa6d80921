//! Graphs that are built node by node, and their replay.

use std::cell::Cell;

use super::Out;
use super::module::launch;
use super::state::{self, Handle};
use super::work::{Work, submit};
use crate::error::require;
use crate::kernel::Shape;

thread_local!(static GRAPH_LAUNCHES: Cell<u64> = const { Cell::new(0) });

/// Launches, each of which waits for the one before.
#[derive(Default)]
pub struct Graph {
    launches: Vec<Work>,
    last_node: Option<Handle>,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`, as far as it is read when there is a function.
#[repr(C)]
struct KernelNode {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared: u32,
    values: *const *const u8,
    extra: *const u8,
}

exports! {
    fn cuGraphCreate(graph: Out<Handle>, flags: u32) {
        require!(flags == 0, InvalidValue, "the flags must be 0");
        graph.set(state::current()?.graphs.add(Graph::default()))
    }

    fn cuGraphAddKernelNode_v2(
        node: Out<Handle>,
        graph: Handle,
        after: *const Handle,
        count: usize,
        described: *const KernelNode,
    ) {
        require!(!described.is_null() && (count == 0 || !after.is_null()), InvalidValue, "null");
        // SAFETY: the caller passes a description, and that many nodes.
        let (after, KernelNode { function, grid, block, dynamic_shared, values, extra }) =
            unsafe { ((count > 0).then(|| after.read()), described.read()) };
        let shape = Shape { grid, block, dynamic_shared: dynamic_shared as usize };
        // SAFETY: the caller passes a value for each parameter.
        let work = unsafe { launch(function, shape, values, extra) }?;
        let mut state = state::current()?;
        let graph = state.graphs.get(graph)?;
        // A GPU would run any other node beside those that it does not wait for.
        let chained = count <= 1 && after == graph.last_node;
        require!(chained, NotSupported, "a node must wait for the one before it, and no other");
        graph.launches.push(work);
        node.set(*graph.last_node.insert(state::fresh_handle()))
    }

    fn cuGraphDestroy(graph: Handle) {
        state::current()?.graphs.remove(graph).map(drop)
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) {
        let mut state = state::current()?;
        let launches = state.graphs.get(graph)?.launches[..].into();
        executable.set(state.executables.add(launches))
    }

    fn cuGraphExecDestroy(executable: Handle) {
        state::current()?.executables.remove(executable).map(drop)
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        let launches = state::current()?.executables.get(executable)?.clone();
        GRAPH_LAUNCHES.set(GRAPH_LAUNCHES.get() + 1);
        submit(stream, &launches)
    }

    // Not the driver's: it lets a test see that this thread's work was replayed.
    fn cudaSimGraphLaunches(count: Out<u64>) {
        count.set(GRAPH_LAUNCHES.get())
    }
}
