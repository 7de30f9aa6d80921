//! A generator whose sampler runs on the device.
#![cfg(feature = "generate")]

use serde_json::json;
use tenfuse::{CompileOptions, ErrorKind, GenerateOptions, Generator, GeneratorOptions};

use crate::device::Simulator;
use crate::graph;

/// The logits follow from the last token alone, so that both targets have the very same ones. There
/// are enough for a sort and a scan to need several blocks. After token 9001 they are NaN.
const DECODER: &str = "%input_ids = input : i64[b, n]
                       %past = input : i64[b, p]
                       %present = concat %past, %input_ids, axis=1
                       %table = weight normal(1, 3) : f32[12, 9000]
                       %poison = constant nan : f32[1, 9000]
                       %all = concat %table, %poison, axis=0
                       %odd = constant 9001 : i64[]
                       %twelve = constant 12 : i64[]
                       %usual = rem %input_ids, %twelve
                       %is_odd = eq %input_ids, %odd
                       %row = select %is_odd, %twelve, %usual
                       %logits = take %all, %row, 0
                       output %logits
                       output %present";

#[test]
fn a_seed_gives_the_same_tokens_as_on_the_cpu() {
    let (_simulator, folder) = (Simulator::take(), tempfile::tempdir().unwrap());
    let tokenizer = json!({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}});
    let config = json!({"no_repeat_ngram_size": 2, "forced_eos_token_id": 5});
    for (name, contents) in [("tokenizer.json", tokenizer), ("config.json", config)] {
        std::fs::write(folder.path().join(name), contents.to_string()).unwrap();
    }
    let [gpu, cpu] = ["cuda", "cpu"].map(|target| {
        let options =
            GeneratorOptions::new().compile_options(&CompileOptions::new().target(target));
        Generator::with_options(folder.path(), &options.graph(&graph(DECODER))).unwrap()
    });
    let usual = GenerateOptions::new().max_tokens(4).seed(1);
    for options in [
        usual.clone(),
        usual.clone().top_k(50).top_p(0.9).repetition_penalty(1.3),
        usual.clone().top_k(0).top_p(0.9).temperature(0.8),
        usual.clone().top_k(0).min_p(0.01),
    ] {
        let [got, want] =
            [&gpu, &cpu].map(|x| x.complete([vec![1_u32, 2], vec![3, 4]], &options).unwrap());
        assert_eq!(got, want, "{options:?}");
    }
    let error = gpu.generate(vec![9001_u32], &usual).unwrap_err();
    assert!(error.kind() == ErrorKind::Model && error.to_string().contains("NaN"), "{error}");
}
