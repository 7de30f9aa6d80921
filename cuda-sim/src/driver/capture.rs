//! Capturing a stream into a graph, what is forbidden meanwhile, and replay.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::thread::{self, ThreadId};

use super::Out;
use super::state::{self, Handle, State};
use super::stream::LEGACY;
use super::work::{Work, submit};
use crate::error::{Code, Failure, Result, require};

// Values of `CUstreamCaptureMode`.
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static GRAPH_LAUNCHES: Cell<u64> = const { Cell::new(0) });

/// For each stream, how many operations had been captured when it last added one that comes before
/// some point.
pub type Frontier = BTreeMap<Handle, usize>;

/// A capture in progress.
pub struct Capture {
    pub handle: Handle,
    pub origin: Handle,
    thread: ThreadId,
    mode: u32,
    invalidated: bool,
    has_blocking_stream: bool,
    operations: Vec<Work>,
    /// The streams that take part, and what the next operation of each comes after.
    streams: BTreeMap<Handle, Frontier>,
}

impl Capture {
    pub fn record(&mut self, stream: Handle, operations: &[Work]) {
        self.operations.extend_from_slice(operations);
        self.streams.entry(stream).or_default().insert(stream, self.operations.len());
    }

    pub fn frontier(&self, stream: Handle) -> Frontier {
        self.streams[&stream].clone()
    }

    /// Makes a stream take part, if it does not yet, and wait for some operations.
    pub fn join(&mut self, stream: Handle, blocking: bool, after: Frontier) -> Result {
        if stream == LEGACY {
            return Err(self.invalidate(Code::CaptureImplicit, "the legacy stream cannot capture"));
        }
        self.has_blocking_stream |= blocking;
        let frontier = self.streams.entry(stream).or_default();
        for (other, count) in after {
            let seen = frontier.entry(other).or_default();
            *seen = count.max(*seen);
        }
        Ok(())
    }

    pub fn invalidate(&mut self, code: Code, why: &str) -> Failure {
        self.invalidated = true;
        code.because(why)
    }
}

impl State {
    /// The capture that work on a stream goes to. It fails if the stream cannot take work now.
    pub fn capture_of(&mut self, stream: Handle) -> Result<Option<&mut Capture>> {
        if stream == LEGACY {
            let why = "the legacy stream is used while a blocking stream is capturing";
            self.forbid(Code::CaptureImplicit, why, |capture| capture.has_blocking_stream)?;
            return Ok(None);
        }
        self.streams.get(stream)?;
        let capture = self.captures.0.values_mut().find(|it| it.streams.contains_key(&stream));
        let invalidated = capture.as_ref().is_some_and(|capture| capture.invalidated);
        require!(!invalidated, CaptureInvalidated, "an earlier error invalidated the capture");
        Ok(capture)
    }

    /// Fails if any capture objects, and invalidates those that do.
    pub fn forbid(&mut self, code: Code, why: &str, objects: impl Fn(&Capture) -> bool) -> Result {
        let mut result = Ok(());
        for capture in self.captures.0.values_mut().filter(|capture| objects(capture)) {
            result = Err(capture.invalidate(code, why));
        }
        result
    }

    /// Fails if a capture's mode forbids this thread to allocate or to wait for the device.
    pub fn may_block(&mut self) -> Result {
        self.forbid(Code::CaptureUnsupported, "this call is not allowed during capture", |it| {
            it.mode == GLOBAL || it.mode != RELAXED && it.thread == thread::current().id()
        })
    }

    fn find_capture(&self, stream: Handle) -> Option<&Capture> {
        self.captures.0.values().find(|capture| capture.streams.contains_key(&stream))
    }
}

exports! {
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        let mut state = state::current()?;
        require!(stream != LEGACY, CaptureUnsupported, "the legacy stream cannot capture");
        require!(state.capture_of(stream)?.is_none(), IllegalState, "it is already capturing");
        let capture = Capture {
            handle: 0,
            origin: stream,
            thread: thread::current().id(),
            mode,
            invalidated: false,
            has_blocking_stream: state.streams.get(stream)?.blocking,
            operations: Vec::new(),
            streams: [(stream, Frontier::new())].into(),
        };
        let handle = state.captures.add(capture);
        state.captures.get(handle)?.handle = handle;
        Ok(())
    }

    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) {
        status.set(state::current()?.find_capture(stream).map_or(0, |it| 1 + u32::from(it.invalidated)))
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let mut state = state::current()?;
        let capture = state.find_capture(stream);
        let capture = capture.ok_or(Code::IllegalState.because("the stream is not capturing"))?;
        require!(capture.origin == stream, CaptureUnmatched, "capture began on another stream");
        let same_thread = capture.mode == RELAXED || capture.thread == thread::current().id();
        require!(same_thread, CaptureWrongThread, "capture began on another thread");
        let handle = capture.handle;
        let Capture { invalidated, streams, operations, .. } = state.captures.remove(handle)?;
        require!(!invalidated, CaptureInvalidated, "an earlier error invalidated the capture");
        let joined = streams.iter().all(|(fork, own)| own.get(fork) == streams[&stream].get(fork));
        require!(joined, CaptureUnjoined, "a forked stream was not joined");
        graph.set(state.graphs.add(operations.into()))
    }

    fn cuGraphDestroy(graph: Handle) {
        state::current()?.graphs.remove(graph).map(drop)
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) {
        let mut state = state::current()?;
        let operations = state.graphs.get(graph)?.clone();
        executable.set(state.executables.add(operations))
    }

    fn cuGraphExecDestroy(executable: Handle) {
        state::current()?.executables.remove(executable).map(drop)
    }

    fn cuGraphUpload(executable: Handle, _stream: Handle) {
        state::current()?.executables.get(executable).map(drop)
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        let mut state = state::current()?;
        if let Some(capture) = state.capture_of(stream)? {
            return Err(capture.invalidate(Code::CaptureUnsupported, "the stream is capturing"));
        }
        let operations = state.executables.get(executable)?.clone();
        drop(state);
        GRAPH_LAUNCHES.set(GRAPH_LAUNCHES.get() + 1);
        submit(stream, &operations)
    }

    // Not the driver's: it lets a test see that this thread's work was replayed.
    fn cudaSimGraphLaunches(count: Out<u64>) {
        count.set(GRAPH_LAUNCHES.get())
    }
}
