//! Page-locked memory that copies to and from the host pass through.
//!
//! A copy from ordinary memory makes the host wait, and runs at a fraction of the bus's speed.

use std::ffi::c_void;
use std::sync::Arc;

use tenfuse_ir::Result;

use super::context::{Context, Owned};

/// The most that a queue pins. A call that copies more waits once for each so many bytes.
pub(super) const MOST_BYTES: usize = 64 << 20;
const LEAST_BYTES: usize = 64 << 10;
/// Each copy starts on a cache line.
const ALIGNMENT: usize = 64;

#[derive(Default)]
pub(super) struct Staging {
    memory: Option<Owned<*mut c_void>>,
    room: usize,
    /// What queued copies may still be using.
    used: usize,
}

impl Staging {
    /// Takes room for a copy, if that much is left.
    pub fn take(&mut self, bytes: usize) -> Option<*mut u8> {
        let memory = self.memory.as_ref().filter(|_| bytes <= self.room - self.used)?;
        let start = memory.handle.cast::<u8>().wrapping_add(self.used);
        self.used += bytes.next_multiple_of(ALIGNMENT);
        Some(start)
    }

    /// Makes all of it free again, once the queue has been waited for.
    pub fn reset(&mut self) {
        self.used = 0;
    }

    /// Takes room after [`Self::take`] has failed and the queue has been waited for. It grows, so
    /// that later calls need not wait halfway.
    pub fn take_afresh(&mut self, context: &Arc<Context>, bytes: usize) -> Result<*mut u8> {
        let room = (self.room + bytes).next_power_of_two().clamp(LEAST_BYTES, MOST_BYTES);
        if room > self.room {
            *self = Self::default();
            *self = Self { memory: Some(context.pin(room)?), room, used: 0 };
        }
        self.take(bytes)
            .ok_or_else(|| tenfuse_ir::error!(Internal, "no room to stage {bytes} bytes"))
    }
}
