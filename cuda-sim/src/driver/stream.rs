//! Streams and events.

use std::sync::Arc;

use super::Out;
use super::backlog::{Backlog, Mark};
use super::counts::{Counter, count};
use super::state::{self, Handle};
use crate::error::{Code, Result, require};

/// The stream that always exists. The null handle names it too.
pub const LEGACY: Handle = 1;

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

pub struct Event {
    timed: bool,
    /// Where it was last recorded.
    recorded: Option<Mark>,
}

/// A stream, ready for more work. The default stream and the blocking ones wait for each other.
pub fn on(stream: Handle) -> Result<Arc<Backlog>> {
    let mut state = state::current()?;
    let legacy = state.legacy.clone();
    if stream <= LEGACY {
        let blocking = state.streams.0.values().filter(|other| other.blocks);
        blocking.for_each(|other| legacy.wait_for(other.mark()));
        return Ok(legacy);
    }
    let backlog = state.streams.get(stream)?.clone();
    if backlog.blocks {
        backlog.wait_for(legacy.mark());
    }
    Ok(backlog)
}

/// Makes the host wait, and reports any fault of the work.
pub fn wait(marks: impl IntoIterator<Item = Mark>) -> Result {
    count(Counter::Waits, 1);
    marks.into_iter().for_each(|mark| mark.reach());
    state::current().map(drop)
}

fn recorded(event: Handle) -> Result<Option<Mark>> {
    Ok(state::current()?.events.get(event)?.recorded.clone())
}

fn elapsed(milliseconds: Out<f32>, start: Handle, end: Handle) -> Result {
    let clock = |event| {
        require!(
            state::current()?.events.get(event)?.timed,
            InvalidHandle,
            "the event has timing disabled"
        );
        let mark =
            recorded(event)?.ok_or(Code::InvalidHandle.because("the event is not recorded"))?;
        require!(mark.is_reached(), NotReady, "nothing has waited for the event");
        Ok(mark.clock as i64)
    };
    // Every operation takes a microsecond, so that nobody mistakes this for a measurement.
    milliseconds.set((clock(end)? - clock(start)?) as f32 / 1000.0)
}

exports! {
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) {
        stream.set(state::current()?.streams.add(Backlog::new(flags & STREAM_NON_BLOCKING == 0)))
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        // Its work still happens.
        let backlog = state::current()?.streams.remove(stream)?;
        backlog.mark().reach();
        Ok(())
    }

    fn cuStreamSynchronize(stream: Handle) {
        wait([on(stream)?.mark()])
    }

    fn cuCtxSynchronize() {
        let state = state::current()?;
        let marks = Vec::from_iter(state.streams.0.values().chain([&state.legacy]).map(Backlog::mark));
        drop(state);
        wait(marks)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        let backlog = on(stream)?;
        recorded(event)?.into_iter().for_each(|mark| backlog.wait_for(mark));
        Ok(())
    }

    fn cuEventCreate(event: Out<Handle>, flags: u32) {
        let timed = flags & EVENT_DISABLE_TIMING == 0;
        event.set(state::current()?.events.add(Event { timed, recorded: None }))
    }

    fn cuEventDestroy_v2(event: Handle) {
        state::current()?.events.remove(event).map(drop)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        let mark = on(stream)?.mark();
        state::current()?.events.get(event)?.recorded = Some(mark);
        Ok(())
    }

    fn cuEventSynchronize(event: Handle) {
        wait(recorded(event)?)
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) {
        elapsed(milliseconds, start, end)
    }

    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) {
        elapsed(milliseconds, start, end)
    }
}
