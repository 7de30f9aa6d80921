//! A device that runs kernels on the CPU, records its allocations, and fails on request.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tenfuse_host::HostBuffer;
use tenfuse_ir::{Address, Device, Fault, Launch, Memory, Queue, Result, ensure};

/// Where a device's memory is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Host,
    /// As on a GPU: an address is no pointer, so only the queue can reach the memory.
    Apart,
    /// The same, with an allocation for each buffer.
    Isolated,
}

pub const PLACES: [Place; 3] = [Place::Host, Place::Apart, Place::Isolated];

/// An address with this bit set crashes whoever takes it for a pointer.
const FOREIGN: Address = 1 << 54;

#[derive(Default)]
pub struct Log {
    /// The size of each allocation so far.
    pub allocations: Vec<usize>,
    /// The bytes that have not been freed.
    pub live: usize,
    /// Allocations of more bytes fail.
    pub largest: Option<usize>,
    pub fails_launches: bool,
}

#[derive(Clone, Default)]
pub struct SharedLog(Arc<Mutex<Log>>);

impl SharedLog {
    pub fn get(&self) -> MutexGuard<'_, Log> {
        self.0.lock().unwrap()
    }
}

pub struct Watched {
    pub cpu: Box<dyn Device>,
    pub place: Place,
    pub log: SharedLog,
}

// SAFETY: on the host each address is that of a `HostBuffer`, and the CPU runs kernels and tasks.
unsafe impl Device for Watched {
    fn name(&self) -> &str {
        "watched"
    }

    fn is_host(&self) -> bool {
        self.place == Place::Host
    }

    fn isolates_buffers(&self) -> bool {
        self.place == Place::Isolated
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let mut log = self.log.get();
        ensure!(log.largest.is_none_or(|most| bytes <= most), Memory, "the device is full");
        log.allocations.push(bytes);
        log.live += bytes;
        // A float that is read before it is written is then NaN.
        let mut buffer = HostBuffer::zeroed(bytes)?;
        buffer.as_mut().fill(0xff);
        let mark = if self.is_host() { 0 } else { FOREIGN };
        Ok(Box::new(Allocation { buffer, bytes, mark, log: self.log.clone() }))
    }

    fn threads(&self) -> usize {
        self.cpu.threads()
    }

    fn run_tasks(&self, tasks: usize, body: &(dyn Fn(usize) + Sync)) {
        self.cpu.run_tasks(tasks, body);
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        let (cpu, log) = (self.cpu.queue()?, self.log.clone());
        Ok(Box::new(WatchedQueue { cpu, is_host: self.is_host(), log }))
    }
}

struct Allocation {
    buffer: HostBuffer,
    bytes: usize,
    mark: Address,
    log: SharedLog,
}

impl Memory for Allocation {
    fn address(&self) -> Address {
        self.buffer.address() | self.mark
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.log.get().live -= self.bytes;
    }
}

struct WatchedQueue {
    cpu: Box<dyn Queue>,
    is_host: bool,
    log: SharedLog,
}

impl WatchedQueue {
    fn pointer(&self, address: Address) -> Address {
        assert_eq!(address & FOREIGN == 0, self.is_host, "{address:#x} is not on this device");
        address & !FOREIGN
    }
}

impl Queue for WatchedQueue {
    unsafe fn write(&mut self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.cpu.write(self.pointer(to), from) }
    }

    unsafe fn read(&mut self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.cpu.read(to, self.pointer(from)) }
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        ensure!(!self.log.get().fails_launches, Device, "the device is broken");
        let pointers: Vec<Address> = launch.buffers.iter().map(|&at| self.pointer(at)).collect();
        let launch = Launch::new(launch.kernel, &pointers, launch.sizes, launch.tag);
        // SAFETY: the contracts are the same.
        unsafe { self.cpu.launch(launch) }
    }

    fn finish(&mut self) -> Result<Option<Fault>> {
        self.cpu.finish()
    }

    fn time(&mut self, work: &mut dyn FnMut(&mut dyn Queue) -> Result<()>) -> Result<Duration> {
        work(self).map(|()| Duration::ZERO)
    }
}
