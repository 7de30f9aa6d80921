//! Surviving a read of a mapped file that has been cut short, for which the system sends SIGBUS.

use std::sync::atomic::Ordering;
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

use libc::{SA_ONSTACK, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGBUS, c_int, c_void, sigaction, siginfo_t};

use super::Mapping;

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The code for a read past the end of a mapped file. On Apple silicon every bus error has the code
/// for misalignment.
const PAST_THE_END: c_int = match cfg!(all(target_vendor = "apple", target_arch = "aarch64")) {
    true => libc::BUS_ADRALN,
    false => libc::BUS_ADRERR,
};

/// What handles the signals that are not about our mappings.
static PREVIOUS: OnceLock<sigaction> = OnceLock::new();

pub(super) fn install() {
    static ONCE: Once = Once::new();
    // SAFETY: zeros are a valid `sigaction`, and `handle` has the signature that the flags promise.
    ONCE.call_once(|| unsafe {
        let mut action: sigaction = mem::zeroed();
        sigaction(SIGBUS, ptr::null(), &raw mut action);
        PREVIOUS.get_or_init(|| action);
        action.sa_sigaction = handle as Handler as usize;
        action.sa_flags = SA_SIGINFO | SA_ONSTACK;
        sigaction(SIGBUS, &raw const action, ptr::null_mut());
    });
}

unsafe extern "C" fn handle(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the system passes a valid description, which has an address if it is of a fault.
    let address = unsafe { ((*info).si_code == PAST_THE_END).then(|| (*info).si_addr()) };
    // A fault comes from the thread's own read, and none is made while the list is locked.
    if address.and_then(|address| Mapping::at(address.addr())).is_some_and(|it| it.blank()) {
        return;
    }
    let Some(previous) = PREVIOUS.get() else { return };
    // SAFETY: the earlier action is called as its flags say, or put back to take its course.
    unsafe {
        match previous.sa_sigaction {
            SIG_DFL | SIG_IGN => {
                sigaction(signal, previous, ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

impl Mapping {
    /// Puts zeros in place of the file, so that the read can go on, and says whether that worked.
    fn blank(&self) -> bool {
        self.is_lost.store(true, Ordering::Release);
        let (start, len) = (self.map.as_ptr().cast_mut().cast(), self.map.len());
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the range is this mapping's own, and stays readable.
        unsafe { libc::mmap(start, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    }
}
