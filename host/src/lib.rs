//! What tenfuse asks of the operating system: memory, mapped files, and the process's settings.
//!
//! This crate is internal: use `tenfuse`, which re-exports what is stable.

mod buffer;
mod cache;
mod float_mode;
mod mapped;
mod pager;
mod system;
mod team;
mod threads;

pub use buffer::HostBuffer;
pub use cache::cache_folder;
pub use float_mode::StandardFloats;
pub use mapped::{Hold, Sources, open_file, release as release_pages};
pub use pager::install_pager;
pub use system::{
    is_file_backed, peak_resident_bytes, processor_model, release_file_backed, trim_heap,
};
pub use team::{Loan, Team};
pub use threads::{MOST_THREADS, default_threads};
