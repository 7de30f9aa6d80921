//! Views, concat, gather and scatter, and what happens to an index that is out of range.

use tenfuse::{DType, ErrorKind};

use crate::harness::{Draw, Rng, Subject, agrees, graph, tensor};

#[test]
fn views_of_every_element_size() {
    for dtype in ["bool", "f16", "f32", "i64"] {
        let text = format!(
            "%x = input : {dtype}[n, 6, m]
             %turned = permute %x, [2, 0, 1]
             %flat = reshape %turned, [3*m, 2*n]
             %backwards = slice %x, len=[n, 3, m], start=[0, 5, 0], step=[1, -2, 1]
             %joined = concat %backwards, %x, 1
             output %flat
             output %backwards
             output %joined
             output same = %x
             output again = %joined"
        );
        agrees(&text, ["n", "m"], &[[3, 5], [2, 64], [0, 5]]);
    }
}

#[test]
fn a_cache_grows_from_nothing() {
    let text = "%past = input : f32[1, 3, p, 8]
                %new = input : f32[1, s, 24]
                %heads = reshape %new, [1, s, 3, 8]
                %turned = permute %heads, [0, 2, 1, 3]
                %present = concat %past, %turned, 2
                output %present";
    agrees(text, ["p", "s"], &[[0, 5], [5, 1], [0, 0]]);
}

#[test]
fn rotary_halves() {
    let text = "%x = input : f32[n, 16]
                %sin = input : f32[n, 16]
                %low = slice %x, len=[n, 8]
                %high = slice %x, len=[n, 8], start=[0, 8]
                %negated = neg %high
                %rotated = concat %negated, %low, 1
                %y = mul %rotated, %sin
                output %y";
    agrees(text, ["n"], &[[1], [13]]);
}

#[test]
fn gathers_and_scatters_with_negative_and_repeated_indices() {
    for (dtype, op) in
        [("f32", "sum"), ("f16", "max"), ("f64", "sum"), ("i8", "prod"), ("i64", "min")]
    {
        let text = format!(
            "%table = input : {dtype}[5, m]
             %ids = input : i64[n]
             %each = input : i64[n, m]
             %rows = take %table, %ids, 0
             %scattered = scatter %table, %rows, %each, [index, 1], op={op}
             %picked = gather %table, %each, [index, 1]
             %restored = scatter %table, %picked, %each, [index, 1]
             output %rows
             output %scattered
             output %restored"
        );
        agrees(&text, ["n", "m"], &[[9, 12], [0, 3], [3, 1]]);
    }
}

#[test]
fn an_index_out_of_range_names_its_node_and_leaves_the_module_usable() {
    let text = "%table = input : f32[rows, 8]
                %ids = input : i64[n]
                %lookup = take %table, %ids, 0
                %y = softmax %lookup, [1]
                output %y";
    let subject = Subject::new(graph(text), &[0, 3]);
    let call = |ids: &[f64]| {
        let table = Rng(1).tensor(DType::F32, &[10, 8]);
        vec![("table".into(), table), ("ids".into(), tensor(DType::I64, &[ids.len()], ids))]
    };
    for bad in [10.0, -11.0, 4294967296.0, -9223372036854775808.0] {
        for (name, module) in &subject.modules {
            let error = module.run(&call(&[0.0, bad, 9.0])).unwrap_err();
            let bad = bad as i64;
            let expected =
                format!("node 'lookup' (take): index {bad} is out of range for an axis of size 10");
            assert_eq!((error.kind(), error.to_string()), (ErrorKind::Input, expected), "{name}");
        }
        subject.check(&call(&[-10.0, 9.0])).unwrap();
    }
}

#[test]
fn an_empty_gather_from_an_empty_table_reads_nothing() {
    let text = "%table = input : f32[rows]
                %id = input : i64[3, 1]
                %none = input : f32[n]
                %ids = broadcast %id, [3, n]
                %picked = take %table, %ids, 0
                %y = reduce %picked, sum, [1]
                output %y";
    agrees(text, ["rows", "n"], &[[0, 0], [4, 2]]);
}

#[test]
fn an_impossible_allocation_is_an_error_and_leaves_the_module_usable() {
    let text = "%x = input : f32[n]
                %column = reshape %x, [n, 1, 1]
                %huge = broadcast %column, [n, n, n]
                %y = neg %huge
                output %y";
    let subject = Subject::new(graph(text), &[3]);
    for (name, module) in &subject.modules {
        let error = module.run(&Rng(1).inputs(&subject.graph, &[("n", 100_000)])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Memory, "{name}: {error}");
    }
    subject.check(&Rng(1).inputs(&subject.graph, &[("n", 3)])).unwrap();
}

/// Each link would double the length of the indices, if nothing cut the chain.
#[test]
fn a_long_chain_of_reshapes_and_transposes() {
    for between in ["recall", "neg"] {
        let links = (0..40).map(|i| {
            let (shape, next) = (["[10, 21]", "[14, 15]", "[6, 35]"][i % 3], i + 1);
            format!("%r{i} = reshape %v{i}, {shape}\n%t{i} = transpose %r{i}\n%v{next} = {between} %t{i}\n")
        });
        let links: String = links.collect();
        for first in ["abs", "exp"] {
            let start = format!("%x = input : f32[6, 35]\n%v0 = {first} %x\n");
            agrees(&format!("{start}{links}output %v40\noutput %v0"), [], &[[]]);
        }
    }
}

#[test]
fn many_sizes_keep_their_own_values() {
    let names = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];
    let text = names.map(|n| format!("%{n} = input : f32[{n}]\n%y{n} = neg %{n}\noutput %y{n}\n"));
    let subject = crate::harness::Subject::new(crate::harness::graph(&text.concat()), &[3]);
    for first in [1, 5] {
        let inputs = names.iter().zip(first..).map(|(name, len)| {
            (name.to_string(), tenfuse::Tensor::new(&[len], vec![1.0f32; len]).unwrap())
        });
        let outputs = subject.check(&inputs.collect()).unwrap();
        assert!(outputs.iter().map(|(_, y)| y.len()).eq(first..first + names.len()));
    }
}
