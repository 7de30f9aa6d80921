//! Streams and events.

use super::Out;
use super::capture::Frontier;
use super::state::{self, Handle, State};
use crate::error::{Code, Result, require};

/// The stream that synchronises with every blocking one.
pub const LEGACY: Handle = 0;

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

pub struct Stream {
    pub blocking: bool,
}

pub struct Event {
    timed: bool,
    record: Record,
}

/// Where an event was last recorded.
#[derive(Clone)]
enum Record {
    Never,
    At { clock: u64 },
    Captured { capture: Handle, after: Frontier },
}

impl State {
    fn wait_for_stream(&mut self, stream: Handle) -> Result {
        if let Some(capture) = self.capture_of(stream)? {
            return Err(capture.invalidate(Code::CaptureUnsupported, "the stream is capturing"));
        }
        self.may_block()
    }

    /// The clock when an event was recorded, if it has been.
    fn wait_for_event(&mut self, event: Handle) -> Result<Option<u64>> {
        match self.events.get(event)?.record {
            Record::Never => Ok(None),
            Record::At { clock } => self.may_block().map(|()| Some(clock)),
            Record::Captured { capture, .. } => {
                let why = "the event was recorded during capture";
                Err(match self.captures.get(capture) {
                    Ok(capture) => capture.invalidate(Code::CapturedEvent, why),
                    Err(_) => Code::InvalidValue.because(why),
                })
            }
        }
    }
}

fn elapsed(milliseconds: Out<f32>, start: Handle, end: Handle) -> Result {
    let mut state = state::current()?;
    let mut clock = |event| {
        require!(state.events.get(event)?.timed, InvalidHandle, "the event has timing disabled");
        state.wait_for_event(event)?.ok_or(Code::InvalidHandle.because("the event is not recorded"))
    };
    // Every operation takes a microsecond, so that nobody mistakes this for a measurement.
    milliseconds.set((clock(end)? as i64 - clock(start)? as i64) as f32 / 1000.0)
}

exports! {
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) {
        let blocking = flags & STREAM_NON_BLOCKING == 0;
        stream.set(state::current()?.streams.add(Stream { blocking }))
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        let mut state = state::current()?;
        state.captures.0.retain(|_, capture| capture.origin != stream);
        state.streams.remove(stream).map(drop)
    }

    fn cuStreamSynchronize(stream: Handle) {
        state::current()?.wait_for_stream(stream)
    }

    fn cuStreamQuery(stream: Handle) {
        state::current()?.wait_for_stream(stream)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        let mut state = state::current()?;
        let record = state.events.get(event)?.record.clone();
        let blocking = stream == LEGACY || state.streams.get(stream)?.blocking;
        match (record, state.capture_of(stream)?) {
            (Record::At { .. }, Some(capture)) => {
                Err(capture.invalidate(Code::CaptureIsolation, "the event is outside the capture"))
            }
            (Record::Captured { capture, .. }, Some(own)) if own.handle != capture => {
                Err(own.invalidate(Code::CaptureMerge, "the event is in another capture"))
            }
            (Record::Captured { capture, after }, _) => {
                state.captures.get(capture)?.join(stream, blocking, after)
            }
            _ => Ok(()),
        }
    }

    fn cuEventCreate(event: Out<Handle>, flags: u32) {
        let timed = flags & EVENT_DISABLE_TIMING == 0;
        event.set(state::current()?.events.add(Event { timed, record: Record::Never }))
    }

    fn cuEventDestroy_v2(event: Handle) {
        state::current()?.events.remove(event).map(drop)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        let mut state = state::current()?;
        let record = match state.capture_of(stream)? {
            Some(it) => Record::Captured { capture: it.handle, after: it.frontier(stream) },
            None => Record::At { clock: state.clock },
        };
        state.events.get(event)?.record = record;
        Ok(())
    }

    fn cuEventSynchronize(event: Handle) {
        state::current()?.wait_for_event(event).map(drop)
    }

    fn cuEventQuery(event: Handle) {
        state::current()?.wait_for_event(event).map(drop)
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) {
        elapsed(milliseconds, start, end)
    }

    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) {
        elapsed(milliseconds, start, end)
    }
}
