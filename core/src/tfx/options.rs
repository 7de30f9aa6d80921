//! The manifest's record of the options that affect results.

use serde_json::{Map, Value, json};
use tenfuse_ir::graph::Numerics;
use tenfuse_ir::{DType, Result, error};
use tenfuse_passes::Pipeline;

pub(super) fn write(numerics: &Numerics) -> Value {
    let Numerics { tf32, precision, kept_in_f32, opt_level, disabled_passes } = numerics;
    let names = |names: &[String]| (!names.is_empty()).then(|| json!(names));
    let all = [
        ("disabled_passes", names(disabled_passes)),
        ("keep_f32", names(kept_in_f32)),
        ("opt_level", opt_level.map(Value::from)),
        ("precision", precision.map(|half| half.name().into())),
        ("tf32", tf32.map(Value::from)),
    ];
    let given = all.into_iter().filter_map(|(key, value)| Some((key.into(), value?)));
    given.collect::<Map<_, _>>().into()
}

pub(super) fn read(options: &Value) -> Result<Numerics> {
    let mut numerics = Numerics::default();
    for (key, value) in options.as_object().ok_or_else(|| super::invalid("options"))? {
        set(&mut numerics, key, value).ok_or_else(|| {
            error!(Unsupported, "the file sets option '{key}' to {value}; update tenfuse")
        })?;
    }
    // A pass that has since been removed is left out already.
    numerics.disabled_passes.retain(|name| Pipeline::pass_names().contains(&name.as_str()));
    Ok(numerics)
}

fn set(numerics: &mut Numerics, key: &str, value: &Value) -> Option<()> {
    let names =
        || value.as_array()?.iter().map(|x| x.as_str().map(String::from)).collect::<Option<_>>();
    match key {
        "disabled_passes" => numerics.disabled_passes = names()?,
        "keep_f32" => numerics.kept_in_f32 = names()?,
        "opt_level" => numerics.opt_level = Some(value.as_u64()?.try_into().ok()?),
        "precision" => numerics.precision = Some(DType::from_name(value.as_str()?)?),
        "tf32" => numerics.tf32 = Some(value.as_bool()?),
        _ => return None,
    }
    Some(())
}
