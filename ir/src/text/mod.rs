//! The text form of graphs, `.tfir`, which `docs/text-ir.md` describes.

mod print;

pub use self::print::external_tensors;

/// The version on the first line of what is printed.
const VERSION: u32 = 1;
