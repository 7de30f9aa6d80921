//! Calling a compiled module.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tenfuse::{CompileOptions, ErrorKind, Tensor};

use crate::{ENCODER, cpu, graph};

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

/// Counts the bytes that each thread allocates.
struct Counting;

// SAFETY: it forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.with(|bytes| bytes.set(bytes.get() + layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn tokens(batch: usize, length: usize) -> [(&'static str, Tensor); 2] {
    let ids = (0..batch * length).map(|i| (i * 37 % 1000) as i64).collect();
    let mask = Tensor::new(&[batch, length], vec![1i64; batch * length]).unwrap();
    [("input_ids", Tensor::new(&[batch, length], ids).unwrap()), ("attention_mask", mask)]
}

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

#[test]
fn a_steady_state_call_allocates_only_the_handles_of_its_outputs() {
    let module = tenfuse::compile(&tenfuse::load(ENCODER).unwrap(), &cpu().threads(1)).unwrap();
    let inputs = tokens(2, 40);
    let allocated = || {
        let before = ALLOCATED.get();
        module.run(&inputs).unwrap();
        ALLOCATED.get() - before
    };
    assert!(allocated() > 100_000);
    assert!(allocated() < 600);
}

#[test]
fn outputs_that_are_kept_survive_later_calls_and_the_module() {
    let module =
        tenfuse::compile(&graph("%x = input : f32[n]\n%y = neg %x\noutput %y"), &cpu()).unwrap();
    let first = module.run(&[("x", floats(&[2], &[1.0, 2.0]))]).unwrap();
    module.run(&[("x", floats(&[2], &[3.0, 4.0]))]).unwrap();
    module.run(&[("x", floats(&[2], &[5.0, 6.0]))]).unwrap();
    drop(module);
    assert_eq!(*first.get("y").unwrap(), floats(&[2], &[-1.0, -2.0]));
}

#[test]
fn the_same_bits_come_from_any_thread_count_and_from_concurrent_calls() {
    let graph = tenfuse::load(ENCODER).unwrap();
    let shapes = [(1, 1), (3, 50), (1, 200), (2, 7)];
    let alone = tenfuse::compile(&graph, &cpu().threads(1)).unwrap();
    let expected =
        shapes.map(|(b, s)| alone.run(&tokens(b, s)).unwrap().get("hidden").unwrap().clone());
    for threads in [2, 7] {
        let module = tenfuse::compile(&graph, &cpu().threads(threads)).unwrap();
        std::thread::scope(|scope| {
            for (&(batch, length), expected) in shapes.iter().zip(&expected) {
                let module = &module;
                scope.spawn(move || {
                    for _ in 0..5 {
                        let outputs = module.run(&tokens(batch, length)).unwrap();
                        assert_eq!(outputs.get("hidden").unwrap(), expected);
                    }
                });
            }
        });
    }
}

#[test]
fn bad_calls_are_refused_in_the_same_words_on_every_target() {
    let text = "%a = input : f32[n, 2]
                %b = input : f32[n]
                %gain = input 2 : f32[]
                %rows = reshape %a, [3, 2]
                %y = mul %rows, %gain
                output %y";
    let (a, b) = (floats(&[3, 2], &[1.0; 6]), floats(&[3], &[1.0; 3]));
    let short = [floats(&[1, 2], &[1.0; 2]), floats(&[1], &[1.0])];
    let calls = [
        (vec![("a", a.clone())], "missing input 'b' (f32[n])"),
        (vec![("c", a.clone())], "the model has no input 'c'; it has 'a', 'b', 'gain'"),
        (vec![("a", a.clone()), ("a", a.clone())], "input 'a' is given twice"),
        (vec![("a", b.clone()), ("b", b.clone())], "input 'a' must be f32[n, 2], not f32[3]"),
        (
            vec![("a", a.clone()), ("b", Tensor::new(&[3], vec![1.0f64; 3]).unwrap())],
            "input 'b' must be f32[n], not f64[3]",
        ),
        (
            vec![("a", a.clone()), ("b", short[1].clone())],
            "input 'b' must be f32[n], not f32[1], where n = 3 from axis 0 of input 'a'",
        ),
        (
            vec![("a", short[0].clone()), ("b", short[1].clone())],
            "node 'rows' (reshape): reshaping changes the number of elements: 2 is not 6, \
             where n = 1 from axis 0 of input 'a'",
        ),
    ];
    for target in ["cpu", "interp"] {
        let module = tenfuse::compile(&graph(text), &CompileOptions::new().target(target)).unwrap();
        for (inputs, message) in &calls {
            let error = module.run(inputs).unwrap_err();
            assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Input, *message));
        }
        let outputs = module.run(&[("b", b.clone()), ("a", a.clone())]).unwrap();
        assert_eq!(*outputs.get("y").unwrap(), floats(&[3, 2], &[2.0; 6]));
    }
}

#[test]
fn a_slice_of_a_table_limits_the_length() {
    let text = "%x = input : f32[n]
                %table = weight normal(1, 1) : f32[20]
                %part = slice %table, len=[min(n, 20)]
                %y = add %x, %part
                output %y";
    let module = tenfuse::compile(&graph(text), &cpu()).unwrap();
    module.run(&[("x", floats(&[20], &[0.0; 20]))]).unwrap();
    let message = module.run(&[("x", floats(&[21], &[0.0; 21]))]).unwrap_err().to_string();
    assert!(
        message.contains("21 exceeds the limit of 20, where n = 21 from axis 0 of input 'x'"),
        "{message}"
    );
}

#[test]
fn bad_options_are_named() {
    let graph = graph("%x = input : f32[n]\noutput y = %x");
    for (options, words) in [
        (cpu().target("tpu"), "no target 'tpu'"),
        (cpu().threads(0), "thread count"),
        (cpu().opt_level(4), "up to 3"),
        (cpu().disable_pass("magic"), "no pass 'magic'; choose from simplify-inference"),
    ] {
        let message = tenfuse::compile(&graph, &options).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}
