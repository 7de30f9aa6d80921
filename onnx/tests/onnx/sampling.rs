//! Sampling and pooling of images.
//! Long values are ONNX Runtime's, or else the ONNX reference's.

use crate::model::{check, check_each};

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

#[test]
fn columns_add_up_in_their_pixels() {
    // The image, the window, the stride, the dilation, and the padding before and after.
    let axes: [[usize; 6]; 6] = [
        [5, 3, 1, 1, 1, 1],
        [7, 2, 2, 1, 0, 0],
        [8, 5, 2, 1, 2, 1],
        [9, 3, 2, 3, 0, 3],
        [6, 1, 3, 1, 1, 0],
        [18, 17, 1, 1, 0, 0],
    ];
    // For each tap and place, the pixel.
    let pixels = |[image, window, stride, dilation, before, after]: [usize; 6]| {
        let places = (image + before + after - (window - 1) * dilation - 1) / stride + 1;
        let pixel = |at: usize| at.checked_sub(before).filter(|&at| at < image);
        let of_tap =
            |tap| (0..places).map(|place| pixel(place * stride + tap * dilation)).collect();
        (0..window).map(of_tap).collect::<Vec<Vec<_>>>()
    };
    for (down, across) in axes.into_iter().flat_map(|down| axes.map(|across| (down, across))) {
        let (rows, columns) = (pixels(down), pixels(across));
        let (mut x, mut wanted) = (Vec::new(), vec![0i64; down[0] * across[0]]);
        for (rows, columns) in rows.iter().flat_map(|row| columns.iter().map(move |it| (row, it))) {
            for (row, column) in rows.iter().flat_map(|row| columns.iter().map(move |it| (row, it)))
            {
                x.push(x.len() as i64 + 1);
                if let (Some(row), Some(column)) = (row, column) {
                    wanted[row * across[0] + column] += x.len() as i64;
                }
            }
        }
        let [image, window, strides, dilations, before, after] =
            std::array::from_fn(|at| format!("{},{}", down[at], across[at]));
        let (taps, places) = (down[1] * across[1], rows[0].len() * columns[0].len());
        let nodes = format!(
            "x = {x:?} : i64[1, {taps}, {places}]; s = [{image}]; k = [{window}]
             y = Col2Im(x, s, k) strides=[{strides}] dilations=[{dilations}] pads=[{before},{after}]"
        );
        check(22, &nodes, &format!("{wanted:?} : i64[1, 1, {image}]"));
    }
}
