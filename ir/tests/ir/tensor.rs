//! Fast conversions, and handing pages back to a file.

use std::io::Write;

use tenfuse_ir::{DType, Hold, Tensor, open_file};

#[test]
fn casts_agree_with_those_of_scalars_at_any_alignment() {
    // Every upper half, with lower halves at and around the ties of both types.
    let lows = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001];
    let floats = (0..=u16::MAX).flat_map(|high| lows.map(|low| u32::from(high) << 16 | low));
    let numbers = floats.filter(|&bits| !f32::from_bits(bits).is_nan());
    let bytes: Vec<u8> = [0].into_iter().chain(numbers.flat_map(u32::to_le_bytes)).collect();
    let unaligned = bytes::Bytes::from(bytes).slice(1..);
    let wide = Tensor::from_owner(DType::F32, &[unaligned.len() / 4], unaligned).unwrap();
    let slowly = |x: &Tensor, dtype| Tensor::from_scalars(dtype, x.shape(), x.scalars()).unwrap();
    for half in [DType::F16, DType::BF16] {
        let narrow = wide.cast(half).unwrap();
        assert_eq!(narrow, slowly(&wide, half));
        assert_eq!(narrow.cast(DType::F32).unwrap(), slowly(&narrow, DType::F32));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn releasing_pages_shrinks_a_mapping_and_changes_no_tensor() {
    let contents = vec![7u8; 4 << 20];
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&contents).unwrap();
    let mapping = open_file(file.path(), Hold::Mapped).unwrap();
    let start = format!("\n{:x}-", mapping.as_ptr().addr());
    let resident_kib = || {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let figure = maps.split_once(&start).unwrap().1.split_once("Rss:").unwrap().1;
        figure.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
    let mapped = Tensor::from_owner(DType::U8, &[contents.len()], mapping).unwrap();
    let owned = Tensor::new(&[contents.len()], contents.clone()).unwrap();
    assert!(mapped == owned && resident_kib() == 4096);
    mapped.release_pages();
    owned.release_pages();
    assert_eq!(resident_kib(), 0);
    assert!(mapped.bytes() == contents && owned.bytes() == contents);
}
