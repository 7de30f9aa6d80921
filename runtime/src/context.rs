//! What every instruction of a call shares: the device's queue, and the call's account of memory.

use smallvec::SmallVec;
use tenfuse_ir::kernel::Expr;
use tenfuse_ir::program::{Action, Call, Program};
use tenfuse_ir::{
    Address, Device, Error, Fault, Launch, Queue, Result, RunOptions, error, index_out_of_range,
};

/// An instruction: its function, and its position there.
pub(crate) type Site = (usize, usize);

/// A launch that checks indices, with its size arguments, kept until it is known to have passed.
pub(crate) type Checked = (Site, SmallVec<[i64; 8]>);

pub(crate) struct Context<'a> {
    pub program: &'a Program,
    pub device: &'a dyn Device,
    pub queue: &'a mut dyn Queue,
    pub options: &'a RunOptions,
    /// A launch's tag is its position here.
    pub checked: &'a mut Vec<Checked>,
    /// The bytes that the call holds, and the most that it has held.
    pub held: usize,
    pub peak: usize,
    /// The bytes that have been copied to, from or within the device.
    pub copied: usize,
    /// Set when an error has been given its node, so that it gets no other.
    pub located: bool,
}

impl Context<'_> {
    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        let held = self.held.saturating_add(bytes);
        self.options.check_memory(held)?;
        (self.held, self.peak) = (held, self.peak.max(held));
        Ok(())
    }

    pub fn refund(&mut self, bytes: usize) {
        self.held = self.held.saturating_sub(bytes);
    }

    /// The launch for a call, tagged so that a fault can be traced to it.
    pub fn tagged<'b>(
        &mut self,
        site: Site,
        call: &Call,
        buffers: &'b [Address],
        sizes: &'b [i64],
    ) -> Launch<'b> {
        let tag = self.checked.len() as u32;
        if !call.checks.is_empty() {
            self.checked.push((site, sizes.into()));
        }
        Launch::new(call.kernel, buffers, sizes, tag)
    }

    /// Waits for queued work, and fails if an index in it was out of range.
    pub fn settle(&mut self) -> Result<()> {
        let fault = self.queue.finish().map(|fault| fault.map(|fault| self.explain(fault)));
        self.checked.clear();
        self.located |= matches!(fault, Ok(Some(_)));
        fault?.map_or(Ok(()), Err)
    }

    fn explain(&self, fault: Fault) -> Error {
        let explained = || {
            let ((function, position), sizes) = self.checked.get(fault.tag as usize)?;
            let Action::Launch(call) = &self.program.functions[*function].code[*position].action
            else {
                return None;
            };
            let (_, origin) = call.checks.iter().find(|(reg, _)| *reg == fault.check)?;
            let Expr::Check { extent, .. } =
                &self.program.kernels[call.kernel].body[fault.check].expr
            else {
                return None;
            };
            Some(index_out_of_range(origin, fault.index, extent.evaluate_params(sizes)?))
        };
        explained().unwrap_or_else(|| error!(Internal, "the device reported {fault:?}"))
    }

    /// Reads what has been computed, unless a fault has made it meaningless.
    ///
    /// # Safety
    /// As [`Queue::read`].
    pub unsafe fn read(&mut self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the contracts are the same.
        unsafe { self.read_all(&mut [(to, from)]) }
    }

    /// As [`Context::read`] for each pair.
    ///
    /// # Safety
    /// As [`Queue::read`].
    pub unsafe fn read_all(&mut self, reads: &mut [(&mut [u8], Address)]) -> Result<()> {
        if reads.is_empty() {
            return Ok(());
        }
        self.copied += reads.iter().map(|(to, _)| to.len()).sum::<usize>();
        // SAFETY: the contracts are the same.
        unsafe { self.queue.read_all(reads) }?;
        // Reading has waited already, so this costs no second wait.
        if self.checked.is_empty() { Ok(()) } else { self.settle() }
    }

    /// # Safety
    /// As [`Queue::write`].
    pub unsafe fn write(&mut self, to: Address, from: &[u8]) -> Result<()> {
        self.copied += from.len();
        // SAFETY: the contracts are the same.
        if from.is_empty() { Ok(()) } else { unsafe { self.queue.write(to, from) } }
    }

    /// # Safety
    /// As [`Queue::copy`].
    pub unsafe fn copy(&mut self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.copied += bytes;
        if bytes == 0 {
            return Ok(());
        }
        if self.device.is_host() {
            // SAFETY: the addresses are pointers, and every launch has ended.
            unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes) };
            return Ok(());
        }
        // SAFETY: the contracts are the same.
        unsafe { self.queue.copy(to, from, bytes) }
    }
}
