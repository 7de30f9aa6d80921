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
                let x = n.item(0)?;
                let x = x.narrow().map_or_else(|| x.tensor(), |(value, _)| Ok(value))?;
                n.string("round_mode")?;
                return Ok(Item::Minifloats(
                    format.round(b, x, n.flag("saturate", true)?)?,
                    format,
                ));
            }
            ensure!(to.is_none(), Unsupported, "a cast to 4-bit integers is not supported");
            n.hold_narrow().map(|_| None)?
        }
        "Shape" | "Size" => n.hold_narrow().map(|_| None)?,
        _ => None,
    };
    Ok(Item::holding(import(b, n)?, narrow))
}
