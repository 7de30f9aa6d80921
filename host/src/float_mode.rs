//! The thread's floating-point mode, which other libraries change.
//!
//! `torch.set_flush_denormal` and code built with `-ffast-math` turn on flush-to-zero for a thread,
//! and the threads that it starts inherit that. Results would then depend on who computed them.

use std::marker::PhantomData;

use self::register::{FLAGS, Mode, STANDARD, get, set};

/// While it lives, the thread rounds to nearest, keeps subnormals, and traps on nothing.
#[must_use]
pub struct StandardFloats {
    /// The mode to put back, if it was another.
    foreign: Option<Mode>,
    _thread: PhantomData<*const ()>,
}

impl StandardFloats {
    /// Sets the mode. This takes a few cycles if it is set already.
    pub fn enter() -> Self {
        let foreign = Some(get()).filter(|mode| mode & !FLAGS != STANDARD);
        if foreign.is_some() {
            set(STANDARD);
        }
        Self { foreign, _thread: PhantomData }
    }
}

impl Drop for StandardFloats {
    fn drop(&mut self) {
        self.foreign.into_iter().for_each(set);
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR.
    pub type Mode = u32;
    pub const STANDARD: Mode = 0x1f80;
    /// The bits that only record what has happened.
    pub const FLAGS: Mode = 0x3f;

    pub fn get() -> Mode {
        let mut mode = 0;
        // SAFETY: it writes four bytes to `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn set(mode: Mode) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller had.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR.
    pub type Mode = u64;
    pub const STANDARD: Mode = 0;
    pub const FLAGS: Mode = 0;

    pub fn get() -> Mode {
        let mode;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn set(mode: Mode) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller had.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Mode = u32;
    pub const STANDARD: Mode = 0;
    pub const FLAGS: Mode = 0;

    pub fn get() -> Mode {
        STANDARD
    }

    pub fn set(_: Mode) {}
}
