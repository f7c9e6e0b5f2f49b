//! The custom operator that ends an SSD.

use burst_model::op::{Binary, Detection, DetectionPostprocess};
use burst_model::{GraphBuilder, Op, ValueId};

use super::flexbuffer::Numbers;
use super::operation::Operation;
use crate::build::{Build, size};
use crate::error::Result;

/// `deltas, scores, anchors -> boxes, classes, scores, count`, with every output a float.
pub fn postprocess(g: &mut GraphBuilder, op: &mut Operation) -> Result<Vec<ValueId>> {
    let (options, [deltas, scores, anchors]) =
        (Numbers::read(op.table.custom_options()?)?, op.first()?);
    let number = |key| options.get(key).ok_or_else(|| malformed!("option {key} is required"));
    let count = |key| size(number(key)? as i64, key);
    let (classes, columns) =
        (count("num_classes")?, g.fixed_dim(scores, 2, "the number of scores")?);
    ensure!(
        columns == classes || columns == classes + 1,
        "{columns} scores do not fit {classes} classes"
    );
    let scales = [number("y_scale")?, number("x_scale")?, number("h_scale")?, number("w_scale")?];
    let settings = DetectionPostprocess {
        scales: scales.map(|scale| scale as f32),
        regular: options.get("use_regular_nms").is_some_and(|flag| flag != 0.0),
        max_detections: count("max_detections")?,
        classes_per_detection: count("max_classes_per_detection")?,
        max_per_class: options
            .get("detections_per_class")
            .map_or(Ok(100), |_| count("detections_per_class"))?,
        score_threshold: number("nms_score_threshold")? as f32,
        iou_threshold: number("nms_iou_threshold")? as f32,
        background_classes: columns - classes,
        first_label: 0,
        keep_ties: true,
    };
    let per_box = if settings.regular { 1 } else { settings.classes_per_detection };
    refuse_if!(per_box > classes, "it reports more classes for a box than there are");
    let inputs = [g.real(scores)?, g.real(deltas)?, g.real(anchors)?];
    let results = g.node(Op::Detection(Detection::Postprocess(settings)), &inputs)?;
    // TFLite counts boxes, however many classes it reports for each.
    let count = emit!(g, Binary::Div, results[3], per_box as f64)?;
    // Converters leave the types of these outputs at whatever the rest of the model has.
    for output in &mut op.outputs {
        (output.dtype, output.quantization) = (burst_model::DataType::F32, None);
    }
    Ok(vec![results[1], results[2], results[0], count])
}
