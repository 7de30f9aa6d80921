//! A run of launches as a CUDA graph, which can be changed to serve a run like it.

use std::ptr;

use cudarc::driver::sys;
use tenfuse_ir::{Result, ensure};

use super::Library;
use super::context::Owned;
use super::driver::{call, found};
use super::launch::{Places, Planned};
use super::run::Run;

pub(super) struct Graph {
    /// What it does at present.
    run: Run,
    pub planned: Planned,
    /// The driver's handle for each node.
    handles: Vec<usize>,
    pub instance: Owned<sys::CUgraphExec>,
    /// The handles belong to this, so it must live as long as nodes may be changed.
    _template: Owned<sys::CUgraph>,
}

impl Graph {
    /// Makes a graph in which each node waits for the one before. The context must be current.
    ///
    /// Capturing a stream would take less code. But while any stream is being captured,
    /// synchronising the device is an error, also for other threads and libraries.
    pub fn record(library: &Library, run: &Run, planned: Planned) -> Result<Self> {
        let (context, mut handles) = (&library.context, Vec::<usize>::new());
        // SAFETY: each object is paired with the function that destroys it. The driver copies a
        // node's arguments, and nothing runs yet.
        unsafe {
            let template = context.own(|at| call!(cuGraphCreate(at, 0)), found::cuGraphDestroy)?;
            let graph = template.handle;
            for node in &planned.nodes {
                let (last, mut added) = (handles.last(), ptr::null_mut());
                let (after, count) = (last.map_or(ptr::null(), ptr::from_ref), last.iter().len());
                node.describe(library, |node| {
                    call!(cuGraphAddKernelNode_v2(&mut added, graph, after.cast(), count, node))
                })?;
                handles.push(added as usize);
            }
            let instantiate = |at| call!(cuGraphInstantiateWithFlags(at, graph, 0));
            let instance = context.own(instantiate, found::cuGraphExecDestroy)?;
            Ok(Self { run: run.clone(), planned, handles, instance, _template: template })
        }
    }

    /// Makes it do the work of another run. Sizes that grow change only its table, and the driver is
    /// told of each node whose addresses or grid differ. Launches that are under way keep the old
    /// ones. After an error the graph is of no more use.
    pub fn adapt(&mut self, library: &Library, run: &Run, places: Places) -> Result<()> {
        ensure!(run.is_like(&self.run), Internal, "the run has other kernels");
        let Planned { groups, nodes, table, scratch } = &mut self.planned;
        for group in groups.iter().filter(|group| !run.agrees(&self.run, group.launches.clone())) {
            let new = Planned::again(library, run, group, places)?;
            let fits = (new.nodes.len(), new.table.len()) == (group.nodes.len(), group.table.len());
            ensure!(fits, Internal, "the run has other steps");
            *scratch = new.scratch.max(*scratch);
            table[group.table.clone()].copy_from_slice(&new.table);
            for (at, node) in group.nodes.clone().zip(new.nodes) {
                if nodes[at] != node {
                    let (instance, handle) = (self.instance.handle, self.handles[at] as _);
                    // SAFETY: the node is of this instance's template, and its arguments are copied.
                    node.describe(library, |node| unsafe {
                        call!(cuGraphExecKernelNodeSetParams_v2(instance, handle, node))
                    })?;
                    nodes[at] = node;
                }
            }
        }
        self.run.clone_from(run);
        Ok(())
    }
}
