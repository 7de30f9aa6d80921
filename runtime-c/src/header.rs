//! Holds `include/tenfuse.h` to the Rust definitions. C is generated from their types, and must
//! compile after the header: a declaration that differs conflicts with the header's.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::mem::offset_of;
use std::process::Command;

use tenfuse_ir::DType;
use tenfuse_runtime_cpu::image::Descriptor;

use crate::api::*;
use crate::call::Call;
use crate::model::{Handle, Options};
use crate::status::Status;
use crate::types::{PortView, TensorView, dtype_code};

const HEADER: &str = include_str!("../include/tenfuse.h");

trait Spelled {
    fn in_c() -> String;
}

macro_rules! spell {
    ($($rust:ty => $c:literal),+ $(,)?) => {
        $(impl Spelled for $rust { fn in_c() -> String { $c.into() } })+
    };
}
spell! {
    () => "void", c_void => "void", std::ffi::c_char => "char",
    i32 => "int32_t", i64 => "int64_t", usize => "size_t", Status => "tenfuse_status",
    Descriptor => "tenfuse_object", Options => "tenfuse_options", Handle => "tenfuse_model",
    Call => "tenfuse_call", TensorView => "tenfuse_tensor", PortView => "tenfuse_port",
}

impl<T: Spelled> Spelled for *const T {
    fn in_c() -> String {
        format!("{} const *", T::in_c())
    }
}

impl<T: Spelled> Spelled for *mut T {
    fn in_c() -> String {
        format!("{} *", T::in_c())
    }
}

trait Function {
    fn declare(&self, name: &str) -> String;
}

macro_rules! arities {
    ($(($($argument:ident),*)),+) => {$(
        impl<R: Spelled, $($argument: Spelled),*> Function for unsafe extern "C" fn($($argument),*) -> R {
            fn declare(&self, name: &str) -> String {
                let arguments: &[String] = &[$($argument::in_c()),*];
                let arguments = if arguments.is_empty() { "void" } else { &arguments.join(", ") };
                format!("{} {name}({arguments});\n", R::in_c())
            }
        }
    )+};
}
arities!((), (A), (A, B), (A, B, C));

macro_rules! declarations {
    ($($name:ident($($blank:tt),*),)+) => {
        [$(($name as unsafe extern "C" fn($($blank),*) -> _).declare(stringify!($name))),+].concat()
    };
}

fn functions() -> String {
    declarations! {
        tenfuse_version(),
        tenfuse_last_error(),
        tenfuse_options_create(_),
        tenfuse_options_set_threads(_, _),
        tenfuse_options_set_memory_limit(_, _),
        tenfuse_options_set_depth_limit(_, _),
        tenfuse_options_set_shared_weights(_, _),
        tenfuse_options_free(_),
        tenfuse_model_create(_, _, _),
        tenfuse_model_input_count(_, _),
        tenfuse_model_output_count(_, _),
        tenfuse_model_input(_, _, _),
        tenfuse_model_output(_, _, _),
        tenfuse_model_free(_),
        tenfuse_call_create(_, _),
        tenfuse_call_set_input(_, _, _),
        tenfuse_call_run(_),
        tenfuse_call_output(_, _, _),
        tenfuse_call_carry(_, _, _),
        tenfuse_call_carried(_, _, _),
        tenfuse_call_reset(_),
        tenfuse_call_free(_),
    }
}

fn assertion(left: &str, right: impl std::fmt::Display) -> String {
    format!("_Static_assert({left} == {right}, \"{left}\");\n")
}

fn field<S: Spelled, F: Spelled>(name: &str, offset: usize, _: fn(&S) -> &F) -> String {
    let (owner, ty) = (S::in_c(), F::in_c());
    assertion(&format!("offsetof({owner}, {name})"), offset)
        + &assertion(&format!("_Generic((({owner} *)0)->{name}, {ty}: 1)"), 1)
}

macro_rules! layout {
    ($owner:ident: $($name:ident),+) => {
        assertion(&format!("sizeof({})", $owner::in_c()), size_of::<$owner>())
            $(+ &field(stringify!($name), offset_of!($owner, $name), |it: &$owner| &it.$name))+
    };
}

fn constants() -> String {
    use Status::*;
    let mut text = assertion("TENFUSE_OK", Ok as i32);
    for status in [Argument, Input, Memory, Cpu, Version, Object, System, Internal] {
        text += &assertion(&format!("TENFUSE_ERROR_{status:?}").to_uppercase(), status as i32);
    }
    for &dtype in DType::ALL {
        text += &assertion(&format!("TENFUSE_{dtype}").to_uppercase(), dtype_code(dtype).unwrap());
    }
    text
}

/// The names of the form `tenfuse_x` that a parenthesis follows.
fn function_names(text: &str) -> BTreeSet<&str> {
    let words = text.split_inclusive(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter_map(|word| word.strip_prefix("tenfuse_")?.strip_suffix('(')).collect()
}

#[test]
fn the_header_declares_exactly_the_exported_functions() {
    let exported = function_names(include_str!("api.rs"));
    assert_eq!(function_names(HEADER), exported);
    assert_eq!(function_names(&functions()), exported);
}

#[test]
fn the_header_has_the_types_layouts_and_numbers_of_the_library() {
    let tensor = layout!(TensorView: struct_size, dtype, rank, shape, data, bytes);
    let port = layout!(PortView: struct_size, name, dtype, optional, rank, shape, sizes);
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&source, [HEADER, &functions(), &tensor, &port, &constants()].concat()).unwrap();
    let mut cc = Command::new("cc");
    let output =
        cc.args(["-std=c11", "-Werror", "-fsyntax-only"]).arg(source.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
