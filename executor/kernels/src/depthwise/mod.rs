//! Depthwise convolutions: one small filter a channel. Input: the image, with dense pixels.
//!
//! Each element type has a 3x3 form, which reads the image in place and uses each load for three
//! outputs, and a form for any window. Weights are given as `[height][width][channels]`.

mod bytes;
mod floats;

pub use bytes::{ByteChannels, ByteDepthwise};
pub use floats::FloatDepthwise;

use crate::window::{Frame, Geometry, Slide};

/// Staged rows stay in the first-level cache if they take no more than this.
const STAGE_BYTES: usize = 24 << 10;

/// Whether the 3x3 form applies: it needs the middle tap of every window to be inside the image.
fn is_three_by_three(Geometry { height, width, .. }: &Geometry) -> bool {
    let fits = |slide: &Slide| {
        let centred = slide.cell(0, 1).is_some() && slide.cell(slide.output - 1, 1).is_some();
        slide.kernel == 3 && slide.dilation == 1 && slide.stride <= 2 && centred
    };
    fits(height) && fits(width) && height.stride == width.stride
}

/// Where each tap is, in bytes from the corner of its window.
fn tap_offsets(frame: &Frame) -> Vec<usize> {
    let Geometry { height, width, .. } = frame.geometry;
    let offset = |tap: usize| {
        tap / width.kernel * height.dilation * frame.row
            + tap % width.kernel * width.dilation * frame.pixel
    };
    (0..height.kernel * width.kernel).map(offset).collect()
}
