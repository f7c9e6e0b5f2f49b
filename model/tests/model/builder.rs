//! What `ModelBuilder` builds. The conformance crate runs its layers.

use std::io::Write;
use std::sync::Arc;

use burst_model::builder::{Activation, Conv2d, Dense, Name};
use burst_model::{GraphError, ModelBuilder, Quantization, Shape, Tensor};

use crate::assert_fails;

type Outcome = Result<(), GraphError>;

fn output_names(builder: ModelBuilder) -> Vec<String> {
    builder.finish().unwrap().signature().outputs.into_iter().map(|spec| spec.name).collect()
}

#[test]
fn names_lead_to_shapes_and_indices() -> Outcome {
    let mut builder = ModelBuilder::new();
    builder
        .input::<f32>("image", Shape::from_iter([None, Some(8), Some(8), Some(3)]))?
        .filled_constant("filter", &[4, 3, 3, 3], 0.5f32)?
        .conv_2d("features", "image", "filter", Conv2d { strides: [2, 1], ..Conv2d::default() })?
        .relax_float(true);
    assert_eq!(builder.shape("features").unwrap().to_string(), "[?,3,6,4]");
    assert_eq!(builder.index("nothing"), None);
    let index = builder.index("features").unwrap();
    let graph = builder.finish()?;
    assert_eq!(graph.main.spec(index).name, "features");
    assert!(graph.relaxed_float);
    Ok(())
}

#[test]
fn outputs_are_named_or_else_the_unread_results() -> Outcome {
    let mut builder = ModelBuilder::new();
    builder.input::<f32>("x", [2])?.relu("z", "x")?.abs("middle", "x")?.neg("a", "middle")?;
    assert_eq!(output_names(builder.clone()), ["a", "z"]);
    builder.output("z")?.output("middle")?;
    assert_eq!(output_names(builder), ["z", "middle"]);
    assert_fails(ModelBuilder::new().finish(), "no outputs");
    Ok(())
}

#[test]
fn constants_are_copied_borrowed_filled_or_read() -> Outcome {
    let expected = Arc::new(Tensor::new(&[2], &[7i32, 7])?);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[&[0xff; 3], expected.bytes()].concat()).unwrap();
    let mut builder = ModelBuilder::new();
    builder
        .constant("copied", &[2], &[7, 7])?
        .borrowed_constant("borrowed", &expected)?
        .filled_constant("filled", &[2], 7)?
        .file_constant::<i32>("read", &[2], &file, 3)?
        .output("read")?;
    assert_fails(
        builder.file_constant::<i32>("short", &[2], &file, 4),
        "\"short\": cannot read 8 bytes at offset 4",
    );
    assert_fails(builder.constant("odd", &[3], &[1, 2]), "\"odd\": i32[3] does not take 8 bytes");
    let constants: Vec<_> =
        builder.finish()?.main.values.into_iter().filter_map(|value| value.constant).collect();
    assert_eq!(constants, [(); 4].map(|()| expected.clone()));
    assert!(Arc::ptr_eq(&constants[1], &expected));
    Ok(())
}

#[test]
fn equal_scalars_of_one_type_are_shared() -> Outcome {
    let mut builder = ModelBuilder::new();
    builder.input::<f32>("x", [2])?.input::<i32>("n", [2])?;
    builder
        .pow("a", "x", 2.0)?
        .maximum("b", "a", 2.0)?
        .minimum("c", "b", 3.0)?
        .maximum("d", "n", 2.0)?;
    assert_fails(builder.maximum("e", "n", 2.5), "2.5 is not a value of i32");
    assert_eq!(
        builder.finish()?.main.values.iter().filter(|value| value.constant.is_some()).count(),
        3
    );
    Ok(())
}

#[test]
fn a_failed_layer_names_itself_and_changes_nothing() -> Outcome {
    let mut builder = ModelBuilder::new();
    builder.input::<f32>("x", [2, 3])?.relu("y", "x")?.filled_constant("w", &[4, 3], 1f32)?;
    let before = builder.clone().finish()?;
    let bias = Dense { bias: Some("x"), ..Dense::default() };
    assert_fails(
        builder.fully_connected("z", "y", "w", bias),
        "operation 1 (FULLY_CONNECTED): cannot add \"z\"",
    );
    assert_fails(
        builder.add("z", "y", "missing\n", Activation::None),
        "there is no tensor \"missing\\n\"",
    );
    assert_fails(builder.abs("x", "y"), "there is a tensor \"x\" already");
    assert_fails(builder.concatenation("z", &[], 0), "no inputs");
    assert_eq!(builder.clone().finish()?, before);
    builder.fully_connected("z", "y", "w", Dense::default())?;
    assert_eq!(output_names(builder), ["z"]);
    Ok(())
}

#[test]
fn quantised_results_have_a_default_only_where_their_range_is_known() -> Outcome {
    let mut builder = ModelBuilder::new();
    builder.input::<i8>(Name::quantized("x", 0.5, 3), [1, 2])?;
    builder.relu("relu", "x")?.tanh("tanh", "x")?.softmax("softmax", "x", 1.0)?;
    for (name, scale, zero_point) in
        [("relu", 0.5, 3), ("tanh", 1.0 / 128.0, 0), ("softmax", 1.0 / 256.0, -128)]
    {
        assert_eq!(
            builder.spec(name).unwrap().quantization,
            Some(Quantization::PerTensor { scale, zero_point })
        );
    }
    assert_fails(builder.add("sum", "x", "x", Activation::None), "Name::quantized");
    assert_fails(builder.concatenation("both", &["x", "tanh"], 0), "Name::quantized");

    builder.constant(Name::quantized("w", 0.5, 0), &[1, 2], &[1i8, 2])?;
    builder.constant(Name::quantized("b", 1.0, 0), &[1], &[0])?;
    let bias = Dense { bias: Some("b"), ..Dense::default() };
    assert_fails(
        builder.fully_connected(Name::quantized("y", 1.0, 0), "x", "w", bias),
        "scale is 1, not 0.25",
    );
    Ok(())
}
