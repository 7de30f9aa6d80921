//! What an object file holds: the compiler writes it, and `libtenfuse_rt.a` reads it.
//!
//! The one exported symbol is a [`Descriptor`]. Only its [`Stamp`] is the same in every version.

use serde::{Deserialize, Serialize};
use tenfuse_ir::DType;
use tenfuse_ir::program::Program;

use crate::{KernelFn, Plan};

/// Each tensor starts at a multiple of this, as it does in memory that the runtime allocates.
pub const ALIGNMENT: usize = 64;

/// The start of a descriptor, which says whether the rest can be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Stamp {
    /// Marks an object of tenfuse.
    pub magic: [u8; 8],
    /// The version that wrote it, padded with zeros.
    pub version: [u8; 56],
}

impl Stamp {
    /// The stamp of this version: its number, and a fingerprint of the source of each crate that
    /// defines what an object holds. The caller passes the VM's, as this crate does not depend on it.
    pub const fn current(vm: &str) -> Self {
        let own = concat!(env!("CARGO_PKG_VERSION"), "+", env!("TENFUSE_FINGERPRINT"));
        let parts = [own, tenfuse_ir::FINGERPRINT, vm];
        let (mut version, mut part) = ([0; 56], 0);
        // The last byte stays zero, for C.
        let mut rest = version.split_at_mut(55).0;
        while part < parts.len() {
            let (filled, after) = rest.split_at_mut(parts[part].len());
            filled.copy_from_slice(parts[part].as_bytes());
            (rest, part) = (after, part + 1);
        }
        Self { magic: *b"tenfuse\0", version }
    }

    /// The version, as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.version).trim_end_matches('\0').into()
    }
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
