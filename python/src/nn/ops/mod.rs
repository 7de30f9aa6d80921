//! The operations, with a table for each file of `tenfuse/ops`. That file gives an operation its
//! defaults and its documentation.

mod control;
mod elementwise;
mod layers;
mod reduce;
mod shape;

use super::table::Entry;

pub(super) const TABLES: &[&[Entry]] =
    &[control::TABLE, elementwise::TABLE, layers::TABLE, reduce::TABLE, shape::TABLE];
