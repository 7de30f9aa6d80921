//! Each limit on a graph, from both sides.

use tenfuse_ir::{Builder, Condition, DType, ErrorKind, Size, Tensor, TensorType, limits, list};

use crate::parse;

#[track_caller]
fn refused(lines: &str, words: &str) {
    let error = parse(lines).unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn axes() {
    let input = |rank| format!("%x = input : f32[{}]", list(vec![1; rank]));
    parse(&input(24)).unwrap();
    refused(&input(25), "25 axes are over the limit of 24");
    refused(&format!("{}\n%y = window %x, axis=0, size=1", input(24)), "limit of 24");
    assert!(Tensor::new(&[1; 25], vec![0_u8]).unwrap_err().to_string().contains("limit of 24"));
}

#[test]
fn tensor_bytes() {
    let most = 1_usize << 54;
    parse(&format!("%x = input : f32[{most}]")).unwrap();
    for shape in [format!("{}", most + 1), format!("0, {most}, {most}"), format!("n, {most}, 2")] {
        refused(&format!("%x = input : f32[{shape}]"), "the limit is 2^56 bytes");
    }
    refused(&format!("%x = input : f32[{most}]\n%y = cast %x, f64"), "the limit is 2^56 bytes");
    let [legal, illegal] =
        [most, most + 1].map(|len| Tensor::from_fill(DType::F32, &[len], |_| Ok(())).unwrap_err());
    assert!(legal.kind() == ErrorKind::Memory && legal.to_string().contains("cannot allocate"));
    assert!(illegal.to_string().contains("the limit is 2^56 bytes"));
}

#[test]
fn generated_bytes_add_up_over_functions() {
    let rest = limits::GENERATED_BYTES - 1;
    let lines = format!("%a = constant 0 : u8[2]\nfunction f\n%b = constant 0 : u8[{rest}]");
    refused(&lines, "generates over the limit of 17179869184 bytes");
}

#[test]
fn a_size_cannot_grow_without_bound() {
    let names = |count: usize| (0..count).map(|index| Size::symbol(&format!("a{index}")));
    assert!(!names(limits::SIZE_PARTS).sum::<Size>().overflowed());
    assert!(names(limits::SIZE_PARTS + 1).sum::<Size>().overflowed());
    assert!(names(24).map(|name| name + 1).product::<Size>().overflowed());
    // Sharing makes these cheap to build, but each is twice as long as the last.
    let doubled =
        names(60).fold(Size::symbol("n"), |size, name| size.floor_div(&name) + size.modulo(name));
    assert!(doubled.overflowed());

    let inputs: String =
        (0..24).map(|index| format!("%x{index} = input : u8[a{index}]\n")).collect();
    let shape = list(names(24).map(|name| name + 1));
    refused(&format!("{inputs}%y = input : u8[{shape}]"), "limit of 10000 parts");
}

#[test]
fn the_deepest_size_prints_and_parses() {
    let deepen = |size: Size, _| (-size).floor_div("m");
    let deepest = (0..limits::SIZE_DEPTH).fold(Size::symbol("n"), deepen);
    let graph = parse(&format!("%x = input : u8[n, m]\n%y = sizes [{deepest}]")).unwrap();
    assert!(graph.to_string().contains(&deepest.to_string()));
    refused(&format!("%y = sizes [div(-{deepest}, m)]"), "100 levels");
}

#[test]
fn text_nests_to_its_limit() {
    let nested = |depth| format!("%y = iota {}1{}", "max(0, ".repeat(depth), ")".repeat(depth));
    parse(&nested(limits::TEXT_DEPTH - 1)).unwrap();
    refused(&nested(limits::TEXT_DEPTH), "deeper than the limit of 256");
}

#[test]
fn sizes_that_overflow_are_not_taken_for_equal() {
    let mut b = Builder::new();
    b.input("x", TensorType::new(DType::U8, ["n"]), None).unwrap();
    let [left, right] = [2, 3].map(|factor| Size::symbol("n") * i64::MAX * factor);
    let error = b.require(Condition::equal(left, right), "they differ").unwrap_err();
    assert!(error.to_string().contains("too large for 64 bits"));
}
