//! Convolution, pooling and resizing.

use tenfuse_ir::Op;

use crate::model::{check, check_each, check_run, graph, output_types};

/// An image with one channel and one axis.
fn line(elements: &str) -> String {
    format!("[{elements}] : f32[1, 1, {}]", elements.split(',').count())
}

#[track_caller]
fn check_lines(opset: i64, x: &str, shared: &str, cases: &[(&str, &str)]) {
    for (nodes, expected) in cases {
        check_each(opset, &format!("x = {}; {shared}", line(x)), &[(nodes, &line(expected))]);
    }
}

#[test]
fn convolutions() {
    let cases = [
        ("y = Conv(x, w, b)", "21.5, 32.5"),
        ("y = Conv(x, w) pads=[2,0] dilations=[2]", "10, 20, 31"),
        ("y = ConvTranspose(x, w, b)", "1.5, 12.5, 23.5, 30.5"),
        (
            "y = ConvTranspose(x, w) strides=[3] pads=[1,0] output_padding=[1]",
            "10, 0, 2, 20, 0, 3, 30, 0",
        ),
        ("y = ConvTranspose(x, w) auto_pad=SAME_UPPER", "1, 12, 23"),
        ("y = ConvTranspose(x, w) output_shape=[3]", "12, 23, 30"),
    ];
    check_lines(13, "1, 2, 3", "w = [1, 10] : f32[1, 1, 2]; b = 0.5 : f32[1]", &cases);
    let grouped = "x = [1, 2] : f32[1, 2, 1]; w = [1, 10, 100, 1000] : f32[2, 2, 1]";
    check_each(
        13,
        grouped,
        &[("y = ConvTranspose(x, w) group=2", "[1, 10, 200, 2000] : f32[1, 4, 1]")],
    );
    let corner = "x = 2 : f32[1, 1, 1, 1]; y = Conv(x, x) pads=[1,0,0,1]";
    check(13, corner, "[0, 0, 4, 0] : f32[1, 1, 2, 2]");
}

#[test]
fn transposed_convolutions_of_every_form_add_up_their_windows() {
    let text = |values: &[i64], shape: [usize; 4]| format!("{values:?} : f32{shape:?}");
    let numbers = |count: usize| Vec::from_iter((0..count as i64).map(|at| at * at % 13 - 6));
    // Groups, their inputs and outputs; then the window and the strides.
    let cases = [
        ([1, 2, 1], [3, 5], [2, 3]),
        ([2, 2, 2], [1, 2], [2, 3]),
        ([1, 1, 5], [3, 3], [2, 2]),
        ([1, 2, 5], [2, 19], [1, 17]),
        ([3, 1, 1], [4, 2], [2, 2]),
        ([3, 1, 2], [3, 3], [2, 2]),
        ([2, 1, 1], [4, 4], [3, 3]),
    ];
    for ([groups, inputs, outputs], [kh, kw], [sy, sx]) in cases {
        let (channels, filters, [height, width]) = (groups * inputs, groups * outputs, [2, 3]);
        let (x, w) = (numbers(channels * height * width), numbers(channels * outputs * kh * kw));
        // One column is cut from the left, and zeros are added below.
        let [lines, columns] = [(height - 1) * sy + kh + sy - 1, (width - 1) * sx + kw - 1];
        let mut y = vec![0; filters * lines * columns];
        for (at, value) in x.iter().enumerate() {
            let (channel, i, j) = (at / width / height, at / width % height, at % width);
            for tap in 0..outputs * kh * kw {
                let filter = channel / inputs * outputs + tap / kw / kh;
                if let Some(column) = (j * sx + tap % kw).checked_sub(1) {
                    y[(filter * lines + i * sy + tap / kw % kh) * columns + column] +=
                        value * w[channel * outputs * kh * kw + tap];
                }
            }
        }
        let (x, w) =
            (text(&x, [1, channels, height, width]), text(&w, [channels, outputs, kh, kw]));
        let attributes = format!(
            "group={groups} strides=[{sy},{sx}] pads=[0,1,0,0] output_padding=[{},0]",
            sy - 1
        );
        let nodes = format!("x = {x}; w = {w}; y = ConvTranspose(x, w) {attributes}");
        check(13, &nodes, &text(&y, [1, filters, lines, columns]));
    }
}

#[test]
fn same_padding_follows_the_size_at_run_time() {
    let graph = graph(
        13,
        "x: f32[1, 1, n]; w = [1, 10, 100] : f32[1, 1, 3]
         y = Conv(x, w) strides=[2] auto_pad=SAME_UPPER
         y2 = Conv(x, w) strides=[2] auto_pad=SAME_LOWER",
    );
    assert_eq!(output_types(&graph), "f32[1, 1, div(n + 1, 2)], f32[1, 1, div(n + 1, 2)]");
    check_run(&graph, &[&line("1, 2, 3")], &[line("210, 32"), line("210, 32")].join(";"));
    check_run(&graph, &[&line("1, 2, 3, 4")], &[line("321, 43"), line("210, 432")].join(";"));
}

