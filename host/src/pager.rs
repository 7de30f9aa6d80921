//! Giving tensors huge pages, and telling them about mapped files.

use bytes::Bytes;
use tenfuse_ir::pager::{self, Fill, Pager};
use tenfuse_ir::{Graph, Result};

use crate::{HostBuffer, Sources, release_pages};

struct System;

impl Pager for System {
    fn allocate(&self, len: usize, fill: Fill<'_>) -> Result<Bytes> {
        let mut buffer = HostBuffer::zeroed(len)?;
        fill(buffer.as_mut()).map(|()| Bytes::from_owner(buffer))
    }

    fn release(&self, bytes: &[u8]) {
        release_pages(bytes);
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        Sources::of_graph(graph).check()
    }
}

/// Makes every later tensor take its memory from a [`HostBuffer`].
///
/// [`open_file`](crate::open_file) calls this, so no file is mapped without it. Other callers gain
/// only speed, and should call it before they make large tensors.
pub fn install_pager() {
    pager::install(&System);
}
