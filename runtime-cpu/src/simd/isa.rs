//! Choosing an instruction set.

use std::io::Write;
use std::sync::OnceLock;

use tenfuse_ir::{Result, error, list};

use super::{Vector, portable, trial};
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};
use crate::strip::tile_vectors;

/// The environment variable that names the widest instruction set to use.
const VARIABLE: &str = "TENFUSE_ISA";

/// A type of vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// An instruction set that this processor supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Isa {
    name: &'static str,
    kind: Kind,
    has_dot_products: bool,
}

/// Every instruction set of this architecture, fastest first, and whether this processor has it.
fn all() -> impl Iterator<Item = (Isa, bool)> {
    let isa = |name, kind, has_dot_products| Isa { name, kind, has_dot_products };
    #[cfg(target_arch = "x86_64")]
    let wide = {
        let (wide, narrow) = (avx512::is_supported(), avx2::is_supported());
        [
            (
                isa("avx512-vnni", Kind::Avx512, true),
                wide && is_x86_feature_detected!("avx512vnni"),
            ),
            (isa("avx512", Kind::Avx512, false), wide),
            (isa("avx2-vnni", Kind::Avx2, true), narrow && is_x86_feature_detected!("avxvnni")),
            (isa("avx2", Kind::Avx2, false), narrow),
        ]
    };
    #[cfg(target_arch = "aarch64")]
    let wide = [
        (isa("neon-dot", Kind::Neon, true), std::arch::is_aarch64_feature_detected!("dotprod")),
        (isa("neon", Kind::Neon, false), true),
    ];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let wide = [];
    wide.into_iter().chain([(isa(Isa::PORTABLE.name, Kind::Portable, false), true)])
}

impl Isa {
    /// Plain Rust, which runs everywhere.
    pub const PORTABLE: Self =
        Self { name: "portable", kind: Kind::Portable, has_dot_products: false };

    /// Every instruction set that this processor supports, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        all().filter_map(|(isa, supported)| supported.then_some(isa))
    }

    /// The fastest instruction set that this processor supports, and that agrees with the portable
    /// one in a short trial.
    pub fn best() -> Self {
        static BEST: OnceLock<Isa> = OnceLock::new();
        *BEST.get_or_init(|| first_sound(Self::available(), trial::agrees))
    }

    /// As [`Isa::best`], but no wider than the set that `TENFUSE_ISA` names.
    pub fn chosen() -> Result<Self> {
        match std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
            Some(name) => Self::at_most(&name.to_string_lossy()),
            None => Ok(Self::best()),
        }
    }

    fn at_most(name: &str) -> Result<Self> {
        let position = all().position(|(isa, _)| isa.name == name).ok_or_else(|| {
            let names = list(all().map(|(isa, _)| isa.name));
            error!(
                Input,
                "{VARIABLE} is '{name}', which is no instruction set; choose from {names}"
            )
        })?;
        let narrower = all().skip(position).filter_map(|(isa, supported)| supported.then_some(isa));
        Ok(first_sound(narrower, trial::agrees))
    }

    /// A short lower-case name, such as `avx2` or `portable`.
    pub fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn kind(self) -> Kind {
        self.kind
    }

    /// Whether one instruction adds four products of bytes to a sum.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    pub(crate) fn has_dot_products(self) -> bool {
        self.has_dot_products
    }

    /// The floats in a vector, and the number of vector registers.
    #[inline(always)]
    fn vectors(self) -> (usize, usize) {
        const fn of<V: Vector>() -> (usize, usize) {
            (V::LANES, V::REGISTERS)
        }
        match self.kind {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => of::<avx512::Avx512>(),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => of::<avx2::Avx2>(),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => of::<super::neon::Neon>(),
            Kind::Portable => of::<portable::Portable>(),
        }
    }

    /// The floats in a vector.
    pub fn lanes(self) -> usize {
        self.vectors().0
    }

    /// The columns in a full register tile: one panel or two.
    pub(crate) fn tile(self) -> usize {
        let (lanes, registers) = self.vectors();
        lanes * tile_vectors(registers)
    }

    /// The columns in a panel of packed weights: two vectors.
    pub(crate) fn panel(self) -> usize {
        2 * self.lanes()
    }
}

/// The first of `sets` that passes a trial, with a warning for each that does not.
fn first_sound(mut sets: impl Iterator<Item = Isa>, passes: impl Fn(Isa) -> bool) -> Isa {
    let warn = |isa: Isa| {
        let warning =
            "kernels give wrong answers here, so narrower ones are used; please report this";
        // A closed standard error is no reason to fail.
        let _ = writeln!(std::io::stderr(), "warning: tenfuse's {} {warning}", isa.name);
        false
    };
    sets.find(|&isa| isa == Isa::PORTABLE || passes(isa) || warn(isa)).unwrap_or(Isa::PORTABLE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_sets_the_widest() {
        for isa in Isa::available() {
            assert_eq!(Isa::at_most(isa.name).unwrap(), isa);
        }
        assert_eq!(Isa::at_most(all().next().unwrap().0.name).unwrap(), Isa::best());
        let message = Isa::at_most("mmx").unwrap_err().to_string();
        assert!(
            message.contains("TENFUSE_ISA is 'mmx'") && message.contains("portable"),
            "{message}"
        );
    }

    #[test]
    fn a_set_that_fails_its_trial_is_passed_over() {
        let sets: Vec<Isa> = all().map(|(isa, _)| isa).collect();
        let next = sets.get(1).unwrap_or(&Isa::PORTABLE);
        assert_eq!(first_sound(sets.iter().copied(), |isa| isa != sets[0]), *next);
    }
}