#[test]
fn padding_never_wins_a_maximum_and_counts_only_when_asked() {
    let cases = [
        ("y = MaxPool(x) kernel_shape=[2] pads=[1,1] strides=[2]", "-1, -2, -4"),
        (
            "q = [0, 0, 1, 0, 0, 1]; z = Pad(x, q); y = MaxPool(z) kernel_shape=[2] strides=[2]",
            "0, -2, 0",
        ),
        ("y = MaxPool(x) kernel_shape=[2] dilations=[2]", "-1, -2"),
        ("y = MaxPool(x) kernel_shape=[3] strides=[2] ceil_mode=1", "-1, -3"),
        ("y = MaxPool(x) kernel_shape=[1] strides=[2] ceil_mode=1", "-1, -3"),
        ("y = AveragePool(x) kernel_shape=[2]", "-1.5, -2.5, -3.5"),
        ("y = AveragePool(x) kernel_shape=[3] strides=[2] pads=[1,1] ceil_mode=1", "-1.5, -3, -4"),
        (
            "y = AveragePool(x) kernel_shape=[2] strides=[2] dilations=[2] ceil_mode=1 \
             count_include_pad=1",
            "-2, -1.5",
        ),
        (
            "y = AveragePool(x) kernel_shape=[3] strides=[2] pads=[1,1] ceil_mode=1 \
             count_include_pad=1",
            "-1, -3, -2",
        ),
        ("y = GlobalAveragePool(x)", "-2.5"),
        ("y = GlobalMaxPool(x)", "-1"),
    ];
    check_lines(19, "-1, -2, -3, -4", "", &cases);
}

#[test]
fn ceil_mode_follows_the_size_at_run_time() {
    let graph =
        graph(19, "x: f32[1, 1, n]; y = AveragePool(x) kernel_shape=[2] strides=[2] ceil_mode=1");
    assert_eq!(output_types(&graph), "f32[1, 1, div(n + 1, 2)]");
    check_run(&graph, &[&line("1, 2, 3")], &line("1.5, 3"));
    check_run(&graph, &[&line("1, 2, 3, 4")], &line("1.5, 3.5"));
}

#[test]
fn max_pool_gives_the_first_position() {
    let cases = [
        ("z, y = MaxPool(x) kernel_shape=[2,2]", "[1, 6] : i64[1, 2, 1, 1]"),
        ("z, y = MaxPool(x) kernel_shape=[2,2] storage_order=1", "[2, 5] : i64[1, 2, 1, 1]"),
    ];
    check_each(12, "x = [0, 9, 0, 9, 0, 0, 9, 0] : f32[1, 2, 2, 2]", &cases);
}

#[test]
fn resizing_uses_the_given_scale_though_the_size_is_rounded_down() {
    let resize = |attributes: &str, expected| {
        let node = format!("y = Resize(x, , s) {attributes}")
            .replace("map=", "coordinate_transformation_mode=");
        check_lines(19, "0, 10, 20", "s = [1, 1, 1.5] : f32[3]", &[(&node, expected)]);
    };
    resize("", "0, 0, 10, 20");
    resize("nearest_mode=round_prefer_ceil", "0, 10, 10, 20");
    resize("nearest_mode=floor map=asymmetric", "0, 0, 10, 20");
    resize("nearest_mode=ceil map=asymmetric", "0, 10, 20, 20");
    resize("mode=linear", "0, 5, 11.666667, 18.333333");
    resize("mode=linear map=half_pixel_symmetric", "0, 6.666667, 13.333333, 20");
    resize("mode=linear map=align_corners", "0, 6.666667, 13.333333, 20");
    resize("mode=linear map=tf_half_pixel_for_nn", "3.333333, 10, 16.666667, 20");
}

#[test]
fn resizing_to_sizes() {
    let cases = [
        ("n = [1]; y = Resize(x, , , n) axes=[2] mode=cubic", "4"),
        (
            "n = [1]
             y = Resize(x, , , n) axes=[2] coordinate_transformation_mode=pytorch_half_pixel",
            "0",
        ),
        ("n = [4]; y = Resize(x, , , n) axes=[2] mode=cubic", "-0.84375, 1.8125, 6.1875, 8.84375"),
        (
            "n = [3]; r = [0.5, 1.5] : f32[2]; y = Resize(x, r, , n) axes=[2] mode=linear \
             coordinate_transformation_mode=tf_crop_and_resize extrapolation_value=-1.0",
            "4, 8, -1",
        ),
        ("n = [1, 9]; y = Resize(x, , , n) axes=[1,2] keep_aspect_ratio_policy=not_larger", "0, 8"),
    ];
    check_lines(19, "0, 8", "", &cases);
    check_lines(
        7,
        "0, 8",
        "",
        &[("y = Upsample(x) mode=linear scales=[1.0,1.0,2.0]", "0, 4, 8, 8")],
    );
    check_lines(10, "1, 2, 3, 4", "s = [1, 1, 0.6] : f32[3]", &[("y = Resize(x, s)", "1, 3")]);
}

#[test]
fn nearest_by_a_whole_factor_is_a_view() {
    let graph = graph(13, "x: f32[1, 1, n]; s = [1, 1, 3] : f32[3]; y = Resize(x, , s)");
    assert!(!graph.nodes().any(|(_, node)| matches!(node.op, Op::Gather(_))));
    assert_eq!(output_types(&graph), "f32[1, 1, 3*n]");
    check_run(&graph, &[&line("1, 2")], &line("1, 1, 1, 2, 2, 2"));
}
