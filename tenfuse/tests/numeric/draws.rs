//! Random numbers: the same bits on every target, and no pattern among them.

use tenfuse::{DType, Graph, Outputs, Size, TensorType};
use tenfuse_ir::Builder;

use crate::harness::{Subject, tensor};

/// Two streams, `a` and `b`, in the shape of `x`.
fn streams(dtype: DType) -> Subject {
    let mut b = Builder::new();
    let x = b.input("x", TensorType::new(DType::U8, ["m", "n"]), None).unwrap();
    let shape: Vec<Size> = b.shape(x).to_vec();
    for (name, stream) in [("a", 0), ("b", 1)] {
        let draw = b.draw().unwrap();
        let numbers = b.uniform(draw, stream, &shape, dtype).unwrap();
        b.output(name, numbers).unwrap();
    }
    Subject::new(b.finish().unwrap(), &[0, 3])
}

fn numbers(outputs: &Outputs, name: &str) -> Vec<f64> {
    outputs.get(name).unwrap().scalars().map(|x| x.to_f64()).collect()
}

#[test]
fn every_target_draws_the_same_sequence_of_bits() {
    let x = ("x", tensor(DType::U8, &[7, 13], &[0.0; 91]));
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let (subject, mut expected) = (streams(dtype), None);
        for (name, module) in subject.everything() {
            let calls =
                [(); 2].map(|()| numbers(&module.run(std::slice::from_ref(&x)).unwrap(), "a"));
            assert_ne!(calls[0], calls[1], "{name}");
            assert!(calls.iter().flatten().all(|x| (0.0..1.0).contains(x)), "{name}");
            let again = [x.clone(), (Graph::DRAW, tensor(DType::I64, &[], &[1.0]))];
            assert_eq!(numbers(&module.run(&again).unwrap(), "a"), calls[1], "{name}");
            assert_eq!(&calls, expected.get_or_insert_with(|| calls.clone()), "{name} {dtype}");
        }
    }
}

#[test]
fn neighbours_streams_and_calls_are_independent_and_uniform() {
    const COUNT: usize = 1 << 14;
    let x = [("x", tensor(DType::U8, &[128, 128], &vec![0.0; COUNT]))];
    for dtype in [DType::F32, DType::F64] {
        let (_, module) = streams(dtype).modules.remove(1);
        let (first, second) = (module.run(&x).unwrap(), module.run(&x).unwrap());
        let a = numbers(&first, "a");
        let shifted = |by: usize| [&a[by..], &a[..by]].concat();
        let others = [numbers(&first, "b"), numbers(&second, "a"), numbers(&second, "b")];
        for other in others.into_iter().chain([shifted(1), shifted(128)]) {
            let mut cells = [[0.0_f64; 16]; 16];
            for (x, y) in a.iter().zip(&other) {
                cells[(x * 16.0) as usize][(y * 16.0) as usize] += 1.0;
            }
            let each = COUNT as f64 / 256.0;
            let chi_squared: f64 =
                cells.as_flattened().iter().map(|n| (n - each).powi(2) / each).sum();
            // With 255 degrees of freedom, the standard deviation is 22.6.
            assert!((165.0..345.0).contains(&chi_squared), "{chi_squared}");
        }
    }
}
