//! Moving and casting the [narrow](Narrow) types, by the importers of the tensors that hold them.

use super::prelude::*;
use crate::item::{Item, Narrow};

/// Imports an operator on tensors, with narrow operands or a narrow result if it allows them.
pub fn import(operator: &str, b: &mut Builder, n: &mut Call, import: Import) -> Result<Item> {
    let narrow = match operator {
        "Concat" | "Expand" | "Flatten" | "Gather" | "Pad" | "Reshape" | "Slice" | "Squeeze"
        | "Tile" | "Transpose" | "Unsqueeze" => n.hold_narrow()?,
        "Cast" | "CastLike" => {
            let to = match operator {
                "Cast" => n.int("to")?.and_then(Narrow::of),
                _ => n.item(1)?.narrow().map(|(_, narrow)| narrow),
            };
            if let Some(Narrow::Floats(format)) = to {
                let x = held(n)?;
                n.string("round_mode")?;
                return Ok(Item::Minifloats(
                    format.round(b, x, n.flag("saturate", true)?)?,
                    format,
                ));
            }
            if to.is_some() {
                return to_nibbles(b, n, operator);
            }
            n.hold_narrow().map(|_| None)?
        }
        "ConstantOfShape" => n.stored()?.and_then(|(_, code)| Narrow::of(code.into())),
        "IsInf" | "IsNaN" | "Shape" | "Size" => n.hold_narrow().map(|_| None)?,
        _ => None,
    };
    Ok(Item::holding(import(b, n)?, narrow))
}

/// The tensor that is a cast's operand, or that holds it.
fn held(n: &mut Call) -> Result {
    let x = n.item(0)?;
    x.narrow().map_or_else(|| x.tensor(), |(value, _)| Ok(value))
}

fn to_nibbles(b: &mut Builder, n: &mut Call, operator: &str) -> Result<Item> {
    let holder = match operator {
        "Cast" => n.int("to")?.and_then(tensor::nibble_holder),
        _ => n.item(1)?.narrow().map(|(like, _)| b.dtype(like)),
    };
    // These two concern only casts to 8-bit floats.
    n.int("saturate")?;
    n.string("round_mode")?;
    ops::quantize::cast_to_nibbles(b, held(n)?, required("to", holder)?).map(Item::Nibbles)
}
