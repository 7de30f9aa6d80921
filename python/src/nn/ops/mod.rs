//! The operations, with a table for each file of `tenfuse/ops`. That file gives an operation its
//! defaults and its documentation.

mod control;
mod custom;
mod elementwise;
mod layers;
mod random;
mod reduce;
mod shape;

use super::table::Entry;

pub(super) const TABLES: &[&[Entry]] = &[
    control::TABLE,
    custom::TABLE,
    elementwise::TABLE,
    layers::TABLE,
    random::TABLE,
    reduce::TABLE,
    shape::TABLE,
];
