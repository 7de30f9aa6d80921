//! Instruction sets.

/// An instruction set that this processor supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Isa(());

impl Isa {
    /// Plain Rust, which runs everywhere.
    pub const PORTABLE: Self = Self(());

    /// Every instruction set that this processor supports, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [Self::PORTABLE].into_iter()
    }

    /// The fastest instruction set that this processor supports.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    /// A short lower-case name, such as `avx2` or `portable`.
    pub fn name(self) -> &'static str {
        "portable"
    }
}
