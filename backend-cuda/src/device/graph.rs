//! A run of launches as a CUDA graph, which can be changed to serve a run like it.

use std::ptr;

use cudarc::driver::sys;
use tenfuse_ir::{Result, ensure};

use super::Library;
use super::context::Owned;
use super::driver::{call, found};
use super::launch::{Node, Places, Planned};
use super::run::Run;

/// A call of cuBLASLt is no node that we could add, so a run has a piece for each of its
/// [stretches](Planned::stretches).
pub(super) struct Graph {
    /// What it does at present.
    run: Run,
    pub planned: Planned,
    /// For each node, the driver's handles of its instance and of itself.
    handles: Vec<(usize, usize)>,
    /// A stretch without nodes has none.
    pub pieces: Vec<Option<Piece>>,
}

/// One graph of the driver's.
pub(super) struct Piece {
    pub instance: Owned<sys::CUgraphExec>,
    /// The handles of nodes belong to this, so it must live as long as they may be changed.
    _template: Owned<sys::CUgraph>,
}

impl Piece {
    /// Makes a graph in which each node waits for the one before, and gives their handles.
    fn record(library: &Library, nodes: &[Node]) -> Result<(Self, Vec<usize>)> {
        let (context, mut handles) = (&library.context, Vec::<usize>::new());
        // SAFETY: each object is paired with the function that destroys it. The driver copies a
        // node's arguments, and nothing runs yet.
        unsafe {
            let template = context.own(|at| call!(cuGraphCreate(at, 0)), found::cuGraphDestroy)?;
            let graph = template.handle;
            for node in nodes {
                let (last, mut added) = (handles.last(), ptr::null_mut());
                let (after, count) = (last.map_or(ptr::null(), ptr::from_ref), last.iter().len());
                node.describe(library, |node| {
                    call!(cuGraphAddKernelNode_v2(&mut added, graph, after.cast(), count, node))
                })?;
                handles.push(added as usize);
            }
            let instantiate = |at| call!(cuGraphInstantiateWithFlags(at, graph, 0));
            let instance = context.own(instantiate, found::cuGraphExecDestroy)?;
            Ok((Self { instance, _template: template }, handles))
        }
    }
}

impl Graph {
    /// The context must be current.
    ///
    /// Capturing a stream would take less code. But while any stream is being captured,
    /// synchronising the device is an error, also for other threads and libraries.
    pub fn record(library: &Library, run: &Run, planned: Planned) -> Result<Self> {
        let (mut handles, mut pieces) = (Vec::new(), Vec::new());
        for (nodes, _) in planned.stretches() {
            if nodes.is_empty() {
                pieces.push(None);
                continue;
            }
            let (piece, own) = Piece::record(library, &planned.nodes[nodes])?;
            handles.extend(own.into_iter().map(|node| (piece.instance.handle as usize, node)));
            pieces.push(Some(piece));
        }
        Ok(Self { run: run.clone(), planned, handles, pieces })
    }

    /// Makes it do the work of another run. Sizes that grow change only its table, and the driver is
    /// told of each node whose addresses or grid differ. Launches that are under way keep the old
    /// ones. After an error the graph is of no more use.
    pub fn adapt(&mut self, library: &Library, run: &Run, places: Places) -> Result<()> {
        ensure!(run.is_like(&self.run), Internal, "the run has other kernels");
        let Planned { groups, nodes, table, scratch } = &mut self.planned;
        for group in
            groups.iter_mut().filter(|group| !run.agrees(&self.run, group.launches.clone()))
        {
            let mut new = Planned::again(library, run, group, places)?;
            let fits = (new.nodes.len(), new.table.len()) == (group.nodes.len(), group.table.len());
            let delegated = new.groups.pop().and_then(|group| group.delegated);
            let cuts_alike = delegated.is_some() == group.delegated.is_some();
            ensure!(fits && cuts_alike, Internal, "the run has other steps");
            group.delegated = delegated;
            *scratch = new.scratch.max(*scratch);
            table[group.table.clone()].copy_from_slice(&new.table);
            for (at, node) in group.nodes.clone().zip(new.nodes) {
                if nodes[at] != node {
                    let (instance, handle) = (self.handles[at].0 as _, self.handles[at].1 as _);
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
