//! Finding accesses to shared memory that no barrier orders.
//!
//! This compares accesses and not results, so it does not depend on the order in which threads
//! run, and atomics do not disturb it.

/// `sim::Access` in `scheduler.h`.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Access {
    Read,
    Write,
    Atomic,
}

impl Access {
    const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Atomic];

    pub fn name(self) -> &'static str {
        ["read", "write", "atomic update"][self as usize]
    }
}

/// Stands for more than one thread or warp.
const SEVERAL: u16 = u16::MAX;

/// Who made an access, and when.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    /// Grows at each `__syncthreads` and each new block. It is never 0.
    pub phase: u32,
    /// Grows at each `__syncwarp`.
    pub warp_phase: u32,
    pub warp: u16,
    pub thread: u16,
}

impl Stamp {
    fn is_unordered_with(self, now: Self) -> bool {
        self.phase == now.phase
            && (self.warp != now.warp
                || self.thread != now.thread && self.warp_phase == now.warp_phase)
    }

    fn merge(&mut self, now: Self) {
        if !self.is_unordered_with(now) {
            *self = now;
        } else if self.warp == now.warp {
            self.thread = SEVERAL;
        } else {
            self.warp = SEVERAL;
        }
    }
}

/// The latest accesses of each kind to each byte.
#[derive(Default)]
pub struct History(Vec<[Stamp; 3]>);

impl History {
    /// Records an access, or returns the kind of an earlier one that it races with.
    pub fn record(
        &mut self,
        offset: usize,
        bytes: usize,
        access: Access,
        now: Stamp,
    ) -> Option<Access> {
        if self.0.len() < offset + bytes {
            self.0.resize(offset + bytes, Default::default());
        }
        for stamps in &mut self.0[offset..offset + bytes] {
            for earlier in Access::ALL {
                let conflicts = earlier != access || access == Access::Write;
                if conflicts && stamps[earlier as usize].is_unordered_with(now) {
                    return Some(earlier);
                }
            }
            stamps[access as usize].merge(now);
        }
        None
    }
}
