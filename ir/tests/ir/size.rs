//! Random expressions, simplified by the algebra and compared with plain integer arithmetic.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tenfuse_ir::{Atom, Builder, DType, Op, Size, TensorType};

const SYMBOLS: [&str; 3] = ["a", "b", "c"];
const AXES: usize = 5;

#[derive(Clone, Copy, Debug)]
enum Operator {
    Add,
    Sub,
    Mul,
    Div,
    CeilDiv,
    Mod,
    Min,
    Max,
    Less,
    Broadcast,
}

#[derive(Clone, Debug)]
enum Expr {
    Constant(i64),
    Symbol(usize),
    Signed,
    Axis(usize),
    Apply(Operator, Box<Expr>, Box<Expr>),
}

/// Values for the leaves. A position is taken modulo its axis's extent.
#[derive(Clone, Debug)]
struct Point {
    symbols: [i64; 3],
    signed: i64,
    positions: [i64; AXES],
}

fn apply(operator: Operator, a: Expr, b: Expr) -> Expr {
    Expr::Apply(operator, Box::new(a), Box::new(b))
}

fn extent(axis: usize) -> Expr {
    match axis {
        0 => Expr::Constant(4),
        1 => Expr::Constant(6),
        2 => Expr::Symbol(0),
        3 => apply(Operator::Mul, Expr::Symbol(1), Expr::Constant(2)),
        _ => apply(Operator::Add, Expr::Symbol(0), Expr::Symbol(2)),
    }
}

impl Expr {
    fn size(&self) -> Size {
        let (operator, a, b) = match self {
            Self::Constant(value) => return (*value).into(),
            Self::Symbol(index) => return SYMBOLS[*index].into(),
            Self::Signed => return Atom::Param { index: 0, signed: true }.into(),
            Self::Axis(index) => return Size::axis(*index as u32, extent(*index).size()),
            Self::Apply(operator, a, b) => (operator, a.size(), b.size()),
        };
        match operator {
            Operator::Add => a + b,
            Operator::Sub => a - b,
            Operator::Mul => a * b,
            Operator::Div => a.floor_div(b),
            Operator::CeilDiv => a.ceil_div(b),
            Operator::Mod => a.modulo(b),
            Operator::Min => a.minimum(b),
            Operator::Max => a.maximum(b),
            Operator::Less => a.less(b),
            Operator::Broadcast => a.broadcast(&b),
        }
    }

    /// There is none where the algebra's assumptions fail: a divisor or an extent is below 1, or
    /// sizes do not broadcast.
    fn value(&self, at: &Point) -> Option<i64> {
        let (operator, a, b) = match self {
            Self::Constant(value) => return Some(*value),
            Self::Symbol(index) => return Some(at.symbols[*index]),
            Self::Signed => return Some(at.signed),
            Self::Axis(index) => {
                return at.positions[*index].checked_rem(extent(*index).value(at)?);
            }
            Self::Apply(operator, a, b) => (operator, a.value(at)?, b.value(at)?),
        };
        match operator {
            Operator::Add => Some(a + b),
            Operator::Sub => Some(a - b),
            Operator::Mul => a.checked_mul(b).filter(|product| product.abs() < 1 << 30),
            Operator::Div => (b > 0).then(|| a.div_euclid(b)),
            Operator::CeilDiv => (b > 0).then(|| -(-a).div_euclid(b)),
            Operator::Mod => (b > 0).then(|| a.rem_euclid(b)),
            Operator::Min => Some(a.min(b)),
            Operator::Max => Some(a.max(b)),
            Operator::Less => Some((a < b).into()),
            Operator::Broadcast => (a.min(b) >= 0 && (a == b || a == 1 || b == 1))
                .then_some(if a == 1 { b } else { a }),
        }
    }
}

fn evaluate(size: &Size, at: &Point) -> Option<i64> {
    size.evaluate(&|atom| match atom {
        Atom::Symbol(name) => Some(at.symbols[SYMBOLS.iter().position(|s| **s == **name)?]),
        Atom::Axis { index, .. } => Expr::Axis(*index as usize).value(at),
        _ => Some(at.signed),
    })
}

fn points() -> impl Strategy<Value = Vec<Point>> {
    let symbol = || prop_oneof![3 => 0..4_i64, 1 => 4..20_i64];
    let point = ([symbol(), symbol(), symbol()], -9..9_i64, prop::array::uniform(0..60_i64));
    vec(point.prop_map(|(symbols, signed, positions)| Point { symbols, signed, positions }), 24)
}

fn trees(leaf: BoxedStrategy<Expr>) -> BoxedStrategy<Expr> {
    use Operator::*;
    let operators =
        [Add, Add, Sub, Mul, Mul, Div, Div, CeilDiv, Mod, Mod, Min, Max, Less, Broadcast];
    let trees = leaf.prop_recursive(4, 16, 2, move |inner| {
        let operator = prop::sample::select(operators.to_vec());
        (operator, inner.clone(), inner).prop_map(|(operator, a, b)| apply(operator, a, b))
    });
    trees.boxed()
}

fn shape_leaves() -> BoxedStrategy<Expr> {
    prop_oneof![(-3..13_i64).prop_map(Expr::Constant), (0..3_usize).prop_map(Expr::Symbol)].boxed()
}

