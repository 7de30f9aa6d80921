//! A queue: one stream, and the launches that are waiting to go to it.
//!
//! Launches are held back until something depends on them. Queueing one makes no call to the
//! driver, and the whole run can then be recognised and replayed with a single call.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags, CUstream_flags};
use tenfuse_ir::kernel::Reg;
use tenfuse_ir::{Address, Fault, Launch, Queue, Result};

use super::Library;
use super::context::Owned;
use super::driver::{call, found};
use super::launch::Run;
use super::replay::{Graph, History, Seen, record};

/// A single launch is no faster as a graph.
const LEAST_REPLAYED: usize = 2;
/// A loop may launch without end and never ask for a result. This bounds a run, and so a graph.
const MOST_WAITING: usize = 4096;

/// What `tf_check` writes: whether it is claimed, the tag, the check and the index.
type FaultRecord = [u64; 4];

pub(super) struct CudaQueue {
    waiting: Run,
    history: History<Graph>,
    /// Whether a kernel with a check was launched since the fault record was last read.
    checked: bool,
    fault: Owned<Address>,
    /// Scratch memory and its size.
    scratch: Option<(Owned<Address>, usize)>,
    stream: Owned<sys::CUstream>,
    library: Arc<Library>,
}

impl CudaQueue {
    pub fn new(library: Arc<Library>) -> Result<Self> {
        // A blocking stream would wait for other libraries' work on the default stream.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: this pair of functions belongs together.
        let stream = unsafe {
            library.context.own(|at| call!(cuStreamCreate(at, flags)), found::cuStreamDestroy_v2)
        }?;
        let mut queue = Self {
            waiting: Run::default(),
            history: History::new(),
            checked: false,
            fault: library.context.allocate(size_of::<FaultRecord>())?,
            scratch: None,
            stream,
            library,
        };
        queue.clear_fault()?;
        Ok(queue)
    }

    fn clear_fault(&mut self) -> Result<()> {
        // SAFETY: the record was allocated with this size.
        unsafe { self.write(self.fault.handle, &[0; size_of::<FaultRecord>()]) }
    }

    /// Waits for what the stream has been given.
    fn wait(&self) -> Result<()> {
        let _current = self.library.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.stream.handle)) }
    }

    /// Gives the waiting launches to the stream. After an error they are forgotten.
    fn flush(&mut self) -> Result<()> {
        if self.waiting.len() == 0 {
            return Ok(());
        }
        let mut run = std::mem::take(&mut self.waiting);
        let submitted = self.submit(&run);
        run.clear();
        self.waiting = run;
        submitted
    }

    fn submit(&mut self, run: &Run) -> Result<()> {
        let (library, stream) = (self.library.clone(), self.stream.handle);
        let _current = library.context.enter()?;
        let mut short = Seen::Once;
        let seen = if run.len() < LEAST_REPLAYED { &mut short } else { self.history.note(run) };
        // SAFETY: a graph is launched only for the very launches that it was recorded from, for
        // which `launch` had the caller's word, and only while scratch memory has not moved.
        let replay = |graph: &Graph| unsafe { call!(cuGraphLaunch(graph.handle, stream)) };
        if let Seen::Recorded(_, graph) = seen {
            return replay(graph);
        }
        let (planned, fault) = (run.plan(&library)?, self.fault.handle);
        // SAFETY: `launch` had the caller's word, and each use passes enough scratch memory.
        let issue = |scratch: Address| unsafe { planned.issue(stream, fault, scratch) };
        let (scratch, room) = self.scratch.as_ref().map_or((0, 0), |(at, room)| (at.handle, *room));
        if planned.scratch > room {
            return issue(self.grow_scratch(planned.scratch)?);
        }
        if let Seen::Again = seen {
            // Recording can fail, since a graph takes memory of its own. That is no error: the
            // launches work without one.
            *seen = match record(&library.context, &planned, fault, scratch) {
                Ok(graph) => Seen::Recorded(run.clone(), graph),
                Err(_) => Seen::Refused,
            };
        }
        match seen {
            Seen::Recorded(_, graph) => replay(graph),
            _ => issue(scratch),
        }
    }

    fn grow_scratch(&mut self, bytes: usize) -> Result<Address> {
        self.wait()?;
        self.history.drop_graphs();
        self.scratch = None;
        // Headroom, so that a size that creeps up does not come here on every call.
        let attempt = |bytes| self.library.context.allocate(bytes).map(|memory| (memory, bytes));
        let scratch = attempt(bytes.saturating_add(bytes / 4)).or_else(|_| attempt(bytes))?;
        Ok(self.scratch.insert(scratch).0.handle)
    }

    /// Queues a copy after the waiting launches, unless it has no bytes.
    fn transfer(
        &mut self,
        bytes: usize,
        copy: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<()> {
        self.flush()?;
        let _current = self.library.context.enter()?;
        if bytes == 0 { Ok(()) } else { copy(self.stream.handle) }
    }

    /// An event that marks the end of the work so far.
    fn mark(&mut self, event: &Owned<sys::CUevent>) -> Result<()> {
        self.flush()?;
        let _current = self.library.context.enter()?;
        // SAFETY: both are live and belong to this context.
        unsafe { call!(cuEventRecord(event.handle, self.stream.handle)) }
    }
}

