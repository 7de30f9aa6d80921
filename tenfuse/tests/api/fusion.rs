//! How many launches a graph takes.

use crate::{ENCODER, cpu, graph};

fn launches(text: &str) -> usize {
    tenfuse::emit(&graph(text), "bytecode", &cpu()).unwrap().matches("\nlaunch ").count()
}

#[test]
fn a_normalisation_or_softmax_is_one_kernel() {
    for dtype in ["f16", "bf16", "f32", "f64"] {
        for op in ["softmax", "log_softmax", "standardize", "rms_normalize", "l2_normalize"] {
            for axes in ["[3]", "[1]", "[0, 2]", "[0, 1, 2, 3]"] {
                let text =
                    format!("%x = input : {dtype}[n, 6, h, 5]\n%y = {op} %x, {axes}\noutput %y");
                assert_eq!(launches(&text), 1, "{text}");
            }
        }
    }
}

#[test]
fn a_channels_last_network_has_no_transposes() {
    let text = "%x = input : f32[n, 3, h, w]
                %w1 = weight normal(1, 0.1) : f32[8, 3, 1, 1]
                %w2 = weight normal(2, 0.1) : f32[8, 8, 1, 1]
                %p = weight 1.5 : f32[8]
                %first = conv %x, %w1
                %normal = group_norm %first, %p, %p, 2
                %gate = sigmoid %normal
                %active = mul %normal, %gate
                %second = conv %active, %w2
                %y = add %second, %first
                output %y";
    assert_eq!(launches(text), 3);
}

#[test]
fn a_chain_with_views_and_several_outputs_is_one_kernel() {
    let text = "%x = input : f32[n, 12]
                %bias = input : f32[12]
                %sum = add %x, %bias
                %active = gelu %sum
                %split = reshape %active, [n, 3, 4]
                %turned = permute %split, [2, 0, 1]
                %y = neg %turned
                %total = reduce %sum, sum, [1]
                output %sum
                output %active
                output %y";
    assert_eq!(launches(text), 1);
}

#[test]
fn level_0_fuses_nothing() {
    let graph = graph("%x = input : f32[n]\n%a = neg %x\n%b = exp %a\n%y = abs %b\noutput %y");
    for options in [cpu().opt_level(0), cpu().disable_pass("fuse")] {
        assert_eq!(tenfuse::compile(&graph, &options).unwrap().kernel_count(), 3);
    }
}

#[test]
fn an_encoder_block_takes_few_kernels_and_shares_them() {
    let graph = tenfuse::load(ENCODER).unwrap();
    let bytecode = tenfuse::emit(&graph, "bytecode", &cpu()).unwrap();
    assert_eq!(bytecode.matches("\nlaunch ").count(), 11, "{bytecode}");
    assert_eq!(tenfuse::compile(&graph, &cpu()).unwrap().kernel_count(), 8, "{bytecode}");
}

#[test]
fn kernels_after_a_measured_size_still_fuse() {
    let text = "%x = input : f32[n, 8]
                %len = input : i64[1]
                %measured = measure %len, [k]
                %part = slice %x, len=[k, 8]
                %active = gelu %part
                %y = neg %active
                output %y";
    assert_eq!(launches(text), 1);
}

#[test]
fn a_large_product_of_constants_is_computed_once() {
    let model = graph(
        "%x = input : f32[n, 420]
         %a = weight normal(1, 0.1) : f32[420, 420]
         %b = weight normal(2, 0.1) : f32[420, 420]
         %turned = permute %b, [1, 0]
         %first = matmul %a, %turned
         %second = matmul %first, %b
         %y = matmul %x, %second
         output %y",
    );
    let products =
        |options| tenfuse::emit(&model, "optimized", &options).unwrap().matches("= dot").count();
    assert_eq!((products(cpu()), products(cpu().disable_pass("fold-products"))), (1, 3));
    let x = [("x", tenfuse::Tensor::new(&[1, 420], vec![0.5f32; 420]).unwrap())];
    let [folded, plain] = [3, 1].map(|level| {
        let outputs = tenfuse::compile(&model, &cpu().opt_level(level)).unwrap().run(&x).unwrap();
        outputs.get("y").unwrap().values::<f32>().unwrap().into_owned()
    });
    assert!(folded.iter().zip(&plain).all(|(a, b)| (a - b).abs() < 1e-4 && a.abs() > 0.0));
}

#[test]
fn a_value_is_stored_as_it_is_computed_if_its_readers_do_not_mind() {
    let kernels = |text: &str| tenfuse::emit(&graph(text), "kernels", &cpu()).unwrap();
    let read_by_columns = kernels(
        "%x = input : f32[40, 24]
         %g = tanh %x
         %turned = transpose %g
         %y = matmul %turned, %x
         output %y",
    );
    assert!(read_by_columns.contains("matmul(b0 by [1, 24]"), "{read_by_columns}");
    let scattered = kernels(
        "%x = input : f32[40, 24]
         %at = input : i64[40, 1]
         %column = reduce %x, sum, [1]
         %none = constant 0 : f32[40, 24]
         %spread = scatter %none, %column, %at, [0, index], sum
         %y = softmax %spread, [1]
         output %y",
    );
    assert!(!scattered.contains("40*"), "{scattered}");
}
