//! The CPU's performance counters, on Linux.

use tenfuse_ir::{Result, error};
use tenfuse_runtime::Collector;

const NAMES: [&str; 4] = ["cycles", "instructions", "cache_misses", "branch_misses"];

/// Counts cycles, instructions, cache misses and branch misses in user code.
///
/// It counts on all the threads that the process has when it is made, so make it after compiling.
/// An idle worker spins for a moment, and those cycles count too.
pub struct HardwareCounters {
    /// For each thread, one for each of the names.
    counters: Vec<system::Counter>,
}

impl HardwareCounters {
    /// Starts counting, or says why this system cannot.
    pub fn new() -> Result<Self> {
        let counters = system::open().map_err(|cause| {
            error!(
                Device,
                "hardware counters are unavailable ({cause}): they need Linux, a CPU that shows \
                 them, which few virtual machines do, and kernel.perf_event_paranoid at 2 or less"
            )
        })?;
        Ok(Self { counters })
    }
}

impl Collector for HardwareCounters {
    fn counters(&self) -> Vec<String> {
        NAMES.map(String::from).into()
    }

    fn read(&mut self, totals: &mut [u64]) -> Result<()> {
        totals.fill(0);
        for (counter, position) in self.counters.iter_mut().zip((0..NAMES.len()).cycle()) {
            let count = system::read(counter);
            totals[position] +=
                count.map_err(|cause| error!(Device, "reading a counter: {cause}"))?;
        }
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::{fs, io};

    pub use perf_event::Counter;
    use perf_event::events::Hardware;

    pub fn open() -> io::Result<Vec<Counter>> {
        let events = [
            Hardware::CPU_CYCLES,
            Hardware::INSTRUCTIONS,
            Hardware::CACHE_MISSES,
            Hardware::BRANCH_MISSES,
        ];
        let mut counters = Vec::new();
        for task in fs::read_dir("/proc/self/task")? {
            let task = task?;
            let thread = task.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
            let start = |event| {
                let mut counter =
                    perf_event::Builder::new().kind(event).observe_pid(thread).build()?;
                counter.enable().map(|()| counter)
            };
            match events.into_iter().map(start).collect::<io::Result<Vec<_>>>() {
                Ok(started) => counters.extend(started),
                // The thread has ended since it was listed.
                Err(_) if !task.path().exists() => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(counters)
    }

    pub fn read(counter: &mut Counter) -> io::Result<u64> {
        // With more counters than the CPU has, each runs for only part of the time.
        let read = counter.read_count_and_time()?;
        let scaled = u128::from(read.count) * u128::from(read.time_enabled);
        Ok(scaled.checked_div(read.time_running.into()).unwrap_or(0) as u64)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::io;

    pub enum Counter {}

    pub fn open() -> io::Result<Vec<Counter>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn read(counter: &mut Counter) -> io::Result<u64> {
        match *counter {}
    }
}
