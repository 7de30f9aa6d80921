//! Graphs that are built node by node, and their replay.

use super::Out;
use super::counts::{Counter, count};
use super::module::launch;
use super::state::{self, Handle};
use super::work::{Work, submit};
use crate::error::{Code, Result, require};
use crate::kernel::Shape;

/// Launches, each of which waits for the one before, and their nodes' handles.
#[derive(Clone, Default)]
pub struct Graph {
    launches: Vec<Work>,
    nodes: Vec<Handle>,
}

/// A copy of a graph, and the handle of that.
pub type Executable = (Graph, Handle);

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

/// # Safety
/// `described` is null or valid, with a value for each parameter.
unsafe fn read(described: *const KernelNode) -> Result<Work> {
    require!(!described.is_null(), InvalidValue, "the description is null");
    // SAFETY: by the caller's promise.
    unsafe {
        let KernelNode { function, grid, block, dynamic_shared, values, extra } = described.read();
        launch(
            function,
            Shape { grid, block, dynamic_shared: dynamic_shared as usize },
            values,
            extra,
        )
    }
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
        earlier: usize,
        described: *const KernelNode,
    ) {
        require!(earlier == 0 || !after.is_null(), InvalidValue, "the dependencies are null");
        // SAFETY: the caller passes a description, and that many nodes.
        let (after, work) = unsafe { ((earlier > 0).then(|| after.read()), read(described)?) };
        let mut state = state::current()?;
        let graph = state.graphs.get(graph)?;
        // A GPU would run any other node beside those that it does not wait for.
        let chained = earlier <= 1 && after.as_ref() == graph.nodes.last();
        require!(chained, NotSupported, "a node must wait for the one before it, and no other");
        graph.launches.push(work);
        node.set(*graph.nodes.push_mut(state::fresh_handle()))
    }

    fn cuGraphDestroy(graph: Handle) {
        state::current()?.graphs.remove(graph).map(drop)
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) {
        let mut state = state::current()?;
        let copy = state.graphs.get(graph)?.clone();
        count(Counter::Graphs, 1);
        executable.set(state.executables.add((copy, graph)))
    }

    fn cuGraphExecKernelNodeSetParams_v2(executable: Handle, node: Handle, described: *const KernelNode) {
        // SAFETY: the caller passes a description.
        let (work, mut state) = (unsafe { read(described) }?, state::current()?);
        let template = state.executables.get(executable)?.1;
        let position = state.graphs.get(template)?.nodes.iter().position(|&known| known == node);
        let position = position.ok_or(Code::InvalidValue.because("the node is of another graph"))?;
        state.executables.get(executable)?.0.launches[position] = work;
        count(Counter::Updates, 1);
        Ok(())
    }

    fn cuGraphExecDestroy(executable: Handle) {
        state::current()?.executables.remove(executable).map(drop)
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        let launches = state::current()?.executables.get(executable)?.0.launches.clone();
        count(Counter::Replays, 1);
        submit(stream, &launches)
    }
}
