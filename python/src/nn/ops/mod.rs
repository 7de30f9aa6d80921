//! The operations, with a table for each file of `tenfuse/ops`. That file gives an operation its
//! defaults and its documentation.

mod control;
mod custom;
mod elementwise;
mod layers;
mod quantized;
mod random;
mod recurrent;
mod reduce;
mod sequence;
mod shape;
mod signal;
mod trigonometry;
mod vision;

use super::table::Entry;

pub(super) const TABLES: &[&[Entry]] = &[
    control::TABLE,
    custom::TABLE,
    elementwise::TABLE,
    layers::TABLE,
    quantized::TABLE,
    random::TABLE,
    recurrent::TABLE,
    reduce::TABLE,
    sequence::TABLE,
    shape::TABLE,
    signal::TABLE,
    trigonometry::TABLE,
    vision::TABLE,
];
