//! Callers whose thread flushes subnormals to zero.

#![cfg(target_arch = "x86_64")]

use std::arch::asm;

use tenfuse::{Module, Tensor, compile};

use crate::{cpu, graph};

const STANDARD: u32 = 0x1f80;
/// Flush to zero, denormals are zero, and rounding toward zero.
const FOREIGN: u32 = STANDARD | 0x8040 | 0x6000;

/// Sets MXCSR, and gives the mode that it had.
fn swap(mode: u32) -> u32 {
    let mut old = 0u32;
    // SAFETY: the test does no arithmetic of its own in the foreign mode.
    unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const mode) };
    old & !0x3f
}

#[test]
fn the_callers_mode_changes_no_bit_and_is_put_back() {
    let model = graph(
        "%x = input : f32[n]
         %a = constant 1e-30 : f32[]
         %b = constant 1e-10 : f32[]
         %folded = mul %a, %b
         %y = div %x, 3
         output %folded
         output %y",
    );
    let x: Vec<f32> = (0..400_000).map(f32::from_bits).collect();
    let thirds = Tensor::new(&[x.len()], x.iter().map(|x| x / 3.0).collect()).unwrap();
    let expected = [Tensor::new(&[], vec![1e-30f32 * 1e-10]).unwrap(), thirds];
    let inputs = [("x", Tensor::new(&[x.len()], x).unwrap())];
    let run = |module: &Module| -> Vec<Tensor> {
        module.run(&inputs).unwrap().iter().map(|(_, y)| y.clone()).collect()
    };
    for options in [cpu().threads(1), cpu().threads(3), cpu().target("interp")] {
        let earlier = compile(&model, &options).unwrap();
        swap(FOREIGN);
        let results = [run(&earlier), run(&compile(&model, &options).unwrap())];
        assert_eq!(swap(STANDARD), FOREIGN);
        assert!(results.iter().all(|result| *result == expected), "{results:?}");
    }
}
