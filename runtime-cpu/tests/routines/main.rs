//! Every routine against its definition in f64, on each instruction set and at several thread counts.

mod allocation;
mod attention;
mod blocks;
mod conv;
mod harness;
mod integer_conv;
mod matmul;
mod memory;
mod pool;
mod quantized;
