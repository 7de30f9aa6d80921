//! The types of elements, as the routines read, order and combine them.

use half::{bf16, f16};

/// An element in memory, which need not be aligned.
pub(super) trait Element: Copy + Send + Sync {
    /// What a running total is kept in.
    type Total: Total;

    fn all(bytes: &[u8]) -> &[Self];
    fn all_mut(bytes: &mut [u8]) -> &mut [Self];
    fn widen(self) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;
    /// A number that sorts as the element does, with NaN last and the two zeros equal. It has no
    /// more bits than the element.
    fn rank(self) -> u64;
}

/// Arithmetic in which integers wrap and NaN spreads.
pub(super) trait Total: Copy + Default {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
}

impl Total for f64 {
    #[inline(always)]
    fn sum(self, other: Self) -> Self {
        self + other
    }

    #[inline(always)]
    fn product(self, other: Self) -> Self {
        self * other
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if (other > self) | other.is_nan() { other } else { self }
    }

    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if (other < self) | other.is_nan() { other } else { self }
    }
}

macro_rules! integer_totals {
    ($($integer:ty),*) => {$(
        impl Total for $integer {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                self.min(other)
            }
        }
    )*};
}
integer_totals!(i8, i16, i32, i64, u8, u16, u32, u64);

/// Defines an element that holds a `$number`, from its conversions and its rank.
macro_rules! element {
    ($name:ident, $number:ty, $total:ty, $widen:expr, $narrow:expr, $rank:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub(super) struct $name([u8; size_of::<$number>()]);

        impl $name {
            #[inline(always)]
            pub fn get(self) -> $number {
                <$number>::from_le_bytes(self.0)
            }
        }

        impl Element for $name {
            type Total = $total;

            fn all(bytes: &[u8]) -> &[Self] {
                let len = bytes.len() / size_of::<Self>();
                // SAFETY: it is an array of bytes, and that many fit.
                unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), len) }
            }

            fn all_mut(bytes: &mut [u8]) -> &mut [Self] {
                let len = bytes.len() / size_of::<Self>();
                // SAFETY: it is an array of bytes, and that many fit.
                unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), len) }
            }

            #[inline(always)]
            fn widen(self) -> $total {
                $widen(self.get())
            }

            #[inline(always)]
            fn narrow(total: $total) -> Self {
                Self(<$number>::to_le_bytes($narrow(total)))
            }

            #[inline(always)]
            fn rank(self) -> u64 {
                $rank(self.get())
            }
        }
    };
}

macro_rules! integers {
    ($($name:ident $integer:ty),*) => {$(
        element!($name, $integer, $integer, std::convert::identity, std::convert::identity, |x| {
            u64::from(<$integer>::abs_diff(x, <$integer>::MIN))
        });
    )*};
}

/// The rank of a float, from its bits and those of infinity.
macro_rules! float_rank {
    ($unsigned:ty, $float:ty) => {
        |x: $float| {
            const SIGN: $unsigned = 1 << (<$unsigned>::BITS - 1);
            let (bits, magnitude) = (x.to_bits(), x.to_bits() & !SIGN);
            let rank = if bits & SIGN == 0 { SIGN + magnitude } else { SIGN - magnitude };
            u64::from(if magnitude > <$float>::INFINITY.to_bits() { !0 } else { rank })
        }
    };
}

fn truth(byte: u8) -> u8 {
    u8::from(byte != 0)
}

integers!(I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64);
element!(Bool, u8, u8, truth, truth, |x| u64::from(truth(x)));
element!(F16, f16, f64, f16::to_f64, |x| f16::from_f32(x as f32), float_rank!(u16, f16));
element!(Bf16, bf16, f64, bf16::to_f64, |x| bf16::from_f32(x as f32), float_rank!(u16, bf16));
element!(F32, f32, f64, f64::from, |x| x as f32, float_rank!(u32, f32));
element!(F64, f64, f64, std::convert::identity, std::convert::identity, float_rank!(u64, f64));

/// Calls a function that is generic over the [`Element`] of a type.
macro_rules! typed {
    ($dtype:expr, $module:ident::$function:ident, $($argument:expr),*) => {
        typed!(@ $dtype, $module::$function, ($($argument),*),
            Bool I8 I16 I32 I64 U8 U16 U32 U64 F16 F32 F64)
    };
    (@ $dtype:expr, $module:ident::$function:ident, $arguments:tt, $($name:ident)*) => {{
        #[deny(clippy::wildcard_enum_match_arm)]
        match $dtype {
            $(tenfuse_ir::DType::$name => $module::$function::<element::$name> $arguments,)*
            tenfuse_ir::DType::BF16 => $module::$function::<element::Bf16> $arguments,
            other => tenfuse_ir::unlisted(other),
        }
    }};
}
pub(super) use typed;
