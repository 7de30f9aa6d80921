//! A queue: one stream, and the launches that are waiting to go to it.
//!
//! Launches are held back until something depends on them. Queueing one makes no call to the
//! driver, and the whole run can then be recognised and replayed with a single call.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags, CUstream_flags};
use tenfuse_ir::kernel::Reg;
use tenfuse_ir::{Address, DeviceStream, Fault, Launch, Queue, Result};

use super::Library;
use super::context::Owned;
use super::delegate::Algorithms;
use super::driver::{call, found};
use super::graph::{Graph, Piece};
use super::launch::{Places, Planned};
use super::replay::{History, Seen};
use super::run::Run;
use super::staging::{self, Staging};

/// A single launch is no faster as a graph.
const LEAST_REPLAYED: usize = 2;
/// A loop may launch without end and never ask for a result. This bounds a run, and so a graph.
const MOST_WAITING: usize = 4096;

/// What `tf_check` writes: whether it is claimed, the tag, the check and the index.
type FaultRecord = [u64; 4];

pub(super) struct CudaQueue {
    waiting: Run,
    history: History<Graph>,
    algorithms: Algorithms,
    /// Whether the stream may have work that has not been waited for.
    busy: bool,
    staging: Staging,
    places: Places,
    _fault: Owned<Address>,
    alarm: Owned<*mut c_void>,
    /// The table followed by the scratch memory, and the bytes of each.
    workspace: Option<Owned<Address>>,
    room: [usize; 2],
    own: Owned<sys::CUstream>,
    borrowed: Option<DeviceStream>,
    /// The event at which timing starts, until the first of the work goes to the stream. Planning
    /// and recording that work are the host's, and must not count.
    opening: Option<Arc<Owned<sys::CUevent>>>,
    library: Arc<Library>,
}

