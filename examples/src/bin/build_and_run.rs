//! Builds a small classifier from layers, and runs it in another process.

use burst_client::{ModelSource, PrepareOptions, Tensor};
use burst_model::builder::{Dense, ModelBuilder};
use burst_server::Config;

fn main() -> burst_examples::Result {
    let device = burst_examples::private_server(Config::default())?;

    let mut builder = ModelBuilder::new();
    builder
        .input::<f32>("features", [1, 3])?
        .constant("weights", &[2, 3], &[1.0f32, 0.0, -1.0, 0.5, 0.5, 0.0])?
        .fully_connected("logits", "features", "weights", Dense::default())?
        .softmax("scores", "logits", 1.0)?;
    let source = ModelSource::graph(&builder.finish()?)?;

    let burst = device.prepare(&source, &PrepareOptions::default())?.burst()?;
    let outputs = burst.run(&[Tensor::new(&[1, 3], &[3.0f32, 1.0, 2.0])?])?;
    println!("scores: {:.2?}", outputs.values::<f32>("scores")?);
    Ok(())
}
