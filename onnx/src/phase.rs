//! Recognising the phases of a Fourier transform.
//!
//! ONNX has no atan2, so exporters write `Atan(y / x)` and then choose the quadrant. That gives NaN at
//! the origin, and -π for π where `y` is 0. Models get away with it because ONNX Runtime's transforms
//! leave rounding errors in place of zeros. Ours give exact zeros, as PyTorch's do, so the angle of
//! two parts of a spectrum gets the meaning that it had in PyTorch. Other angles are left as written.

use std::f64::consts::PI;

use rustc_hash::FxHashMap;
use tenfuse_ir::{Result, Scalar, Value};
use tenfuse_ops::signal::{phase, phase_in_half_turn};

use crate::fold::Known;
use crate::import::Importer;
use crate::item::Item;
use crate::operator::is_standard;
use crate::proto::Node;

/// The operators that take a spectrum apart without changing its numbers.
const MOVES: [&str; 10] = [
    "Cast",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

/// What the nodes of one graph have made of spectra so far.
#[derive(Default)]
pub(crate) struct Spectra<'a> {
    /// The values that are a spectrum or a part of one, each with the name of the whole.
    parts: FxHashMap<&'a str, &'a str>,
    /// The nodes that read such a part, or the result of another of these, by their results.
    readers: FxHashMap<&'a str, &'a Node>,
}

impl<'a> Spectra<'a> {
    /// Notes a node that has just been imported, and replaces its result if that is a phase.
    pub fn follow(&mut self, importer: &mut Importer<'a>, node: &'a Node) -> Result<()> {
        let (Some(first), Some(result)) = (node.input.first(), node.output.first()) else {
            return Ok(());
        };
        let (operator, source) = (node.op_type.as_str(), self.parts.get(first.as_str()).copied());
        let is_transform = matches!(operator, "DFT" | "STFT");
        let is_read = source.is_some() || self.readers.contains_key(first.as_str());
        let is_own = || is_standard(&node.domain) && importer.custom.find(node).is_none();
        if !((is_transform || is_read) && is_own()) {
            return Ok(());
        }
        if is_transform {
            self.parts.insert(result, result);
        } else if let Some(source) = source.filter(|_| MOVES.contains(&operator)) {
            self.parts.extend(node.output.iter().map(|name| (name.as_str(), source)));
        } else {
            self.readers.insert(result, node);
            let angle = match (self.tangent(result), self.quadrants(importer, result)) {
                (Some(parts), _) => values(importer, parts).map(|parts| (parts, false)),
                (_, Some(parts)) => values(importer, parts).map(|parts| (parts, true)),
                _ => None,
            };
            if let Some((parts, is_whole)) = angle {
                let spell = if is_whole { phase } else { phase_in_half_turn };
                importer.values.insert(result, Item::Tensor(spell(&mut importer.builder, parts)?));
            }
        }
        Ok(())
    }

    /// The operands of the node that gives `name`, if it is one of these operators.
    fn operands<const N: usize>(&self, name: &str, operators: &[&str]) -> Option<[&'a str; N]> {
        let node = self.readers.get(name).filter(|node| operators.contains(&&*node.op_type))?;
        <&[String; N]>::try_from(&node.input[..]).ok().map(|all| all.each_ref().map(String::as_str))
    }

    /// `[y, x]`, if `name` is `Atan(y / x)` and both are parts of one spectrum.
    fn tangent(&self, name: &str) -> Option<[&'a str; 2]> {
        let [quotient] = self.operands(name, &["Atan"])?;
        let [y, x] = self.operands(quotient, &["Div"])?;
        (self.parts.get(y)? == self.parts.get(x)?).then_some([y, x])
    }

    /// `[y, x]`, if `name` is `x < 0 ? (y > 0 ? a + π : a - π) : a` for such an angle `a`.
    fn quadrants(&self, importer: &mut Importer, name: &str) -> Option<[&'a str; 2]> {
        let [is_left, turned, angle] = self.operands(name, &["Where"])?;
        let [is_above, plus, minus] = self.operands(turned, &["Where"])?;
        let [y, x] = self.tangent(angle)?;
        let steps: [(_, &[_], _, _); 4] = [
            (is_left, &["Less"], x, 0.0),
            (is_above, &["Greater", "GreaterOrEqual"], y, 0.0),
            (plus, &["Add"], angle, PI),
            (minus, &["Sub"], angle, PI),
        ];
        for (step, operators, wanted, number) in steps {
            let [operand, constant] = self.operands(step, operators)?;
            let own = scalar(importer, constant).filter(|_| operand == wanted)?;
            // Exporters write π in f32 even for f64, and a half type has fewer digits still.
            let slack = if own.dtype().is_half() { 1e-3 } else { 1e-7 };
            ((own.to_f64() - number).abs() <= number * slack).then_some(())?;
        }
        Some([y, x])
    }
}

/// The number that a name stands for, if it is known and has no axes to broadcast a result by.
fn scalar(importer: &mut Importer, name: &str) -> Option<Scalar> {
    let [value] = values(importer, [name]).filter(|&[x]| importer.builder.shape(x).is_empty())?;
    match importer.folder.known(&mut importer.builder, value) {
        Ok(Some(Known::Constant(tensor))) => tensor.scalars().next(),
        _ => None,
    }
}

fn values<const N: usize>(importer: &Importer, names: [&str; N]) -> Option<[Value; N]> {
    let found = names.iter().map(|name| importer.values.get(name)?.tensor().ok());
    found.collect::<Option<Vec<_>>>()?.try_into().ok()
}
