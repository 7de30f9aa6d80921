//! The elements of constants, and the inputs of each call.

use tenfuse_ir::{Bindings, DType, Graph, Result, Scalar, Size, Tensor};

use crate::Rng;

/// The symbol that equals `n` in some calls and is 1 in others, so that it broadcasts.
pub const N_OR_1: &str = "n_or_1";

/// Whether a seed's tensors are large enough for tiles, Winograd's method and several threads.
pub fn is_large(seed: u64) -> bool {
    seed % 16 == 15
}

/// The largest value that a call gives a symbol.
pub fn largest_symbol(large: bool) -> usize {
    if large { 37 } else { 9 }
}

/// A value at an edge of its type, or of a type that it may be cast to.
pub fn extreme(rng: &mut Rng, dtype: DType) -> Scalar {
    if dtype.is_float() {
        let (inf, nan) = (f64::INFINITY, f64::NAN);
        let edges = [nan, nan, inf, inf, -inf, -inf, 0.0, -0.0, 1.0, -1.0, 300.5, -1e5, 3e9, -1e-6];
        return Scalar::from_f64(dtype, rng.pick(&edges));
    }
    let power = 1i128 << rng.pick(&[0, 7, 8, 15, 16, 24, 31, 32, 53, 63]);
    Scalar::from_int(dtype, rng.pick(&[power, -power, power - 1, power + 1]))
}

/// Elements of order 1. A `hostile` tensor has some extreme ones among them.
pub fn tensor(rng: &mut Rng, dtype: DType, shape: &[usize], hostile: bool) -> Result<Tensor> {
    let count: usize = shape.iter().product();
    // Sixteenths make ties, and are exact in the half types, which changes how weights are packed.
    let coarse = rng.chance(2);
    // One NaN spoils a whole row, so they have to be rare to leave anything to compare.
    let rarity = rng.pick(&[3, 20, count + 1, count + 1]);
    let elements = (0..count).map(|_| match dtype {
        _ if hostile && rng.chance(rarity) => extreme(rng, dtype),
        DType::Bool => Scalar::from_bits(dtype, rng.bits() & 1),
        _ if dtype.is_float() && coarse => {
            Scalar::from_f64(dtype, (rng.signed() * 32.0).round() / 16.0)
        }
        _ if dtype.is_float() => Scalar::from_f64(dtype, rng.signed() * 2.0),
        _ if !coarse && (hostile || dtype.bytes() == 1) => Scalar::from_bits(dtype, rng.bits()),
        _ => Scalar::from_int(dtype, rng.below(9) as i128 - 4 * i128::from(dtype.is_signed())),
    });
    Tensor::from_scalars(dtype, shape, elements)
}

/// The kinds of call that each graph gets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Largest,
    Hostile,
    Thin,
    Empty,
}

impl Call {
    /// In this order, buffers both shrink and grow from one call to the next.
    pub const ALL: [Self; 4] = [Self::Thin, Self::Largest, Self::Empty, Self::Hostile];

    /// An input depends only on the seed, its name and its type, so shrinking leaves it alone.
    pub fn inputs(self, graph: &Graph, seed: u64) -> Result<Vec<(String, Tensor)>> {
        let (ports, bindings) = (graph.input_ports(), self.sizes(graph, seed));
        let inputs = ports.into_iter().map(|port| {
            let mut rng = Rng::keyed(seed, &format!("{self:?} {}", port.name));
            // A call with sizes that make a length negative is refused, as it should be.
            let shape = port.ty.shape.iter().map(|size| bindings.count(size).unwrap_or(0));
            let hostile = self == Self::Hostile && !rng.chance(3);
            Ok((port.name, tensor(&mut rng, port.ty.dtype, &shape.collect::<Vec<_>>(), hostile)?))
        });
        inputs.collect()
    }

    fn sizes(self, graph: &Graph, seed: u64) -> Bindings {
        let mut rng = Rng::keyed(seed, &format!("{self:?}"));
        let largest = largest_symbol(is_large(seed));
        let mut pair = match self {
            Self::Largest => [largest, largest - 1 - rng.below(2)],
            Self::Hostile => [2 + rng.below(largest - 1), 2 + rng.below(largest - 1)],
            Self::Thin => [1, 1 + rng.below(4)],
            Self::Empty => [0, rng.below(4)],
        };
        pair.rotate_left(rng.below(2));
        let (stretched, mut bindings) = (rng.chance(2), Bindings::default());
        let sizes = graph.inputs().iter().flat_map(|input| graph.shape(input.value));
        for symbol in sizes.filter_map(Size::as_symbol) {
            let value = match &**symbol {
                N_OR_1 if stretched => 1,
                "n" | N_OR_1 => pair[0],
                _ => pair[1],
            };
            bindings.set(symbol, value as i64);
        }
        bindings
    }
}
