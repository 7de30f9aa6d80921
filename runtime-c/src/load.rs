//! Checking an object, and making a machine of it.

use std::num::NonZero;
use std::slice;
use std::sync::Arc;

use tenfuse_host::default_threads;
use tenfuse_ir::{Error, Tensor, list};
use tenfuse_runtime::Machine;
use tenfuse_runtime_cpu::image::{Descriptor, Manifest, Stamp};
use tenfuse_runtime_cpu::{CpuDevice, Isa, Loaded, Pool};

use crate::model::Options;
use crate::status::{Result, failure, require};
use crate::weights::Weights;
use crate::{features, pointer};

/// What an object must start with.
pub static STAMP: Stamp = Stamp::current(tenfuse_runtime::FINGERPRINT);

/// Returns the machine, and the default of each input.
///
/// # Safety
/// Anything that has this version's stamp must be what the compiler wrote, and outlive the results.
pub unsafe fn load(
    object: *const Descriptor,
    options: &Options,
) -> Result<(Machine, Vec<Option<Tensor>>)> {
    // SAFETY: every version starts with a stamp.
    check_stamp(unsafe { pointer::shared(object.cast(), "object") }?)?;
    // SAFETY: the stamp is this version's, and so is the layout.
    let object = unsafe { pointer::shared(object, "object") }?;
    // SAFETY: the compiler wrote that many bytes there.
    let manifest = unsafe { slice::from_raw_parts(object.manifest, object.manifest_len) };
    let manifest: Manifest = postcard::from_bytes(manifest)
        .map_err(|cause| failure!(Object, "the object is damaged ({cause}); compile it again"))?;
    let isa = check_cpu(&manifest)?;

    // SAFETY: the compiler wrote that many bytes, and a function for each plan.
    let (tensors, functions) = unsafe {
        let tensors = slice::from_raw_parts(object.tensors, manifest.tensor_bytes);
        (tensors, slice::from_raw_parts(object.functions, manifest.plans.len()))
    };
    let moving = if options.shared_weights { 0 } else { manifest.packed_bytes };
    let weights = Weights::new(tensors, moving)?;
    let constants = manifest.constants.iter().map(|stored| weights.tensor(stored));
    let constants = constants.collect::<std::result::Result<Vec<_>, _>>()?;
    let defaults = manifest.defaults.iter();
    let defaults = defaults.map(|stored| stored.as_ref().map(|it| weights.tensor(it)).transpose());
    let defaults = defaults.collect::<std::result::Result<_, _>>()?;

    let threads = NonZero::new(options.threads).map_or_else(default_threads, NonZero::get);
    let pool = Pool::new(threads).map_err(Error::from)?;
    let kernels = manifest.program.kernels.iter().zip(manifest.plans).zip(functions);
    let kernels = kernels.map(|((it, plan), &function)| Loaded::new(it, plan, function)).collect();
    // SAFETY: the functions, plans and program are what the compiler made of one graph.
    let machine = unsafe {
        let device = CpuDevice::new(kernels, Box::new(()), Arc::new(pool), isa);
        Machine::new(manifest.program, Box::new(device), &constants)
    }?;
    Ok((machine, defaults))
}

fn check_stamp(stamp: &Stamp) -> Result<()> {
    require!(stamp.magic == STAMP.magic, Object, "this is not an object of tenfuse");
    require!(
        *stamp == STAMP,
        Version,
        "the object is from tenfuse {}, and libtenfuse_rt.a from {}; use one version for both",
        stamp.text(),
        STAMP.text()
    );
    Ok(())
}

/// Returns the instruction set that the weights are packed for.
fn check_cpu(manifest: &Manifest) -> Result<Isa> {
    let lacks = |what: &str| {
        let advice = "compile the model for an older one, as with --cpu x86-64-v2";
        failure!(Cpu, "this processor lacks {what}, which the object needs; {advice}")
    };
    let missing = list(manifest.features.iter().filter(|feature| !features::is_present(feature)));
    if !missing.is_empty() {
        return Err(lacks(&missing));
    }
    let isa = Isa::available().find(|isa| isa.name() == manifest.isa);
    isa.ok_or_else(|| lacks(&format!("a feature of the {} routines", manifest.isa)))
}
