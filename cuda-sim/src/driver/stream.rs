//! Streams and events. Work has ended by the time it is submitted, so nothing has to wait.

use super::Out;
use super::state::{self, Guard, Handle};
use crate::error::{Code, Result, require};

/// The stream that always exists.
pub const LEGACY: Handle = 0;

const EVENT_DISABLE_TIMING: u32 = 2;

pub struct Event {
    timed: bool,
    /// The clock when it was last recorded.
    recorded: Option<u64>,
}

/// The state, for a call on a stream.
pub fn on(stream: Handle) -> Result<Guard> {
    let mut state = state::current()?;
    if stream != LEGACY {
        state.streams.get(stream)?;
    }
    Ok(state)
}

fn elapsed(milliseconds: Out<f32>, start: Handle, end: Handle) -> Result {
    let mut state = state::current()?;
    let mut clock = |event| {
        let Event { timed, recorded } = *state.events.get(event)?;
        require!(timed, InvalidHandle, "the event has timing disabled");
        recorded.ok_or(Code::InvalidHandle.because("the event is not recorded"))
    };
    // Every operation takes a microsecond, so that nobody mistakes this for a measurement.
    milliseconds.set((clock(end)? as i64 - clock(start)? as i64) as f32 / 1000.0)
}

exports! {
    fn cuStreamCreate(stream: Out<Handle>, _flags: u32) {
        stream.set(state::current()?.streams.add(()))
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        state::current()?.streams.remove(stream)
    }

    fn cuStreamSynchronize(stream: Handle) {
        on(stream).map(drop)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        on(stream)?.events.get(event).map(drop)
    }

    fn cuEventCreate(event: Out<Handle>, flags: u32) {
        let timed = flags & EVENT_DISABLE_TIMING == 0;
        event.set(state::current()?.events.add(Event { timed, recorded: None }))
    }

    fn cuEventDestroy_v2(event: Handle) {
        state::current()?.events.remove(event).map(drop)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        let mut state = on(stream)?;
        state.events.get(event)?.recorded = Some(state.clock);
        Ok(())
    }

    fn cuEventSynchronize(event: Handle) {
        state::current()?.events.get(event).map(drop)
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) {
        elapsed(milliseconds, start, end)
    }

    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) {
        elapsed(milliseconds, start, end)
    }
}
