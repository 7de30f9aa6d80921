//! The driver's error codes, and failures that say more than a code.

use std::ffi::CStr;

macro_rules! codes {
    ($($variant:ident = $number:literal, $name:literal, $text:literal;)*) => {
        /// A `CUresult` other than success.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Code {
            $($variant = $number,)*
        }

        /// The name and the description of a `CUresult`.
        pub fn describe(result: i32) -> Option<(&'static CStr, &'static CStr)> {
            match result {
                0 => Some((c"CUDA_SUCCESS", c"no error")),
                $($number => Some(($name, $text)),)*
                _ => None,
            }
        }
    };
}

codes! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"initialization error";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"device kernel image is invalid";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"no kernel image suits the device";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"device not ready";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"illegal memory access";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"misaligned address";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"launch failure";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"operation not supported";
}

/// The code that the caller gets, and the explanation that goes to standard error.
#[derive(Clone, Debug)]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

impl Code {
    pub fn because(self, message: impl ToString) -> Failure {
        Failure { code: self, message: message.to_string() }
    }
}

impl Failure {
    /// Says where the failure happened.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        self.code.because(format!("{place}: {}", self.message))
    }
}

/// Returns a failure unless a condition holds.
macro_rules! require {
    ($condition:expr, $code:ident, $($message:tt)*) => {
        if !$condition {
            return Err($crate::error::Code::$code.because(format!($($message)*)));
        }
    };
}
pub(crate) use require;
