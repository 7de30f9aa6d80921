//! The tensors of an object, as the machine reads them.

use std::ops::Range;
use std::sync::Arc;

use tenfuse_host::{HostBuffer, is_file_backed, release_file_backed};
use tenfuse_ir::{Result, Tensor};
use tenfuse_runtime_cpu::image::Stored;

/// How much is copied before its source is released: one huge page.
const CHUNK: usize = 2 << 20;

/// The bytes of every tensor, of which the first may have moved.
pub struct Weights {
    all: &'static [u8],
    moved: Arc<HostBuffer>,
}

struct Slice(Arc<HostBuffer>, Range<usize>);

impl AsRef<[u8]> for Slice {
    fn as_ref(&self) -> &[u8] {
        &(*self.0).as_ref()[self.1.clone()]
    }
}

impl Weights {
    /// Moves the first `moving` bytes to memory that can have huge pages, which a file seldom gets.
    pub fn new(all: &'static [u8], moving: usize) -> Result<Self> {
        let mut moved = HostBuffer::zeroed(moving)?;
        let source = &all[..moving];
        let releasable = moving >= CHUNK && is_file_backed(source);
        for (to, from) in moved.as_mut().chunks_mut(CHUNK).zip(source.chunks(CHUNK)) {
            to.copy_from_slice(from);
            if releasable {
                // SAFETY: the bytes lie in a file, and neither the loader nor we write to them.
                unsafe { release_file_backed(from) };
            }
        }
        Ok(Self { all, moved: Arc::new(moved) })
    }

    pub fn tensor(&self, Stored { dtype, shape, offset }: &Stored) -> Result<Tensor> {
        let range = *offset..offset + Tensor::bytes_needed(*dtype, shape)?;
        match range.end <= self.moved.len() {
            true => Tensor::from_owner(*dtype, shape, Slice(self.moved.clone(), range)),
            false => Tensor::from_owner(*dtype, shape, &self.all[range]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_weights_leaves_their_source_readable() {
        static IN_FILE: [u8; 2 * CHUNK] = [7; _];
        let anonymous = vec![7; 2 * CHUNK].leak();
        assert_eq!(is_file_backed(&IN_FILE), cfg!(any(target_os = "linux", windows)));
        for source in [&IN_FILE, &*anonymous] {
            let weights = Weights::new(source, source.len()).unwrap();
            assert!((*weights.moved).as_ref().iter().chain(source).all(|&byte| byte == 7));
        }
    }
}
