//! All of `tenfuse`, for a program that can do without its command line or its CUDA target.
//!
//! Here those are the features `cli` and `cuda`, beside `hub` and `generate`. The `tenfuse` crate
//! always has both, as its first release did with any choice of features.

mod check;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod compile;
pub mod extend;
pub mod files;
#[cfg(feature = "generate")]
mod generate;
mod grad;
#[cfg(feature = "hub")]
mod hub;
mod load;
mod lora;
mod module;
mod object;
mod operator;
mod options;
mod outputs;
mod profile;
mod quantize;
mod resident;
mod save;
mod state;
mod targets;
#[doc(hidden)]
pub mod tfx;
mod train;
mod tune;
mod variants;
mod weights;

pub use check::{Comparison, Divergence, LayerLoss, Losses, NonFinite, check, check_quantized};
pub use compile::{compile, emit};
#[cfg(feature = "generate")]
pub use generate::{
    Completion, Finish, GenerateOptions, Generator, GeneratorOptions, Message, Prompt, Stream,
};
pub use grad::{GradOptions, grad, grad_with};
pub use half::{bf16, f16};
pub use load::{
    LoadOptions, external_files, load, load_bytes, load_bytes_with, load_onnx_bytes, load_with,
    locate,
};
pub use lora::{LoraOptions, load_lora, lora, merge_lora, save_lora};
pub use module::Module;
pub use object::{ObjectOptions, write_object};
pub use operator::{Attribute, OnnxNode};
pub use options::CompileOptions;
pub use outputs::Outputs;
pub use profile::{GroupBy, HardwareCounters, Profile, ProfileOptions, Row, RowKind};
pub use quantize::{QuantizeOptions, Scheme, quantize, quantize_with};
pub use resident::DeviceOptions;
pub use save::{save, save_to_bytes, save_with};
#[doc(hidden)]
pub use save::{save_onnx, save_warning};
pub use state::State;
pub use targets::{TargetInfo, targets};
pub use tenfuse_ir::{
    CancelToken, DType, DeviceStream, Element, Error, ErrorKind, Graph, Port, Result, RunOptions,
    Scalar, Size, Tensor, TensorType,
};
pub use tenfuse_nn::{IntoOutputs, Spec, Var, layers as nn, ops, shape, trace};
pub use tenfuse_runtime::{Collector, DeviceTensor};
#[doc(hidden)]
pub use train::Course;
pub use train::{FitOptions, StepOptions, TrainOptions, Trainer, optim};
pub use tune::{TuneOptions, Tuning};
