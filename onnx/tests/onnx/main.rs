//! Tests of the importer, on models that are built here and run by the interpreter.

mod control;
mod dynamic;
mod files;
mod model;
mod operators;
mod refusals;
mod shapes;
mod windows;
