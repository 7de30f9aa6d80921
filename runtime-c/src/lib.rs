//! `libtenfuse_rt.a`: the C library that runs models which tenfuse compiled ahead of time.
//!
//! `include/tenfuse.h` is its interface, and gives the contract of each function. A test holds that
//! header to the definitions here. The library contains no compiler, and maps no executable memory.

mod api;
mod call;
mod features;
#[cfg(test)]
mod header;
mod load;
mod model;
mod pointer;
mod status;
mod types;
mod weights;
