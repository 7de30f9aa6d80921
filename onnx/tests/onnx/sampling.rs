//! Sampling and pooling of images.
//! Long values are ONNX Runtime's, or else the ONNX reference's.

use crate::model::check_each;

#[test]
fn grids() {
    let shared = "x = [1, 2, 3, 4, 5, 9] : f32[1, 1, 2, 3]; g = [0.2, -0.3, -1.2, 0.9, 2.5, 0] : \
                  f32[1, 1, 3, 2]";
    let cases = [
        ("y = GridSample(x, g)", "[3.08, 0.48, 0] : f32[1, 1, 1, 3]"),
        ("y = GridSample(x, g) mode=nearest padding_mode=border", "[2, 4, 3] : f32[1, 1, 1, 3]"),
        (
            "y = GridSample(x, g) mode=cubic padding_mode=reflection align_corners=1",
            "[3.310302, 3.962773, 2.671875] : f32[1, 1, 1, 3]",
        ),
        (
            "t = [1, 2, 3, 4, 5, 6] : f32[1, 2, 3]; s = [1, 1, 1, 2]; y = AffineGrid(t, s)",
            "[2.5, 4, 3.5, 8] : f32[1, 1, 2, 2]",
        ),
        (
            "r = [0, 0, 3, 2, 1, 0, 2, 1] : f32[2, 4]; i = [0, 0]; y = RoiAlign(x, r, i) \
             output_width=2",
            "[2.8125, 5.21875, 1.75, 2.25] : f32[2, 1, 1, 2]",
        ),
        (
            "r = [0, 0, 2, 1] : f32[1, 4]; i = [0]; y = RoiAlign(x, r, i) mode=max \
             sampling_ratio=2",
            "[2] : f32[1, 1, 1, 1]",
        ),
        (
            "w = [1, 2] : f32[1, 1, 2, 1]; o = 0.25 : f32[1, 4, 1, 3]; y = DeformConv(x, w, o)",
            "[8.375, 12.1875, 13.5] : f32[1, 1, 1, 3]",
        ),
    ];
    check_each(22, shared, &cases);
}

#[test]
fn windows() {
    let shared = "x = [1, -2, 3, 4, 5, 9] : f32[1, 1, 6]";
    let cases = [
        ("y = LpPool(x) kernel_shape=[2] strides=[2]", "[2.236068, 5, 10.29563] : f32[1, 1, 3]"),
        ("y = GlobalLpPool(x) p=1", "[24] : f32[1, 1, 1]"),
        (
            "p, i = MaxPool(x) kernel_shape=[2] strides=[2]; y = MaxUnpool(p, i) \
             kernel_shape=[2] strides=[2]",
            "[1, 0, 0, 4, 0, 9] : f32[1, 1, 6]",
        ),
        (
            "s = [3]; y = CenterCropPad(x, s) axes=[2]; y2 = CenterCropPad(x, s) axes=[1]",
            "[-2, 3, 4] : f32[1, 1, 3]; [0, 0, 0, 0, 0, 0, 1, -2, 3, 4, 5, 9, 0, 0, 0, 0, 0, 0] \
             : f32[1, 3, 6]",
        ),
        (
            "s = [1, 1, 2]; y = Resize(x, , , s) mode=linear antialias=1",
            "[0.777778, 5.888889] : f32[1, 1, 2]",
        ),
        (
            "c = [1, 2, 3, 4, 5, 6] : f32[1, 2, 3]; s = [1, 3]; k = [1, 2]; y = Col2Im(c, s, k) \
             pads=[0,1,0,0]",
            "[6, 8, 6] : f32[1, 1, 1, 3]",
        ),
    ];
    check_each(22, shared, &cases);
}
