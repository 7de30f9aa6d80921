//! Two-dimensional convolutions with channels-last results.

use crate::{Tensor4, Weights};

/// What is known of a convolution before its input is. Pairs are (vertical, horizontal).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    /// Input channels of all groups together.
    pub in_channels: usize,
    /// Output channels of all groups together.
    pub out_channels: usize,
    /// The number of groups, which divides both channel counts.
    pub groups: usize,
    /// The number of taps.
    pub kernel: [usize; 2],
    /// The step between windows.
    pub strides: [usize; 2],
    /// The step between taps.
    pub dilations: [usize; 2],
}

/// A convolution. Pairs are (vertical, horizontal); a one-dimensional one has height 1.
#[derive(Clone, Copy, Debug)]
pub struct Conv {
    /// Channels and window.
    pub filter: Filter,
    /// The number of images.
    pub images: usize,
    /// The height and width of the input.
    pub input_size: [usize; 2],
    /// The height and width of the result. It implies the padding below and to the right: whatever
    /// a window covers outside the input is zero.
    pub output_size: [usize; 2],
    /// The padding above and to the left.
    pub pad_before: [usize; 2],
    /// Indexed `[image, y, x, channel]`.
    pub input: Tensor4,
    /// Indexed `[out channel, in channel within the group, y, x]`.
    pub weights: Weights<Tensor4>,
}
