//! Prost, but with lists of numbers whose allocation can fail, since some hold whole weights.

pub(crate) use prost::*;

/// What the decoder's error says when there is no room for a list.
pub(crate) const NO_ROOM: &str = "cannot allocate memory for a list of numbers";

pub(crate) mod encoding {
    use prost::DecodeError;
    use prost::bytes::Buf;
    pub(crate) use prost::encoding::*;

    /// Makes room for the numbers that `buf` starts with. A `width` of `None` is that of varints.
    fn reserve<T>(
        wire_type: WireType,
        list: &mut Vec<T>,
        buf: &impl Buf,
        width: Option<usize>,
    ) -> Result<(), DecodeError> {
        let mut count = 1;
        if wire_type == WireType::LengthDelimited {
            let mut rest = buf.chunk();
            let len = usize::try_from(decode_varint(&mut rest)?).ok();
            let packed = len.and_then(|len| rest.get(..len)).unwrap_or_default();
            let last_bytes = || packed.iter().filter(|byte| **byte < 0x80).count();
            count = width.map_or_else(last_bytes, |width| packed.len() / width);
        }
        #[expect(deprecated, reason = "prost has no other way to make an error")]
        list.try_reserve(count).map_err(|_| DecodeError::new(super::NO_ROOM))
    }

    macro_rules! fallible {
        ($($kind:ident: $number:ty, $width:expr;)+) => {$(
            pub(crate) mod $kind {
                pub(crate) use prost::encoding::$kind::*;

                use super::{Buf, DecodeContext, DecodeError, WireType};

                pub(crate) fn merge_repeated(
                    wire_type: WireType,
                    list: &mut Vec<$number>,
                    buf: &mut impl Buf,
                    context: DecodeContext,
                ) -> Result<(), DecodeError> {
                    super::reserve(wire_type, list, buf, $width)?;
                    prost::encoding::$kind::merge_repeated(wire_type, list, buf, context)
                }
            }
        )+};
    }

    fallible! {
        float: f32, Some(4);
        double: f64, Some(8);
        int32: i32, None;
        int64: i64, None;
        uint64: u64, None;
    }
}
