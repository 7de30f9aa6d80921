//! GPU architectures, and the choices that generated code depends on.

use std::fmt;
use std::str::FromStr;

use tenfuse_ir::{Error, Result, error};

/// A compute capability, as ten times its major version plus its minor: `sm_90` is 90.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arch(pub u32);

impl Arch {
    /// The oldest that kernels are written for.
    pub(crate) const OLDEST: Self = Self(70);
    /// What listings are for when there is no device to ask.
    pub(crate) const DEFAULT: Self = Self(80);

    /// Whether its machine code runs on a device: one of the same major version, and no older.
    pub(crate) fn runs_on(self, device: Self) -> bool {
        self.0 / 10 == device.0 / 10 && self <= device
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = text.strip_prefix("sm_").filter(|rest| !rest.starts_with(['+', '0']));
        let arch = digits.and_then(|digits| digits.parse().ok()).map(Self);
        arch.filter(|arch| (Self::OLDEST..Self(1000)).contains(arch)).ok_or_else(|| {
            error!(
                Input,
                "'{text}' is not a CUDA architecture from {} on, such as sm_90",
                Self::OLDEST
            )
        })
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.0)
    }
}

/// What generators may depend on, besides the kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    pub arch: Arch,
    /// Whether f32 contractions may round their operands to TF32.
    pub tf32: bool,
}
