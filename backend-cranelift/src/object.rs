//! Writing compiled functions and their data as an object file, laid out as [`image`] describes.

use std::io::Write;
use std::mem::offset_of;

use cranelift_module::{DataDescription, DataId, Linkage, Module, default_libcall_names};
use cranelift_object::object::write::{self, Relocation, Symbol, SymbolId, SymbolSection};
use cranelift_object::object::{
    Architecture, BinaryFormat, RelocationEncoding, RelocationFlags, RelocationKind, SectionFlags,
    SectionKind, SymbolFlags, SymbolKind, SymbolScope, elf, macho,
};
use cranelift_object::{ObjectBuilder, ObjectModule};
use tenfuse_ir::program::Program;
use tenfuse_ir::{Error, Result, Tensor, ensure, error};
use tenfuse_runtime_cpu::Plan;
use tenfuse_runtime_cpu::image::{self, Descriptor, Manifest, Stamp, Stored};

use crate::codegen::{Codegen, Compiled};
use crate::lower::signature;

/// The flag of a section that may lie more than 2 GiB from the code.
const SHF_X86_64_LARGE: u32 = 0x1000_0000;

/// A model, apart from its compiled kernels.
pub struct Contents {
    /// The version that can run it.
    pub stamp: Stamp,
    /// The bytecode.
    pub program: Program,
    /// Its constants, each with whether the target that makes the object has packed it.
    pub constants: Vec<(Tensor, bool)>,
    /// The default of each input.
    pub defaults: Vec<Option<Tensor>>,
}

