//! Tensors and element types.

use tenfuse_ir::{DType, Element, Result, Scalar, Tensor, bail, ensure, error, limits};

use crate::external::ExternalData;
use crate::item::Narrow;
use crate::lists::NO_ROOM;
use crate::proto;

/// The element type with this number in `TensorProto.DataType`.
pub(crate) fn dtype(code: i64) -> Result<DType> {
    let lacking = |name| Err(error!(Unsupported, "{name} elements are not supported"));
    Ok(match code {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::BF16,
        8 => return lacking("string"),
        14 | 15 => return lacking("complex"),
        17..=20 => {
            bail!(Unsupported, "8-bit floats can only be moved, cast or dequantised within a model")
        }
        24 => return lacking("8-bit exponent"),
        21..=23 => return lacking("4-bit"),
        25.. => bail!(Unsupported, "element type {code} is not supported"),
        _ => bail!(Model, "{code} is not an element type"),
    })
}

/// The number of an element type in `TensorProto.DataType`.
pub(crate) fn code(wanted: DType) -> i64 {
    (1..=16).find(|&code| dtype(code).is_ok_and(|own| own == wanted)).expect("ONNX has each type")
}

/// The type that holds each element of a 4-bit integer type, if this is one.
pub(crate) fn nibble_holder(code: i64) -> Option<DType> {
    match code {
        21 => Some(DType::U8),
        22 => Some(DType::I8),
        _ => None,
    }
}

pub(crate) fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    limits::check_axes(dims.len())?;
    let shape: Result<_, _> = dims.iter().map(|&size| size.try_into()).collect();
    shape.map_err(|_| error!(Model, "{dims:?} is not a shape"))
}

/// As [`convert`], but the [narrow](Narrow) types are accepted too, and are spread to the types that hold them.
pub(crate) fn initializer(tensor: &proto::Tensor, external: &mut ExternalData) -> Result<Tensor> {
    if let Some(Narrow::Floats(format)) = Narrow::of(tensor.data_type.into()) {
        return format.decode(&elements(tensor, DType::U8, &shape(&tensor.dims)?, external)?);
    }
    let Some(dtype) = nibble_holder(tensor.data_type.into()) else {
        return convert(tensor, external);
    };
    let shape = shape(&tensor.dims)?;
    let pairs = Tensor::bytes_needed(dtype, &shape)?.div_ceil(2);
    let packed = elements(tensor, DType::U8, &[pairs], external)?;
    let nibbles = packed.bytes().iter().flat_map(|byte| [byte & 15, byte >> 4]);
    let sign = if dtype.is_signed() { 8 } else { 0 };
    Tensor::from_fill(dtype, &shape, |bytes| {
        bytes.iter_mut().zip(nibbles).for_each(|(byte, x)| *byte = (x ^ sign).wrapping_sub(sign));
        Ok(())
    })
}

/// The bytes of a tensor of 4-bit integers, in its shape but with half of its last axis.
pub(crate) fn pairs(tensor: &proto::Tensor, external: &mut ExternalData) -> Result<Tensor> {
    let mut shape = shape(&tensor.dims)?;
    shape.last_mut().into_iter().for_each(|size| *size /= 2);
    elements(tensor, DType::U8, &shape, external)
}

/// The tensor that a message describes. Raw and external data is not copied.
pub(crate) fn convert(tensor: &proto::Tensor, external: &mut ExternalData) -> Result<Tensor> {
    elements(tensor, dtype(tensor.data_type.into())?, &shape(&tensor.dims)?, external)
}

fn elements(
    tensor: &proto::Tensor,
    dtype: DType,
    shape: &[usize],
    external: &mut ExternalData,
) -> Result<Tensor> {
    let needed = Tensor::bytes_needed(dtype, shape)?;
    if tensor.data_location == proto::Tensor::EXTERNAL {
        return Tensor::from_owner(dtype, shape, external.read(tensor, needed)?);
    }
    let held = tensor.raw_data.len();
    if held > 0 {
        ensure!(held == needed, Model, "{dtype}{shape:?} needs {needed} bytes but has {held}");
        return Tensor::from_owner(dtype, shape, tensor.raw_data.clone());
    }
    match dtype {
        DType::F32 => listed(dtype, shape, &tensor.float_data, |x| x.to_bits().into()),
        DType::F64 => listed(dtype, shape, &tensor.double_data, f64::to_bits),
        DType::I64 => listed(dtype, shape, &tensor.int64_data, |x| x as u64),
        DType::U32 | DType::U64 => listed(dtype, shape, &tensor.uint64_data, |x| x),
        _ => listed(dtype, shape, &tensor.int32_data, |x| x as u64),
    }
}

/// A tensor from a list that may be of a wider type, whose low bits are then the elements.
fn listed<T: Element + Send>(
    dtype: DType,
    shape: &[usize],
    list: &[T],
    bits: impl Fn(T) -> u64,
) -> Result<Tensor> {
    let (needed, held) = (shape.iter().product::<usize>(), list.len());
    ensure!(held == needed, Model, "{dtype}{shape:?} needs {needed} elements but has {held}");
    if dtype == T::DTYPE {
        let mut copy = Vec::new();
        copy.try_reserve_exact(held).map_err(|_| error!(Memory, "{NO_ROOM}"))?;
        copy.extend_from_slice(list);
        return Tensor::new(shape, copy);
    }
    Tensor::from_scalars(dtype, shape, list.iter().map(|&x| Scalar::from_bits(dtype, bits(x))))
}
