//! What bounds one call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Result, ensure};

/// Stops running calls from another thread. Clones share their state.
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    /// Makes a token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes every call that has this token fail, once its current kernel ends.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether it has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// The limits of one call. By default only the depth of nested calls is limited.
#[derive(Clone, Debug)]
pub struct RunOptions {
    cancel: [Option<CancelToken>; 2],
    memory_limit: usize,
    depth_limit: usize,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self { cancel: [None, None], memory_limit: usize::MAX, depth_limit: 1000 }
    }
}

impl RunOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets a token stop the call.
    #[must_use]
    pub fn cancel_token(mut self, token: &CancelToken) -> Self {
        self.cancel[0] = Some(token.clone());
        self
    }

    /// Lets another token stop it as well.
    #[doc(hidden)]
    #[must_use]
    pub fn second_cancel_token(mut self, token: &CancelToken) -> Self {
        self.cancel[1] = Some(token.clone());
        self
    }

    /// Fails the call before its intermediate values and outputs take more than this many bytes.
    /// Weights, inputs on the host and the scratch space of kernels are not counted.
    #[must_use]
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Limits how deeply functions, branches and loop bodies may nest. The default is 1,000.
    #[must_use]
    pub fn depth_limit(self, depth: usize) -> Self {
        Self { depth_limit: depth, ..self }
    }

    /// Fails if the call has been cancelled.
    #[doc(hidden)]
    pub fn check_cancel(&self) -> Result<()> {
        let cancelled = self.cancel.iter().flatten().any(CancelToken::is_cancelled);
        ensure!(!cancelled, Cancelled, "the call was cancelled");
        Ok(())
    }

    /// Fails if the call may not hold this many bytes.
    #[doc(hidden)]
    pub fn check_memory(&self, bytes: usize) -> Result<()> {
        let limit = self.memory_limit;
        ensure!(bytes <= limit, Memory, "{bytes} bytes of memory are over the limit of {limit}");
        Ok(())
    }

    /// Fails if the call may not nest this deeply.
    #[doc(hidden)]
    pub fn check_depth(&self, depth: usize) -> Result<()> {
        let limit = self.depth_limit;
        ensure!(depth <= limit, Input, "calls are nested deeper than the limit of {limit}");
        Ok(())
    }
}
