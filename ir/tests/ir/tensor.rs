//! Fast conversions, and the memory of new tensors.

use tenfuse_ir::{DType, Tensor};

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
fn without_a_pager_new_tensors_are_aligned_and_start_as_zeros() {
    for len in [1, 63, 64, 65, 4 << 20] {
        let fill = |bytes: &mut [u8]| {
            bytes[len - 1] = 7;
            Ok(())
        };
        let tensor = Tensor::from_fill(DType::U8, &[len], fill).unwrap();
        assert_eq!(tensor.bytes().as_ptr().addr() % 64, 0);
        assert_eq!(tensor.bytes(), [vec![0; len - 1], vec![7]].concat());
    }
}
