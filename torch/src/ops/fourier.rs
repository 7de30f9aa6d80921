//! Fourier transforms.

use tenfuse_ops::fourier::{Divisor, Transform};
use tenfuse_ops::{complex, signal};

use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "_fft_r2c" | "_fft_c2r" | "_fft_c2c" => core,
        "stft" => stft,
        _ if matches!(kind(name)?, "fft" | "ifft" | "rfft" | "irfft" | "hfft" | "ihfft") => public,
        _ => return None,
    })
}

/// Such as `rfft`, for `fft_rfft`, `fft_rfft2` and `fft_rfftn`.
fn kind(name: &str) -> Option<&str> {
    name.strip_prefix("fft_").map(|name| name.strip_suffix(['2', 'n']).unwrap_or(name))
}

/// The first operand, with a last axis for its one or two parts.
fn signal(b: &mut Builder, n: &mut Call) -> Result {
    if let Arg::Complex(z) = n.arg(0)? {
        return Ok(z);
    }
    let x = n.typed(b, 0)?;
    with_axis(b, x, rank(b, x))
}

/// Transforms along several axes, each to a length. Only the last one's spectrum can be halved.
fn transform(
    b: &mut Builder,
    mut x: Value,
    axes: Vec<(usize, Size)>,
    [inverse, is_halved]: [bool; 2],
    divisor: Divisor,
) -> Result {
    ensure!(!axes.is_empty(), Unsupported, "there is no axis to transform");
    let (last, to_real) = (axes.len() - 1, inverse && is_halved);
    let mut steps = Vec::from_iter(axes.into_iter().enumerate());
    if !to_real {
        steps.reverse();
    }
    for (at, (axis, len)) in steps {
        x = Transform { len, inverse, one_sided: is_halved && at == last, divisor }
            .along(b, x, axis)?;
    }
    if to_real { without_axes(b, x, &[rank(b, x) - 1]) } else { Ok(x) }
}

/// The three operators into which the others decompose.
fn core(b: &mut Builder, n: &mut Call) -> Result {
    let (x, to_real) = (signal(b, n)?, n.name == "_fft_c2r");
    let axes = ops::axes(&n.ints("dim")?, rank(b, x) - 1)?;
    let mut axes = Vec::from_iter(axes.into_iter().map(|axis| (axis, b.shape(x)[axis].clone())));
    if let Some((_, len)) = axes.last_mut().filter(|_| to_real) {
        *len = n.size(b, "last_dim_size")?;
    }
    let divisor = match n.int("normalization", 0)? {
        0 => Divisor::One,
        1 => Divisor::Root,
        _ => Divisor::Length,
    };
    let form = [to_real | !n.flag("forward", true)?, to_real | n.flag("onesided", false)?];
    transform(b, x, axes, form, divisor)
}

/// The functions of `torch.fft`. A Hermitian transform is the conjugate of the opposite real one.
fn public(b: &mut Builder, n: &mut Call) -> Result {
    let (mut x, kind) = (signal(b, n)?, kind(n.name).unwrap_or_default());
    let (count, is_single) = (rank(b, x) - 1, n.name.ends_with("fft"));
    let (lens, mut axes) = (n.sizes(b, if is_single { "n" } else { "s" })?, n.ints("dim")?);
    if n.optional("dim").is_none() {
        let taken = match lens.len() {
            _ if is_single => 1,
            _ if n.name.ends_with('2') => 2,
            0 => count,
            given => given,
        };
        axes.extend(-(taken as i64)..0);
    }
    ensure!(
        lens.is_empty() || lens.len() == axes.len(),
        Model,
        "there is not a size for each axis"
    );
    let (to_real, last) = (matches!(kind, "irfft" | "hfft"), axes.len().saturating_sub(1));
    let axes = ops::axes(&axes, count)?.into_iter().enumerate().map(|(at, axis)| {
        let own = &b.shape(x)[axis];
        let default = if to_real && at == last { (own - 1) * 2 } else { own.clone() };
        (axis, lens.get(at).filter(|len| **len != -1).cloned().unwrap_or(default))
    });
    let axes = Vec::from_iter(axes);
    let [plain, opposite] = match kind.starts_with('i') {
        true => [Divisor::Length, Divisor::One],
        false => [Divisor::One, Divisor::Length],
    };
    let divisor =
        n.choice("norm", &[("backward", plain), ("forward", opposite), ("ortho", Divisor::Root)])?;
    if kind == "hfft" && n.is_complex() {
        x = conjugate(b, x)?;
    }
    let form = [to_real || kind == "ifft", !matches!(kind, "fft" | "ifft")];
    let y = transform(b, x, axes, form, divisor)?;
    if kind == "ihfft" { conjugate(b, y) } else { Ok(y) }
}

fn conjugate(b: &mut Builder, z: Value) -> Result {
    let parts = complex::parts(b, z)?;
    complex::conjugate(b, parts).and_then(|parts| complex::joined(b, parts))
}

/// `torch.stft` pads the signal itself, before it calls this.
fn stft(b: &mut Builder, n: &mut Call) -> Result {
    let (x, len) = (signal(b, n)?, n.count("n_fft", 1)?);
    let (is_batch, is_real) = (rank(b, x) > 2, b.shape(x)[rank(b, x) - 1] == 1);
    let x = if is_batch { x } else { with_axis(b, x, 0)? };
    let [_, whole, _] = ops::dimensions(b, x)?;
    b.require(Condition::at_most(len, whole), "the signal is shorter than n_fft")?;
    let (hop, width) = (n.count("hop_length", len as i64 / 4)?, n.count("win_length", len as i64)?);
    ensure!(!n.flag("align_to_window", false)?, Unsupported, "align_to_window is not supported");
    n.ignore(&["return_complex"]);
    let window = n.optional("window").unwrap_or(Arg::Int(Size::ONE)).to(b, b.dtype(x))?;
    let window = b.broadcast_to(window, &[width.into()])?;
    let window = ops::pad::centre(b, window, 0, &len.into(), false)?;
    let divisor = if n.flag("normalized", false)? { Divisor::Root } else { Divisor::One };
    let one_sided = n.flag("onesided", is_real)?;
    let transform = Transform { len: len.into(), inverse: false, one_sided, divisor };
    let frames = signal::stft(b, x, Some(window), hop, &transform)?;
    let spectra = b.permute(frames, &[0, 2, 1, 3])?;
    if is_batch { Ok(spectra) } else { without_axes(b, spectra, &[0]) }
}
