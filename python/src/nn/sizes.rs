//! Arithmetic on sizes, which needs no trace.

use tenfuse::{Error, ErrorKind, Result, Size};

use super::table::table;

table! {
    add(a: &Size, b: &Size) -> Size => checked(a, b, a + b)?;
    sub(a: &Size, b: &Size) -> Size => checked(a, b, a - b)?;
    mul(a: &Size, b: &Size) -> Size => checked(a, b, a * b)?;
    floor_divide(a: &Size, b: &Size) -> Size => checked(a, b, a.floor_div(divisor(a, b)?))?;
    remainder(a: &Size, b: &Size) -> Size => checked(a, b, a.modulo(divisor(a, b)?))?;
}

fn checked(a: &Size, b: &Size, result: Size) -> Result<Size> {
    if result.overflowed() { Err(refusal(a, b, "the result overflows")) } else { Ok(result) }
}

fn divisor<'a>(a: &Size, b: &'a Size) -> Result<&'a Size> {
    if b.at_most(0) { Err(refusal(a, b, "a size's divisor must be positive")) } else { Ok(b) }
}

fn refusal(a: &Size, b: &Size, why: &str) -> Error {
    Error::new(ErrorKind::Input, format!("{a} and {b}: {why}"))
}
