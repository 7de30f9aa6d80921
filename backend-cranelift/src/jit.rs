//! Executable memory for compiled functions.

use std::sync::{Mutex, PoisonError};

use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Module, ModuleError, default_libcall_names};
use tenfuse_ir::{Error, Result, error};
use tenfuse_runtime_cpu::KernelFn;

use crate::codegen::{Codegen, Compiled};
use crate::lower::signature;

/// Owns machine code, and frees it when dropped. The mutex only makes it `Sync`.
pub struct Code(Mutex<Option<JITModule>>);

impl Code {
    /// Makes the functions callable for as long as the result lives.
    pub fn link(
        codegen: &Codegen,
        functions: &[Option<Compiled>],
    ) -> Result<(Self, Vec<Option<KernelFn>>)> {
        let failed = |cause: ModuleError| -> Error {
            error!(Device, "cannot make generated code executable: {cause}")
        };
        let mut code = Self(Mutex::new(None));
        let builder = JITBuilder::with_isa(codegen.isa.clone(), default_libcall_names());
        let module = code.module().insert(JITModule::new(builder));
        let signature = signature(codegen, 2);
        let mut ids = Vec::with_capacity(functions.len());
        for function in functions {
            let define = |function: &Compiled| {
                let id = module.declare_anonymous_function(&signature).map_err(failed)?;
                let bytes = &function.bytes;
                module.define_function_bytes(id, Codegen::ALIGNMENT, bytes, &[]).map_err(failed)?;
                Ok::<_, Error>(id)
            };
            ids.push(function.as_ref().map(define).transpose()?);
        }
        module.finalize_definitions().map_err(failed)?;
        // SAFETY: every function was lowered with the signature of a `KernelFn`.
        let entry = |id| unsafe {
            std::mem::transmute::<*const u8, KernelFn>(module.get_finalized_function(id))
        };
        let entries = ids.into_iter().map(|id| id.map(entry)).collect();
        Ok((code, entries))
    }

    fn module(&mut self) -> &mut Option<JITModule> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        if let Some(module) = self.module().take() {
            // SAFETY: whoever calls the functions keeps `self` alive meanwhile.
            unsafe { module.free_memory() };
        }
    }
}
