//! The libFuzzer program. `TENFUSE_FUZZ` names the parser, or is `seeds`.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_crossover, fuzz_mutator, fuzz_target, fuzzer_mutate};
use tenfuse_fuzz_parsers::{Capped, mutate, parser, seeds};

#[global_allocator]
static ALLOCATOR: Capped = Capped;

static NAME: LazyLock<String> = LazyLock::new(|| std::env::var("TENFUSE_FUZZ").unwrap_or_default());

fuzz_target!(
    init: if *NAME == "seeds" {
        seeds::derive().expect("the seeds can be written");
        std::process::exit(0);
    },
    |data: &[u8]| parser(&NAME).expect("TENFUSE_FUZZ names a parser")(data)
);

fuzz_mutator!(|data: &mut [u8], len: usize, room: usize, seed: u32| {
    let changed = match NAME.as_str() {
        "onnx" if !seed.is_multiple_of(4) => mutate::model(&data[..len], seed),
        "pt2" if !seed.is_multiple_of(4) => mutate::json(&data[..len], seed),
        "text" if !seed.is_multiple_of(4) => mutate::text(&data[..len], seed),
        "tfx" | "tensors" if seed.is_multiple_of(4) => mutate::text(&data[..len], seed),
        _ => None,
    };
    place(changed, &mut data[..room]).unwrap_or_else(|| fuzzer_mutate(data, len, room))
});

fuzz_crossover!(|first: &[u8], second: &[u8], out: &mut [u8], seed: u32| {
    let joined = if *NAME == "onnx" { mutate::chain(first, second, seed) } else { None };
    place(joined, out).unwrap_or(0)
});

/// Copies bytes to the start of `out` if they fit, and gives their length.
fn place(bytes: Option<Vec<u8>>, out: &mut [u8]) -> Option<usize> {
    let bytes = bytes?;
    out.get_mut(..bytes.len())?.copy_from_slice(&bytes);
    Some(bytes.len())
}
