//! What an object file holds: the compiler writes it, and `libtenfuse_rt.a` reads it.
//!
//! The one exported symbol is a [`Descriptor`]. Only its [`Stamp`] is the same in every version.

use serde::{Deserialize, Serialize};
use tenfuse_ir::DType;
use tenfuse_ir::program::Program;

use crate::{KernelFn, Plan};

/// The version of the package, and a fingerprint of this crate's source.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("TENFUSE_FINGERPRINT"));

/// Each tensor starts at a multiple of this, as it does in memory that the runtime allocates.
pub const ALIGNMENT: usize = 64;

/// The start of a descriptor, which says whether the rest can be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Stamp {
    /// Marks an object of tenfuse.
    pub magic: [u8; 8],
    /// The [`VERSION`] that wrote it, padded with zeros.
    pub version: [u8; 56],
}

impl Stamp {
    /// The stamp of this version.
    pub const CURRENT: Self = {
        let mut version = [0; 56];
        version.split_at_mut(VERSION.len()).0.copy_from_slice(VERSION.as_bytes());
        Self { magic: *b"tenfuse\0", version }
    };
}

/// Where the parts of a model are. The linker fills in the pointers.
#[derive(Debug)]
#[repr(C)]
pub struct Descriptor {
    /// Who wrote it.
    pub stamp: Stamp,
    /// A [`Manifest`], in postcard's encoding.
    pub manifest: *const u8,
    /// Its length in bytes.
    pub manifest_len: usize,
    /// The bytes of every [`Stored`] tensor.
    pub tensors: *const u8,
    /// The function of each plan, where it has one.
    pub functions: *const Option<KernelFn>,
}

/// All of a model but its code and the elements of its tensors.
#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// The CPU features that the generated code may use, by Cranelift's names without `has_`.
    pub features: Vec<String>,
    /// The [name](crate::Isa::name) of the instruction set that the weights are packed for.
    pub isa: String,
    /// The bytecode.
    pub program: Program,
    /// How to launch each of its kernels.
    pub plans: Vec<Plan>,
    /// Its constants, packed as the plans expect.
    pub constants: Vec<Stored>,
    /// The default of each input.
    pub defaults: Vec<Option<Stored>>,
    /// The length of [`Descriptor::tensors`].
    pub tensor_bytes: usize,
    /// The length of its first part, which is the packed weights.
    pub packed_bytes: usize,
}

/// A tensor in [`Descriptor::tensors`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Stored {
    /// The type of its elements.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its first byte.
    pub offset: usize,
}
