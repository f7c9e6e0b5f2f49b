//! Reading a feature map within boxes.

use burst_model::op::Roi;
use burst_model::{DataType, Tensor};

use super::{Job, Rect, Result, images_of, invalid};
use crate::reference::layout::{count, each_index};

/// One output bin of a region of interest. Pairs are height first, in cells of the map.
struct Bin<'a> {
    image: &'a [f64],
    start: [f64; 2],
    end: [f64; 2],
    index: [usize; 2],
}

/// Calls `fill` on every bin with its channels, which start at zero.
fn each_bin(
    job: &Job,
    roi: &Roi,
    mut fill: impl FnMut(&Bin, &mut [f64]) -> Result<()>,
) -> Result<Tensor> {
    let (x, [images, height, width, channels]) = (job.reals(0)?, job.sizes(0));
    let (mut output, image_len) = (vec![0.0; count(job.output_dims(0))], height * width * channels);
    let mut targets = output.chunks_mut(channels);
    for (Rect(corners), image) in Rect::all(job, 1)?.into_iter().zip(images_of(job, images)?) {
        let on_map = |axis: usize, corner: f64| f64::from(corner as f32 / roi.ratios[axis]);
        let [start, end] = [0, 2].map(|at| [on_map(0, corners[at + 1]), on_map(1, corners[at])]);
        if !(start[0] >= 0.0
            && start[1] >= 0.0
            && end[0] <= height as f64
            && end[1] <= width as f64)
        {
            return Err(invalid(format!("box {corners:?} is outside the feature map")));
        }
        let image = &x[image * image_len..][..image_len];
        for (index, target) in each_index(&roi.size, |at| [at[0], at[1]]).zip(&mut targets) {
            fill(&Bin { image, start, end, index }, target)?;
        }
    }
    job.store(0, output)
}

pub fn align(job: &Job, roi: &Roi, samples: [usize; 2]) -> Result<Tensor> {
    let [_, height, width, channels] = job.sizes(0);
    each_bin(job, roi, |bin, target| {
        // The two cells around each sample on an axis, with their shares of the bin's mean.
        let taps = |axis: usize, size: usize| {
            let step = (bin.end[axis] - bin.start[axis]).max(1.0) / roi.size[axis] as f64;
            let count = if samples[axis] > 0 { samples[axis] } else { step.ceil() as usize };
            (0..count).flat_map(move |sample| {
                let within = bin.index[axis] as f64 + (sample as f64 + 0.5) / count as f64;
                let at = (bin.start[axis] + step * within).min((size - 1) as f64);
                [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(size - 1), at.fract())]
                    .map(|(cell, weight)| (cell, weight / count as f64))
            })
        };
        for (y, down) in taps(0, height) {
            for (x, across) in taps(1, width) {
                let cell = &bin.image[(y * width + x) * channels..];
                target.iter_mut().zip(cell).for_each(|(sum, value)| *sum += down * across * value);
                job.spend(channels)?;
            }
        }
        Ok(())
    })
}

pub fn pool(job: &Job, roi: &Roi) -> Result<Tensor> {
    let [_, height, width, channels] = job.sizes(0);
    each_bin(job, roi, |bin, target| {
        let cells = |axis: usize, size: usize| {
            let [start, end] = [bin.start, bin.end].map(|corner| corner[axis].round() as usize);
            let (side, index, bins) = (end - start + 1, bin.index[axis], roi.size[axis]);
            start + index * side / bins..(start + ((index + 1) * side).div_ceil(bins)).min(size)
        };
        let (rows, columns) = (cells(0, height), cells(1, width));
        let places = rows.clone().flat_map(|y| columns.clone().map(move |x| y * width + x));
        for (channel, target) in target.iter_mut().enumerate() {
            let values = places.clone().map(|place| bin.image[place * channels + channel]);
            *target = values.reduce(f64::max).unwrap_or(0.0);
        }
        job.spend(rows.len() * columns.len() * channels)
    })
}

pub fn keypoints(job: &Job) -> Result<Vec<Tensor>> {
    let (maps, [_, side, _, points]) = (job.reals(0)?, job.sizes(0));
    let tolerance = if job.tensor(0).dtype() == DataType::F16 { 1e-3 } else { 1e-5 };
    let (mut scores, mut places) = (Vec::new(), Vec::new());
    for (rect, maps) in Rect::all(job, 1)?.into_iter().zip(maps.chunks(side * side * points)) {
        for point in 0..points {
            let value = |cell: usize| maps[cell * points + point];
            let peak = (0..side * side).fold(0, |a, b| if value(b) > value(a) { b } else { a });
            let around =
                |at: usize| [at.abs_diff(1), at, if at + 1 < side { at + 1 } else { side - 2 }];
            let index = [peak % side, peak / side];
            let grid = around(index[1]).map(|y| around(index[0]).map(|x| value(y * side + x)));
            let (score, offset) = refine(grid, tolerance);
            scores.push(score);
            places.extend([0, 1].map(|axis| {
                let fraction = (index[axis] as f64 + offset[axis] + 0.5) / side as f64;
                rect.0[axis] + fraction * rect.size()[axis]
            }));
        }
    }
    Ok(vec![job.store(0, scores)?, job.store(1, places)?])
}

/// The top of the quadratic through a peak's neighbourhood, and its `[x, y]` offset.
fn refine(grid: [[f64; 3]; 3], tolerance: f64) -> (f64, [f64; 2]) {
    let [[top_left, top, top_right], [left, peak, right], [bottom_left, bottom, bottom_right]] =
        grid;
    let (gx, gy) = ((right - left) / 2.0, (bottom - top) / 2.0);
    let (xx, yy) = (left - 2.0 * peak + right, top - 2.0 * peak + bottom);
    let xy = (top_left - top_right - bottom_left + bottom_right) / 4.0;
    let determinant = xx * yy - xy * xy;
    if determinant.abs() < tolerance + tolerance * xx * yy {
        return (peak, [0.0; 2]);
    }
    let offset = [xy * gy - yy * gx, xy * gx - xx * gy].map(|part| part / determinant);
    let shrink = (1.5 / offset[0].abs().max(offset[1].abs())).min(1.0);
    let [dx, dy] = offset.map(|part| part * shrink);
    (peak + gx * dx + gy * dy + (xx * dx * dx + 2.0 * xy * dx * dy + yy * dy * dy) / 2.0, [dx, dy])
}
