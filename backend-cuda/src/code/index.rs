//! Index expressions in C, with multiplication in place of division.

use tenfuse_ir::{Atom, Size, unlisted};

use super::{Code, Parameter, put};

/// What `tf_quotient` needs in order to divide by a number: the method of Granlund and Montgomery.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Divider {
    pub magic: u64,
    pub shift: u32,
}

impl Divider {
    /// A divisor below 1 counts as 1.
    pub fn new(divisor: i64) -> Self {
        let divisor = divisor.max(1) as u128;
        let shift = divisor.next_power_of_two().trailing_zeros();
        Self { magic: ((((1 << shift) - divisor) << 64) / divisor + 1) as u64, shift }
    }
}

impl Code<'_> {
    /// Chooses 32-bit indices, or the usual 64, before anything is written: see [`super::Reach`].
    pub fn with_short_indices(self, is_short: bool) -> Self {
        Self { is_short, ..self }
    }

    /// The C type of indices and positions.
    pub fn int(&self) -> &'static str {
        if self.is_short { "i32" } else { "i64" }
    }

    /// The unsigned type of that width.
    pub fn unsigned(&self) -> &'static str {
        if self.is_short { "u32" } else { "u64" }
    }

    /// An `i64` variable as an index.
    fn shortened(&self, variable: String) -> String {
        if self.is_short { format!("(i32){variable}") } else { variable }
    }

    /// An expression of the size arguments alone, in parentheses if it needs them as an operand.
    /// A constant is a bare literal, which C may take for an `int`.
    pub fn size(&mut self, size: &Size) -> String {
        self.factor(size, &[])
    }

    /// An index expression, given an operand of [`Self::int`] for each position that it uses.
    pub fn index(&mut self, size: &Size, positions: &[String]) -> String {
        let mut text = String::new();
        let mut add = |coefficient: i64, mut factors: Vec<String>| {
            let negated = coefficient < 0 && coefficient != i64::MIN;
            let magnitude = if negated { -coefficient } else { coefficient };
            if magnitude != 1 || factors.is_empty() {
                factors.insert(0, integer(magnitude));
            }
            text += match (text.is_empty(), negated) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            text += &factors.join(" * ");
        };
        for term in size.terms() {
            add(term.coefficient, term.factors.iter().map(|a| self.atom(a, positions)).collect());
        }
        if size.offset() != 0 || size.terms().is_empty() {
            add(size.offset(), Vec::new());
        }
        text
    }

    /// As [`Self::index`], in parentheses if it needs them as an operand.
    pub fn factor(&mut self, size: &Size, positions: &[String]) -> String {
        let text = self.index(size, positions);
        if size.as_atom().is_some() || size.as_usize().is_some() {
            text
        } else {
            format!("({text})")
        }
    }

    /// Divides an operand that is not negative by a size, which counts as 1 if it is less.
    pub fn quotient(&mut self, dividend: &str, divisor: &Size) -> String {
        let (int, unsigned) = (self.int(), self.unsigned());
        match divisor.as_const() {
            Some(..=1) => dividend.into(),
            Some(divisor) => format!("({int})(({unsigned}){dividend} / {divisor})"),
            None => format!("tf_quotient(({int}){dividend}, {})", self.divider(divisor)),
        }
    }

    /// Declares an index for each name: the coordinates of the row-major position `flat`, which is
    /// a variable that is not negative. The first is not reduced modulo its extent.
    pub fn unflatten(&mut self, flat: &str, axes: &[(String, Size)]) {
        let count: Size = axes.iter().map(|(_, extent)| extent).product();
        // Leaves room for a `flat` that has run a block past the end.
        let small = count.as_const().is_some_and(|count| count < 1 << 31);
        let (mut rest, int) = (flat.to_string(), self.int());
        for (at, (name, extent)) in axes.iter().enumerate().skip(1).rev() {
            let outer = if at == 1 { axes[0].0.clone() } else { format!("{name}_outer") };
            let quotient = match extent.as_const() {
                Some(extent @ 2..) if small => format!("(u32){rest} / {extent}"),
                _ => self.quotient(&rest, extent),
            };
            put!(self, "const {int} {outer} = {quotient};");
            put!(self, "const {int} {name} = {rest} - {outer} * {};", self.size(extent));
            rest = outer;
        }
        if let [(name, _)] = axes {
            put!(self, "const {int} {name} = {flat};");
        }
    }

    /// The last two arguments of `tf_quotient`.
    fn divider(&mut self, divisor: &Size) -> String {
        let at = self.divisors.iter().position(|known| known == divisor).unwrap_or_else(|| {
            self.divisors.push(divisor.clone());
            self.divisors.len() - 1
        });
        self.declare(Parameter::Magic(divisor.clone()), format!("u64 magic{at}"));
        self.declare(Parameter::Shift(divisor.clone()), format!("i64 shift{at}"));
        format!("magic{at}, shift{at}")
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn atom(&mut self, atom: &Atom, positions: &[String]) -> String {
        match atom {
            Atom::Param { index, .. } => self.shortened(format!("s{index}")),
            Atom::Axis { index, .. } => positions[*index as usize].clone(),
            Atom::Checked { reg, .. } => self.shortened(format!("r{reg}")),
            Atom::Div(a, b) => self.floor_div(a, b, positions),
            Atom::Mod(a, b) => {
                let (dividend, divisor) = (self.index(a, positions), b.maximum(1));
                let quotient = self.floor_div(a, b, positions);
                format!("({dividend} - {quotient} * {})", self.factor(&divisor, positions))
            }
            Atom::Min(a, b) | Atom::Max(a, b) => {
                let name = if matches!(atom, Atom::Min(..)) { "min" } else { "max" };
                let (a, b) = (self.index(a, positions), self.index(b, positions));
                format!("tf_{name}<{}>({a}, {b})", self.int())
            }
            Atom::Symbol(_) | Atom::Broadcast(_) | Atom::Overflow => {
                unreachable!("a verified kernel has no {atom:?}")
            }
            other => unlisted(other),
        }
    }

    fn floor_div(&mut self, a: &Size, b: &Size, positions: &[String]) -> String {
        let (dividend, int) = (self.factor(a, positions), self.int());
        let uniform = !b.any(&mut Atom::is_position);
        if uniform && a.is_nonnegative() {
            self.quotient(&dividend, b)
        } else if uniform && b.as_const().is_none() {
            format!("tf_floor_quotient<{int}>({dividend}, {})", self.divider(b))
        } else {
            format!("tf_floor_div<{int}>({dividend}, {})", self.index(&b.maximum(1), positions))
        }
    }
}