impl CudaQueue {
    pub fn new(library: Arc<Library>) -> Result<Self> {
        // A blocking stream would wait for other libraries' work on the default stream.
        let (context, flags) = (&library.context, CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        let _current = context.enter()?;
        // SAFETY: this pair of functions belongs together.
        let own = unsafe {
            context.own(|at| call!(cuStreamCreate(at, flags)), found::cuStreamDestroy_v2)
        }?;
        let (fault, alarm) = (context.allocate(size_of::<FaultRecord>())?, context.pin(8)?);
        let mut places = Places { fault: fault.handle, ..Places::default() };
        // SAFETY: the memory was pinned for the device to reach.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut places.alarm, alarm.handle, 0)) }?;
        let mut queue = Self {
            waiting: Run::default(),
            history: History::new(),
            algorithms: Algorithms::default(),
            busy: false,
            staging: Staging::default(),
            places,
            _fault: fault,
            alarm,
            workspace: None,
            room: [0; 2],
            own,
            borrowed: None,
            opening: None,
            library,
        };
        queue.clear_fault()?;
        Ok(queue)
    }

    fn stream(&self) -> sys::CUstream {
        self.borrowed.map_or(self.own.handle, |stream| stream.handle() as _)
    }

    fn clear_fault(&mut self) -> Result<()> {
        // SAFETY: both were allocated with these sizes, and no kernel is running.
        unsafe {
            self.alarm.handle.cast::<u64>().write_volatile(0);
            self.send(self.places.fault, &[0; size_of::<FaultRecord>()])
        }
    }

    /// Waits for what the stream has been given.
    fn wait(&mut self) -> Result<()> {
        if self.busy {
            let _current = self.library.context.enter()?;
            // SAFETY: the stream is live.
            unsafe { call!(cuStreamSynchronize(self.stream())) }?;
            self.busy = false;
        }
        self.staging.reset();
        Ok(())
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
        let library = self.library.clone();
        let _current = library.context.enter()?;
        if run.len() < LEAST_REPLAYED {
            return self.issue(run);
        }
        let print = run.print(|kernel| library.kernels[kernel].grows);
        let seen = match self.history.take(print) {
            Seen::Recorded(mut graph) => match graph.adapt(&library, run, self.places) {
                Ok(()) if graph.planned.scratch <= self.room[1] => Seen::Recorded(graph),
                _ => self.record(run)?,
            },
            Seen::Again => self.record(run)?,
            seen => seen,
        };
        if let Seen::Recorded(graph) = &seen {
            self.start(&graph.planned, &graph.pieces)?;
        } else {
            self.issue(run)?;
        }
        self.history.keep(print, seen);
        Ok(())
    }

    /// Recording can fail, since a graph takes memory of its own. That is no error: the launches
    /// work without one.
    fn record(&mut self, run: &Run) -> Result<Seen<Graph>> {
        let planned = self.plan(run)?;
        Ok(Graph::record(&self.library, run, planned).map_or(Seen::Refused, Seen::Recorded))
    }

    fn issue(&mut self, run: &Run) -> Result<()> {
        let planned = self.plan(run)?;
        self.start(&planned, &[])
    }

    /// Gives planned launches to the stream: as the pieces of a graph if they have any, and otherwise
    /// one by one.
    fn start(&mut self, planned: &Planned, pieces: &[Option<Piece>]) -> Result<()> {
        self.open()?;
        // SAFETY: `plan` has made room for the table.
        unsafe { self.send(self.places.table, bytemuck::cast_slice(&planned.table)) }?;
        self.busy = true;
        let (library, stream) = (&*self.library, self.stream());
        for (at, (nodes, delegated)) in planned.stretches().enumerate() {
            // SAFETY: these are the very launches for which `launch` had the caller's word. The
            // workspace is large enough, and has not moved since they were planned.
            unsafe {
                match pieces.get(at) {
                    Some(Some(piece)) => call!(cuGraphLaunch(piece.instance.handle, stream)),
                    _ => planned.nodes[nodes].iter().try_for_each(|it| it.issue(library, stream)),
                }?;
                if let Some(delegated) = delegated {
                    delegated.issue(library, &mut self.algorithms, self.places, stream)?;
                }
            }
        }
        Ok(())
    }

    /// Plans a run, and makes the workspace large enough for it.
    fn plan(&mut self, run: &Run) -> Result<Planned> {
        let planned = Planned::new(&self.library, run, self.places)?;
        let needed = [8 * planned.table.len(), planned.scratch];
        if needed[0] <= self.room[0] && needed[1] <= self.room[1] {
            return Ok(planned);
        }
        self.wait()?;
        self.history.drop_graphs();
        let [table, scratch] = [0, 1].map(|at| needed[at].max(self.room[at]));
        (self.workspace, self.room) = (None, [0; 2]);
        (self.places.table, self.places.scratch) = (0, 0);
        // Scratch memory is aligned to 256 bytes.
        let table = table.next_power_of_two().max(256);
        let attempt = |scratch: usize| {
            self.library.context.allocate(scratch.saturating_add(table)).map(|at| (at, scratch))
        };
        // Headroom, so that a size that creeps up does not come here on every call.
        let roomy = attempt(scratch.saturating_add(scratch / 4));
        let (workspace, scratch) = roomy.or_else(|_| attempt(scratch))?;
        (self.places.table, self.places.scratch) =
            (workspace.handle, workspace.handle + table as Address);
        (self.workspace, self.room) = (Some(workspace), [table, scratch]);
        Planned::new(&self.library, run, self.places)
    }

    /// Queues a copy to the device, ahead of any waiting launches.
    ///
    /// # Safety
    /// As [`Queue::write`].
    unsafe fn send(&mut self, to: Address, from: &[u8]) -> Result<()> {
        self.open()?;
        let _current = self.library.context.enter()?;
        for (from, to) in from.chunks(staging::MOST_BYTES).zip((to..).step_by(staging::MOST_BYTES))
        {
            let staged = match self.staging.take(from.len()) {
                Some(staged) => staged,
                None => {
                    self.wait()?;
                    self.staging.take_afresh(&self.library.context, from.len())?
                }
            };
            self.busy = true;
            // SAFETY: that much room was taken, and is not used again until the queue has been
            // waited for. The caller vouches for `to`.
            unsafe {
                staged.copy_from_nonoverlapping(from.as_ptr(), from.len());
                call!(cuMemcpyHtoDAsync_v2(to, staged.cast(), from.len(), self.stream()))?;
            }
        }
        Ok(())
    }

    /// Waits for copies from the device, and takes each from where it was staged.
    fn receive(&mut self, staged: &mut Vec<(&mut [u8], *mut u8)>) -> Result<()> {
        self.wait()?;
        for (to, from) in staged.drain(..) {
            // SAFETY: room was taken for this many bytes, and nothing has used it since the copy.
            unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
        }
        Ok(())
    }

    /// Starts the timing that is waiting to, if there is one.
    fn open(&mut self) -> Result<()> {
        self.opening.take().map_or(Ok(()), |event| self.mark(&event))
    }

    /// Records an event after what the stream has been given.
    fn mark(&mut self, event: &Owned<sys::CUevent>) -> Result<()> {
        let _current = self.library.context.enter()?;
        self.busy = true;
        // SAFETY: both are live and belong to this context.
        unsafe { call!(cuEventRecord(event.handle, self.stream())) }
    }
}

impl Queue for CudaQueue {
    unsafe fn write(&mut self, to: Address, from: &[u8]) -> Result<()> {
        self.flush()?;
        // SAFETY: the contracts are the same.
        unsafe { self.send(to, from) }
    }

