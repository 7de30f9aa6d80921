//! A tensor compiler: one compile serves every input size, on the CPU or an NVIDIA GPU.
//!
//! ```
//! use tenfuse::{CompileOptions, Tensor};
//!
//! # fn main() -> tenfuse::Result<()> {
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/scale.tfir");
//! let graph = tenfuse::load(path)?; // or an .onnx file
//! let module = tenfuse::compile(&graph, &CompileOptions::new())?;
//! let outputs = module.run(&[("x", Tensor::new(&[3], vec![1.0f32, 2.0, 3.0])?)])?;
//! assert_eq!(outputs.get("y")?.values::<f32>()?[..], [2.0, 4.0, 6.0]);
//! # Ok(())
//! # }
//! ```

#[doc(inline)]
pub use tenfuse_core::*;
