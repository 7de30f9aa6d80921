//! Recurrences.
//! Long values are ONNX Runtime's, or else the ONNX reference's.

use crate::model::{check_each, check_run, graph};

#[test]
fn lstm() {
    let shared = "x = [-0.75, 0.75, 0.25, -0.25] : f32[2, 2, 1]; w = [1, 0.5, 0.5, 0.75] : \
                  f32[1, 4, 1]; r = [0, 0.25, 0.75, -0.25] : f32[1, 4, 1]; b = [0.5, 0.75, -1, \
                  -0.75, 0, 0.25, 0.5, -0.25] : f32[1, 8]; h = [1, -0.25] : f32[1, 2, 1]; p = \
                  [0.25, -0.25, -0.25] : f32[1, 3]; n = [2, 1] : i32[2]";
    let cases = [
        (
            "y, y2, y3 = LSTM(x, w, r, b, , h, h, p) hidden_size=1",
            "[-0.047243, -0.294278, -0.342813, -0.363703] : f32[2, 1, 2, 1]; [-0.342813, \
             -0.363703] : f32[1, 2, 1]; [-0.475711, -0.55691] : f32[1, 2, 1]",
        ),
        (
            "y, y2 = LSTM(x, w, r, b, n) hidden_size=1 direction=reverse clip=0.5 input_forget=1",
            "[-0.217091, -0.156066, -0.17427, 0] : f32[2, 1, 2, 1]; [-0.217091, -0.156066] : \
             f32[1, 2, 1]",
        ),
    ];
    check_each(22, shared, &cases);
}

#[test]
fn gru() {
    let shared = "x = [1, -0.5] : f32[2, 1, 1]; w = [-0.5, 0.75, -0.25, 0.25, 0, 0.5] : f32[2, \
                  3, 1]; r = [0.5, -0.25, 0.25, -0.75, 1, -1] : f32[2, 3, 1]; b = [-1, 0.5, \
                  -0.25, 0.25, -0.5, -0.75, 0.25, -0.75, -0.75, 0.25, 0.25, 0.75] : f32[2, 6]";
    let cases = [
        (
            "y, y2 = GRU(x, w, r, b) hidden_size=1 direction=bidirectional",
            "[-0.659371, 0.079798, -0.71498, -0.099764] : f32[2, 2, 1, 1]; [-0.71498, 0.079798] \
             : f32[2, 1, 1]",
        ),
        (
            "y = GRU(x, w, r, b) hidden_size=1 direction=bidirectional linear_before_reset=1",
            "[-0.595029, -0.160114, -0.516134, -0.25049] : f32[2, 2, 1, 1]",
        ),
    ];
    check_each(22, shared, &cases);
}

#[test]
fn determinants_and_running_sums() {
    let shared = "x = [0, 2, 1, 3, 1, 2, 2, 4] : f32[2, 2, 2]";
    let cases = [
        ("y = Det(x)", "[-2, 0] : f32[2]"),
        ("z = 0 : f32[2, 0, 0]; y = Det(z)", "[1, 1] : f32[2]"),
        ("a = 2 : i64[]; y = CumProd(x, a) exclusive=1", "[1, 0, 1, 1, 1, 1, 1, 2] : f32[2, 2, 2]"),
        (
            "z = [-inf, -1000, -1000, 1000] : f32[4]; y = LogCumSumExp(z)",
            "[-inf, -1000, -999.3068, 1000] : f32[4]",
        ),
    ];
    check_each(29, shared, &cases);
}

#[test]
fn one_import_serves_every_length() {
    let source = "x: f32[n, t, 1]; w = 1 : f32[1, 1, 1]; r = 2 : f32[1, 1, 1]
        y, y2 = RNN(x, w, r) layout=1 activations=LeakyRelu| activation_alpha=[0.5]";
    let graph = graph(22, source);
    let expected = "[1, 4, -1] : f32[1, 3, 1, 1]; -1 : f32[1, 1, 1]";
    check_run(&graph, &["[1, 2, -10] : f32[1, 3, 1]"], expected);
    check_run(&graph, &["0 : f32[2, 0, 1]"], "0 : f32[2, 0, 1, 1]; 0 : f32[2, 1, 1]");
}