impl Queue for CudaQueue {
    unsafe fn write(&mut self, to: Address, from: &[u8]) -> Result<()> {
        let (bytes, from) = (from.len(), from.as_ptr().cast());
        // SAFETY: the caller vouches for `to`. If `from` is pinned the driver reads it after this
        // call returns, and so we wait.
        self.transfer(bytes, |on| unsafe { call!(cuMemcpyHtoDAsync_v2(to, from, bytes, on)) })?;
        self.wait()
    }

    unsafe fn read(&mut self, to: &mut [u8], from: Address) -> Result<()> {
        let (bytes, to) = (to.len(), to.as_mut_ptr().cast());
        // SAFETY: the caller vouches for `from`, and `to` is borrowed until we have waited.
        self.transfer(bytes, |on| unsafe { call!(cuMemcpyDtoHAsync_v2(to, from, bytes, on)) })?;
        self.wait()
    }

    unsafe fn copy(&mut self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.transfer(bytes, |on| unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, on)) })
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        self.checked |= self.library.kernels[launch.kernel].checks;
        self.waiting.push(launch);
        if self.waiting.len() < MOST_WAITING { Ok(()) } else { self.flush() }
    }

    fn finish(&mut self) -> Result<Option<Fault>> {
        // What was launched before an error must still end, and must leave no fault behind.
        let flushed = self.flush();
        let mut record = FaultRecord::default();
        if std::mem::take(&mut self.checked) {
            // SAFETY: the record was allocated with this size.
            unsafe { self.read(bytemuck::bytes_of_mut(&mut record), self.fault.handle) }?;
        } else {
            self.wait()?;
        }
        let [claimed, tag, check, index] = record;
        if claimed != 0 {
            self.clear_fault()?;
        }
        flushed?;
        Ok((claimed != 0)
            .then(|| Fault::new(tag as u32, Reg::from_u32(check as u32), index as i64)))
    }

    fn time(&mut self, work: &mut dyn FnMut(&mut dyn Queue) -> Result<()>) -> Result<Duration> {
        let (context, flags) =
            (self.library.context.clone(), CUevent_flags::CU_EVENT_DEFAULT as u32);
        // SAFETY: this pair of functions belongs together.
        let event = || unsafe {
            context.own(|at| call!(cuEventCreate(at, flags)), found::cuEventDestroy_v2)
        };
        let (start, end) = (event()?, event()?);
        self.mark(&start)?;
        work(self)?;
        self.mark(&end)?;
        self.wait()?;
        let (_current, mut milliseconds) = (context.enter()?, 0.0);
        // SAFETY: both events were recorded and have happened.
        unsafe { call!(cuEventElapsedTime(&mut milliseconds, start.handle, end.handle)) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        // Kernels in flight use the scratch memory and the fault record.
        let _ = self.wait();
    }
}