fn expressions() -> BoxedStrategy<Expr> {
    let axes = (0..AXES).prop_map(Expr::Axis);
    trees(prop_oneof![6 => shape_leaves(), 3 => axes, 1 => Just(Expr::Signed)].boxed())
}

/// Indices as reshapes make them: a row-major position, split by other extents and joined again.
fn indices() -> impl Strategy<Value = Expr> {
    use Operator::*;
    let splits = vec((0..AXES, 0..AXES, any::<bool>()), 1..3);
    (vec(0..AXES, 1..4), 0..3_i64, splits).prop_map(|(axes, offset, splits)| {
        let flat = axes.into_iter().fold(Expr::Constant(0), |outer, axis| {
            apply(Add, apply(Mul, outer, extent(axis)), Expr::Axis(axis))
        });
        let flat = apply(Add, flat, Expr::Constant(offset));
        splits.into_iter().fold(flat, |index, (split, join, same)| {
            let high = apply(Div, index.clone(), extent(split));
            let stride = extent(if same { split } else { join });
            apply(Add, apply(Mul, high, stride), apply(Mod, index, extent(split)))
        })
    })
}

fn check(expr: &Expr, size: &Size, points: &[Point]) {
    for at in points {
        if let Some(value) = expr.value(at) {
            assert_eq!(evaluate(size, at), Some(value), "{size} at {at:?}");
        }
    }
}

fn config() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn simplifying_keeps_the_value(expr in expressions(), points in points()) {
        check(&expr, &expr.size(), &points);
    }

    #[test]
    fn recombining_keeps_the_value(
        expr in prop_oneof![indices(), expressions()],
        points in points(),
    ) {
        check(&expr, &expr.size(), &points);
        check(&expr, &expr.size().recombine(), &points);
    }

    #[test]
    fn substituting_keeps_the_value(expr in expressions(), points in points()) {
        let size = expr.size();
        for at in points.chunks(1) {
            let (symbol, value) = (Size::symbol("a"), Size::from(at[0].symbols[0]));
            let mut with = |atom: &Atom| (symbol.as_atom() == Some(atom)).then(|| value.clone());
            let fixed = size.substitute(&mut with);
            check(&expr, &fixed, at);
        }
    }

    #[test]
    fn at_most_proves_no_falsehood(a in expressions(), b in expressions(), points in points()) {
        let (left, right) = (a.size(), b.size());
        for at in &points {
            let (Some(x), Some(y)) = (a.value(at), b.value(at)) else { continue };
            // The nearest claims that this point refutes.
            prop_assert!(!left.at_most(&right + (x - y - 1)), "{left} against {right} at {at:?}");
            prop_assert!(!left.at_most(x - 1), "{left} at {at:?}");
            prop_assert!(!Size::from(x + 1).at_most(&left), "{left} at {at:?}");
        }
    }

    #[test]
    fn exact_quotients_are_exact(a in expressions(), b in expressions()) {
        let (a, b) = (a.size(), b.size());
        if let Some(quotient) = a.exact_div(&b) {
            prop_assert_eq!(quotient * &b, a.clone());
        }
        if b != 0 && a.terms().len() < 16 {
            prop_assert_eq!((&a * &b).exact_div(&b), Some(a));
        }
    }

    #[test]
    fn printed_sizes_parse_back(expr in trees(shape_leaves())) {
        let mut b = Builder::new();
        b.input("x", TensorType::new(DType::F32, SYMBOLS), None)?;
        b.add(Op::Sizes(vec![expr.size()]), &[])?;
        let text = b.finish()?.to_string();
        prop_assert_eq!(crate::parse(text.trim_start_matches("tfir 1"))?.to_string(), text);
    }
}

#[test]
fn what_reshapes_and_slices_rely_on_is_proved() {
    let (n, m) = (Size::symbol("n"), Size::symbol("m"));
    let (row, column) = (Size::axis(0, n.clone()), Size::axis(1, m.clone()));
    let flat = &row * &m + &column;
    assert_eq!((flat.floor_div(&m), flat.modulo(&m)), (row, column));
    assert!((&flat + 1).at_most(&n * &m));
    assert_eq!((flat.floor_div(7) * 7 + flat.modulo(7)).recombine(), flat);
    assert_eq!(n.minimum(i64::MAX), n);
    assert_eq!(n.ceil_div(2).ceil_div(2), n.ceil_div(4));
    assert!(n.minimum(512).at_most(&n + &m));
}

#[test]
fn overflow_is_remembered() {
    let huge = Size::symbol("n") * i64::MAX * 2;
    assert!(huge.overflowed() && (&huge + 1).overflowed() && huge.minimum(3).overflowed());
    assert!((Size::from(i64::MIN) - 1).overflowed());
}

#[test]
fn repeated_clamps_do_not_nest() {
    let n = Size::symbol("n");
    assert_eq!((0..50).fold(n.clone(), |size, _| (size - 1).maximum(0)), (&n - 50).maximum(0));
    assert_eq!((0..50).fold(n.clone(), |size, _| (size + 1).minimum(99)), (&n + 50).minimum(99));
}
