//! Operations on boxes. Quantised ones compute on floats.

use burst_model::op::{
    BoxNms, Detection, DetectionPostprocess, GenerateProposals, Roi, Suppression,
};
use burst_model::{Op, ValueId};

use super::Operation;
use crate::build::Build;
use crate::error::Result;

/// Adds a node on the first `count` inputs, of which the first `images` follow a layout flag.
fn node(
    op: &mut Operation,
    detection: Detection,
    count: usize,
    (images, layout): (usize, usize),
) -> Result<Vec<ValueId>> {
    let mut inputs = Vec::new();
    for position in 0..count {
        let input =
            if position < images { op.image(position, layout)? } else { op.input(position)? };
        inputs.push(op.g.real(input)?);
    }
    Ok(op.g.node(Op::Detection(detection), &inputs)?)
}

const NO_IMAGES: (usize, usize) = (0, 0);

/// A limit that a negative number lifts.
fn limit(op: &Operation, position: usize) -> Result<Option<usize>> {
    Ok(usize::try_from(op.int(position)?).ok())
}

pub fn box_transform(op: &mut Operation) -> Result<Vec<ValueId>> {
    node(op, Detection::BoxTransform, 4, NO_IMAGES)
}

pub fn box_nms(op: &mut Operation) -> Result<Vec<ValueId>> {
    let [iou_threshold, sigma, drop_threshold] = op.floats(6)?;
    let suppression = match op.int(5)? {
        0 => Suppression::Hard { iou_threshold },
        1 => Suppression::Linear { iou_threshold },
        2 => Suppression::Gaussian { sigma },
        kernel => return Err(malformed!("{kernel} is not a suppression kernel")),
    };
    let (score_threshold, max_per_image) = (op.float(3)?, limit(op, 4)?);
    let options = BoxNms { score_threshold, max_per_image, suppression, drop_threshold };
    node(op, Detection::BoxNms(options), 3, NO_IMAGES)
}

pub fn postprocess(op: &mut Operation) -> Result<Vec<ValueId>> {
    let regular = op.flag(7)?;
    let options = DetectionPostprocess {
        scales: op.floats(3)?,
        regular,
        max_detections: op.size(8)?,
        classes_per_detection: if regular { 0 } else { op.size(9)? },
        max_per_class: if regular { op.size(10)? } else { 0 },
        score_threshold: op.float(11)?,
        iou_threshold: op.float(12)?,
        background_classes: 1,
        first_label: op.flag(13)?.into(),
        keep_ties: false,
    };
    node(op, Detection::Postprocess(options), 3, NO_IMAGES)
}

pub fn generate_proposals(op: &mut Operation) -> Result<Vec<ValueId>> {
    let options = GenerateProposals {
        strides: op.floats(4)?,
        max_before_nms: limit(op, 6)?.filter(|&limit| limit > 0),
        max_after_nms: limit(op, 7)?,
        iou_threshold: op.float(8)?,
        min_size: op.float(9)?,
    };
    node(op, Detection::GenerateProposals(options), 4, (2, 10))
}

pub fn keypoints(op: &mut Operation) -> Result<Vec<ValueId>> {
    node(op, Detection::HeatmapMaxKeypoint, 2, (1, 2))
}

/// Aligns if there are `samples`, and otherwise pools.
pub fn roi(op: &mut Operation, samples: Option<[usize; 2]>, layout: usize) -> Result<ValueId> {
    let roi = Roi { size: op.sizes(3)?, ratios: op.floats(5)? };
    let detection =
        samples.map_or(Detection::RoiPool(roi), |samples| Detection::RoiAlign { roi, samples });
    let bins = node(op, detection, 3, (1, layout))?[0];
    op.in_layout(bins, layout)
}