/// An integer literal. C has none for the most negative one.
pub(super) fn integer(value: i64) -> String {
    if value == i64::MIN { format!("({} - 1)", value + 1) } else { value.to_string() }
}

#[cfg(test)]
mod tests {
    use super::Divider;

    #[test]
    fn a_divider_is_exact_up_to_the_largest_index() {
        let near_powers = (0..63).flat_map(|bit| [-1, 0, 1].map(|step| (1_i64 << bit) + step));
        let numbers: Vec<i64> =
            near_powers.chain([7, 768, 50257, 3_000_000_019, i64::MAX]).collect();
        for &divisor in &numbers {
            let Divider { magic, shift } = Divider::new(divisor);
            let divisor = divisor.max(1);
            let multiple = i64::MAX / divisor * divisor;
            for &n in numbers.iter().chain(&[multiple, multiple - 1]) {
                let high = ((n as u128 * u128::from(magic)) >> 64) as u64;
                assert_eq!((high + n as u64) >> shift, (n / divisor) as u64, "{n} / {divisor}");
                if n.max(divisor) < 1 << 31 {
                    let short = u64::from(((magic - 1) >> 32) as u32 + 1);
                    let sum = ((n as u64 * short) >> 32) as u32 + n as u32;
                    assert_eq!(sum >> shift, (n / divisor) as u32, "{n} / {divisor} in 32 bits");
                }
            }
        }
    }
}