    unsafe fn read(&mut self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.read_all(&mut [(to, from)]) }
    }

    unsafe fn read_all(&mut self, reads: &mut [(&mut [u8], Address)]) -> Result<()> {
        self.flush().and(self.open())?;
        let (_current, mut pending) = (self.library.context.enter()?, Vec::new());
        let pieces = reads.iter_mut().flat_map(|(to, from)| {
            to.chunks_mut(staging::MOST_BYTES).zip((*from..).step_by(staging::MOST_BYTES))
        });
        for (to, from) in pieces {
            let staged = match self.staging.take(to.len()) {
                Some(staged) => staged,
                None => {
                    self.receive(&mut pending)?;
                    self.staging.take_afresh(&self.library.context, to.len())?
                }
            };
            self.busy = true;
            // SAFETY: that much room was taken, and the caller vouches for `from`.
            unsafe { call!(cuMemcpyDtoHAsync_v2(staged.cast(), from, to.len(), self.stream())) }?;
            pending.push((to, staged));
        }
        self.receive(&mut pending)
    }

    unsafe fn copy(&mut self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.flush().and(self.open())?;
        if bytes == 0 {
            return Ok(());
        }
        let _current = self.library.context.enter()?;
        self.busy = true;
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream())) }
    }

    fn use_stream(&mut self, stream: Option<DeviceStream>) -> Result<()> {
        let (flushed, old) = (self.flush(), self.stream());
        self.borrowed = stream;
        if self.busy && old != self.stream() {
            // SAFETY: one is our own, and whoever made the other vouched for it.
            unsafe { self.library.context.order(old, self.stream()) }?;
        }
        self.busy |= stream.is_some();
        flushed
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        self.waiting.push(launch);
        if self.waiting.len() < MOST_WAITING { Ok(()) } else { self.flush() }
    }

    fn finish(&mut self) -> Result<Option<Fault>> {
        // What was launched before an error must still end, and must leave no fault behind.
        let flushed = self.flush();
        self.wait()?;
        // SAFETY: it was allocated with this size, and no kernel is running.
        if unsafe { self.alarm.handle.cast::<u64>().read_volatile() } == 0 {
            return flushed.map(|()| None);
        }
        let mut record = FaultRecord::default();
        // SAFETY: the record was allocated with this size.
        unsafe { self.read(bytemuck::bytes_of_mut(&mut record), self.places.fault) }?;
        self.clear_fault()?;
        let [_, tag, check, index] = record;
        flushed.map(|()| Some(Fault::new(tag as u32, Reg::from_u32(check as u32), index as i64)))
    }

    fn time(&mut self, work: &mut dyn FnMut(&mut dyn Queue) -> Result<()>) -> Result<Duration> {
        let context = self.library.context.clone();
        let event = || context.event(CUevent_flags::CU_EVENT_DEFAULT);
        let (start, end) = (event()?, event()?);
        let start = Arc::new(start);
        self.flush()?;
        self.opening = Some(start.clone());
        let done = work(self).and_then(|()| self.flush());
        self.open().and(done)?;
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
        // Work in flight uses the workspace, the fault record and the staging memory.
        let _ = self.wait();
    }
}
