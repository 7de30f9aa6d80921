//! The text form of sizes.

use std::fmt;

use super::{Atom, Size};
use crate::list;

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(name) => {
                let plain = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
                if plain { f.write_str(name) } else { write!(f, "{name:?}") }
            }
            Self::Param { index, .. } => write!(f, "p{index}"),
            Self::Axis { index, .. } => write!(f, "i{index}"),
            Self::Checked { reg, .. } => write!(f, "r{reg}"),
            Self::Div(a, b) => write!(f, "div({a}, {b})"),
            Self::Mod(a, b) => write!(f, "mod({a}, {b})"),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
            Self::Broadcast(sizes) => write!(f, "broadcast({})", list(sizes.iter())),
            Self::Overflow => f.write_str("overflow()"),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(constant) = self.as_const() {
            return write!(f, "{constant}");
        }
        let terms = self.terms().iter().map(|term| (&term.factors[..], term.coefficient));
        let constant = (self.constant != 0).then_some((&[][..], self.constant));
        for (position, (factors, coefficient)) in terms.chain(constant).enumerate() {
            f.write_str(match (position, coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let magnitude = coefficient.unsigned_abs();
            let shown = (magnitude != 1 || factors.is_empty()).then(|| magnitude.to_string());
            let parts: Vec<_> =
                shown.into_iter().chain(factors.iter().map(Atom::to_string)).collect();
            f.write_str(&parts.join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
