//! Tests of the importer, on models that are built here and run by the interpreter.

mod attention;
mod control;
mod corners;
mod dynamic;
mod elementary;
mod files;
mod functions;
mod keys;
mod limits;
mod microsoft;
mod model;
mod operators;
mod quantized;
mod recurrent;
mod refusals;
mod sampling;
mod shapes;
mod signals;
mod windows;
