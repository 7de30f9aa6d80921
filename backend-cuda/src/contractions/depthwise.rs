//! Convolutions in which each output channel reads one input channel.
//!
//! These have no operand for a tile to share. A thread sums the window for a few channels of one
//! pixel, and its neighbours find the same inputs in the L1 cache.

use tenfuse_ir::Size;
use tenfuse_ir::kernel::{Conv, Kernel, Operand};

use super::pack::packed;
use super::product::{locate_tap, pixels, zero_points};
use super::view::{count, index, is_multiple};
use crate::code::{Code, Function, Reach, memory_type, put};
use crate::loops::Epilogue;
use crate::plan::{Call, Generated, Step, ceil_div};

/// The greatest height and width of a window that are unrolled.
const MOST_UNROLLED: [i64; 2] = [3, 7];

/// Whether a convolution is depthwise.
pub(super) fn suits(conv: &Conv) -> bool {
    conv.groups > 1 && conv.channels == Size::from(conv.groups)
}

/// Whether four neighbours along an axis can be read as one.
fn comes_in_fours(operand: &Operand, axis: usize) -> bool {
    let fits = |(at, stride): (usize, &Size)| {
        if at == axis { *stride == 1 } else { is_multiple(stride, 4) }
    };
    is_multiple(&operand.offset, 4) && operand.strides.iter().enumerate().all(fits)
}

/// Writes the functions of a depthwise convolution. Their names start with `name`.
pub(super) fn generate(name: &str, kernel: &Kernel, conv: &Conv) -> Generated {
    let reach = Reach::of(kernel);
    let is_short = reach.may_be_short();
    let mut variants = vec![function(name, kernel, conv, is_short, false)];
    if is_short && !reach.is_always_short() {
        variants.push(function(name, kernel, conv, false, true));
    }
    let (functions, threads): (Vec<_>, Vec<_>) = variants.into_iter().unzip();
    let planner = Box::new(move |call: &Call| {
        let at = usize::from(is_short && !reach.allows(call.sizes));
        Ok(Step::new(at, ceil_div(call.size(&threads[at])?, 128), 128).into())
    });
    Generated { functions, planner }
}

/// A function, and the number of threads that it needs. One that `is_spare` serves only huge sizes,
/// and is written to compile quickly.
fn function(
    name: &str,
    kernel: &Kernel,
    conv: &Conv,
    is_short: bool,
    is_spare: bool,
) -> (Function, Size) {
    let mut code = Code::new(kernel).with_short_indices(is_short);
    let int = code.int();
    code.least_blocks(1);
    let (input, weights) = (&conv.input, &packed(kernel).unwrap_or_else(|| conv.weights.clone()));
    let outputs = &kernel.axes[3].extent;
    let in_fours =
        *outputs == conv.channels && comes_in_fours(input, 3) && comes_in_fours(weights, 0);
    let epilogue =
        if in_fours && !is_spare { Epilogue::widest(kernel) } else { Epilogue::single() };
    let lanes = epilogue.lanes();

    // Neighbouring threads read neighbouring inputs, whether channels come last or first.
    let mut coordinates = pixels(kernel);
    let place = if input.strides[2] == 1 { 1 } else { 3 };
    coordinates.insert(place, ("part".into(), outputs.floor_div(lanes)));
    let threads = count(&coordinates);
    put!(code, "const {int} at = ({int})blockIdx.x * 128 + threadIdx.x;");
    put!(code, "if (at >= {}) return;", code.size(&threads));
    code.unflatten("at", &coordinates);
    let channel = code.quotient("output", &outputs.floor_div(conv.groups));
    put!(code, "const {int} output = part * {lanes}, channel = {channel};");
    let zeros = zero_points(conv.coding.as_deref());
    put!(code, "{} sums[{lanes}] = {{}};", if zeros.is_some() { "u32" } else { "float" });

    let mut inside = Vec::new();
    for (axis, tap) in ["tap_y", "tap_x"].into_iter().enumerate() {
        let most = if is_spare { 1 } else { MOST_UNROLLED[axis] };
        let unroll = conv.window[axis].as_const().filter(|side| *side <= most).unwrap_or(1);
        let side = code.size(&conv.window[axis]);
        put!(code, "#pragma unroll {unroll}\nfor ({int} {tap} = 0; {tap} < {side}; ++{tap}) {{");
        inside.push(locate_tap(&mut code, conv, axis));
    }
    let element = memory_type(kernel.buffers[input.buffer].dtype);
    let pixel = index(&mut code, input, ["image", "y", "x", "channel"]);
    let tap = index(&mut code, weights, ["output", "0", "tap_y", "tap_x"]);
    let [x, w] = ["pixel", "weight"].map(|name| format!("tf_widen({name}.lane[lane])"));
    let term = match zeros {
        Some([p, q]) => {
            let p = format!("b{}[{}]", p.buffer, index(&mut code, p, []));
            let q = format!("b{}[{}]", q.buffer, index(&mut code, q, ["(output + lane)"]));
            format!("if (inside) sums[lane] += ({x} - {p}) * ({w} - {q});")
        }
        None => format!("sums[lane] = fmaf({x}, {w}, sums[lane]);"),
    };
    put!(
        code,
        "const bool inside = {};
         tf_vector<{element}, {lanes}> pixel = {{}};
         if (inside) pixel = tf_load<{lanes}>(b{} + ({pixel}));
         const auto weight = tf_load<{lanes}>(b{} + ({tap}));
         #pragma unroll
         for (int lane = 0; lane < {lanes}; ++lane) {{
           {term}
         }}\n}}\n}}",
        inside.join(" & "),
        input.buffer,
        weights.buffer
    );
    epilogue.write(&mut code, &["image", "out_y", "out_x", "output"].map(String::from));
    let suffix = if is_spare { "_long" } else { "" };
    (code.finish(format!("{name}_depthwise{suffix}"), 128), threads)
}
