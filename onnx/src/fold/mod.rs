//! Finding the values that depend on constants and input sizes alone.
//!
//! Operators are imported into primitives whatever their operands are, so folding is written once
//! for each primitive and not for each operator. The nodes that a fold replaces are left dead.

mod demand;
mod folder;
mod measure;
mod possible;
mod presume;
mod ratio;
mod symbolic;

pub(crate) use self::folder::{Assumed, Folder, SMALL, Want};
pub(crate) use self::measure::Entry;
pub(crate) use self::presume::{Doubt, Presumed, Presumptions};
pub(crate) use self::ratio::{Known, Ratio, whole};