/// An object file that is ready to write.
pub struct Object(write::Object<'static>);

fn failed(cause: impl std::fmt::Display) -> Error {
    error!(Internal, "cannot make the object: {cause}")
}

impl Object {
    pub(crate) fn new(
        codegen: &Codegen,
        routines: &str,
        symbol: &str,
        kernels: Vec<(Plan, Option<Compiled>)>,
        contents: Contents,
    ) -> Result<Self> {
        let builder = ObjectBuilder::new(codegen.isa.clone(), symbol, default_libcall_names());
        let mut module = ObjectModule::new(builder.map_err(failed)?);
        let (plans, functions): (Vec<_>, Vec<_>) = kernels.into_iter().unzip();
        let functions = define_functions(&mut module, codegen, symbol, &functions)?;

        let mut layout = Layout::default();
        let (constants, packed_bytes) = layout.place_constants(contents.constants);
        let defaults = contents.defaults.into_iter().map(|it| Some(layout.place(it?))).collect();
        let manifest = Manifest {
            features: codegen.features(),
            isa: routines.into(),
            program: contents.program,
            plans,
            constants,
            defaults,
            tensor_bytes: layout.end,
            packed_bytes,
        };
        let manifest = postcard::to_allocvec(&manifest).map_err(failed)?;
        let descriptor =
            define_descriptor(&mut module, symbol, &contents.stamp, manifest, functions)?;

        let product = module.finish();
        let descriptor = product.data_symbol(descriptor);
        let mut object = product.object;
        if object.format() == BinaryFormat::MachO {
            // Apple's linker refuses an object that names no system. This is macOS 11.
            let mut version = write::MachOBuildVersion::default();
            (version.platform, version.minos) = (macho::PLATFORM_MACOS, 11 << 16);
            object.set_macho_build_version(version);
        }
        let tensors = layout.write(&mut object, &format!("{symbol}.tensors"))?;
        let descriptor = object.symbol(descriptor);
        let offset = descriptor.value + offset_of!(Descriptor, tensors) as u64;
        let section = descriptor.section.id().ok_or_else(|| failed("it has no descriptor"))?;
        let flags = RelocationFlags::Generic {
            kind: RelocationKind::Absolute,
            encoding: RelocationEncoding::Generic,
            size: usize::BITS as u8,
        };
        let pointer = Relocation { offset, symbol: tensors, addend: 0, flags };
        object.add_relocation(section, pointer).map_err(failed)?;
        Ok(Self(object))
    }

    /// Writes the file.
    pub fn write(&self, out: &mut dyn Write) -> Result<()> {
        self.0.write_stream(out).map_err(|cause| error!(Io, "{cause}"))
    }
}

/// Defines the functions, under local names for debuggers and profilers, and returns their table.
fn define_functions(
    module: &mut ObjectModule,
    codegen: &Codegen,
    symbol: &str,
    functions: &[Option<Compiled>],
) -> Result<DataId> {
    let signature = signature(codegen, 2);
    let mut table = data(vec![0; functions.len().max(1) * size_of::<usize>()]);
    for (kernel, function) in functions.iter().enumerate() {
        let Some(function) = function else { continue };
        let id =
            module.declare_function(&format!("{symbol}.k{kernel}"), Linkage::Local, &signature);
        let id = id.map_err(failed)?;
        let bytes = &function.bytes;
        module.define_function_bytes(id, Codegen::ALIGNMENT, bytes, &[]).map_err(failed)?;
        let entry = module.declare_func_in_data(id, &mut table);
        table.write_function_addr((kernel * size_of::<usize>()) as u32, entry);
    }
    define(module, &format!("{symbol}.functions"), Linkage::Local, &table)
}

/// Defines the manifest, and the descriptor but for its pointer to the tensors.
fn define_descriptor(
    module: &mut ObjectModule,
    symbol: &str,
    stamp: &Stamp,
    manifest: Vec<u8>,
    functions: DataId,
) -> Result<DataId> {
    let mut bytes = vec![0; size_of::<Descriptor>()];
    for (offset, field) in [
        (offset_of!(Descriptor, stamp.magic), &stamp.magic[..]),
        (offset_of!(Descriptor, stamp.version), &stamp.version),
        (offset_of!(Descriptor, manifest_len), &manifest.len().to_ne_bytes()),
    ] {
        bytes[offset..][..field.len()].copy_from_slice(field);
    }
    let mut descriptor = data(bytes);
    let manifest = define(module, &format!("{symbol}.manifest"), Linkage::Local, &data(manifest))?;
    for (offset, target) in [
        (offset_of!(Descriptor, manifest), manifest),
        (offset_of!(Descriptor, functions), functions),
    ] {
        let target = module.declare_data_in_data(target, &mut descriptor);
        descriptor.write_data_addr(offset as u32, target, 0);
    }
    define(module, symbol, Linkage::Export, &descriptor)
}

fn data(bytes: Vec<u8>) -> DataDescription {
    let mut data = DataDescription::new();
    data.define(bytes.into());
    data.set_align(align_of::<Descriptor>() as u64);
    data
}

fn define(
    module: &mut ObjectModule,
    name: &str,
    linkage: Linkage,
    data: &DataDescription,
) -> Result<DataId> {
    let id = module.declare_data(name, linkage, false, false).map_err(failed)?;
    module.define_data(id, data).map(|()| id).map_err(failed)
}

/// The tensors, one after another. They bypass Cranelift's module, which would copy them twice.
#[derive(Default)]
struct Layout {
    tensors: Vec<(usize, Tensor)>,
    end: usize,
}

impl Layout {
    fn place(&mut self, tensor: Tensor) -> Stored {
        let offset = self.end.next_multiple_of(image::ALIGNMENT);
        let stored = Stored { dtype: tensor.dtype(), shape: tensor.shape().into(), offset };
        self.end = offset + tensor.bytes().len();
        self.tensors.push((offset, tensor));
        stored
    }

    /// Places the packed constants first, and also returns where they end.
    fn place_constants(&mut self, constants: Vec<(Tensor, bool)>) -> (Vec<Stored>, usize) {
        let packed = constants.iter().map(|(it, packed)| packed.then(|| self.place(it.clone())));
        let (packed, end): (Vec<_>, _) = (packed.collect(), self.end);
        let all = packed.into_iter().zip(constants);
        (all.map(|(stored, (it, _))| stored.unwrap_or_else(|| self.place(it))).collect(), end)
    }

    /// Writes them in a section of their own, and returns a symbol for its start.
    fn write(self, object: &mut write::Object<'_>, symbol: &str) -> Result<SymbolId> {
        let is_elf = object.format() == BinaryFormat::Elf;
        ensure!(
            is_elf || self.end < 1 << 31,
            Unsupported,
            "an object for macOS or Windows holds under 2 GiB of weights, and these take {} bytes; \
             quantise the model, or save it as a .tfx file",
            self.end
        );
        // ELF linkers put large sections last. Gigabytes of weights in `.rodata` would lie between a
        // program's code and its data, beyond the reach of 32-bit displacements.
        let (segment, name, large) = match (object.format(), object.architecture()) {
            (BinaryFormat::MachO, _) => ("__TEXT", "__tenfuse", 0),
            (BinaryFormat::Coff, _) => ("", ".rdata$t", 0),
            (_, Architecture::X86_64) => ("", ".lrodata.tenfuse", SHF_X86_64_LARGE),
            _ => ("", ".rodata.tenfuse", 0),
        };
        let id = object.add_section(segment.into(), name.into(), SectionKind::ReadOnlyData);
        let (mut bytes, len) = (Vec::new(), self.end);
        bytes.try_reserve_exact(len).map_err(|_| error!(Memory, "cannot allocate {len} bytes"))?;
        for (offset, tensor) in self.tensors {
            bytes.resize(offset, 0);
            bytes.extend_from_slice(tensor.bytes());
            tensor.release_pages();
        }
        // A linker may drop an empty section.
        bytes.resize(self.end.max(1), 0);
        let (section, size) = (object.section_mut(id), bytes.len() as u64);
        if is_elf {
            section.flags = SectionFlags::Elf { sh_flags: u64::from(elf::SHF_ALLOC | large) };
        }
        section.set_data(bytes, image::ALIGNMENT as u64);
        Ok(object.add_symbol(Symbol {
            name: symbol.into(),
            value: 0,
            size,
            kind: SymbolKind::Data,
            scope: SymbolScope::Compilation,
            weak: false,
            section: SymbolSection::Section(id),
            flags: SymbolFlags::None,
        }))
    }
}
