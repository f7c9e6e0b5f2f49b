//! Feeds one model's output to another through a buffer that stays in the server.

use burst_client::{ModelSource, PrepareOptions, Request, Role, Shape};
use burst_model::builder::{Dense, ModelBuilder};
use burst_server::Config;

fn main() -> burst_examples::Result {
    let device = burst_examples::private_server(Config::default())?;
    let prepare = |builder: ModelBuilder| -> burst_examples::Result<_> {
        Ok(device.prepare(&ModelSource::graph(&builder.finish()?)?, &PrepareOptions::default())?)
    };

    let (mut encoder, mut head) = (ModelBuilder::new(), ModelBuilder::new());
    encoder.input::<f32>("samples", [1, 4])?.abs("features", "samples")?;
    head.input::<f32>("features", [1, 4])?
        .filled_constant("weights", &[1, 4], 0.25f32)?
        .fully_connected("loudness", "features", "weights", Dense::default())?;
    let (encoder, head) = (prepare(encoder)?, prepare(head)?);

    // The roles say how the buffer will be used, and so give it its type and shape.
    let roles = [Role::output(&encoder, "features")?, Role::input(&head, "features")?];
    let features = device.allocate(Shape::UNKNOWN, &roles)?;

    let samples = [1.0f32, -2.0, 3.0, -4.0];
    encoder.execute(Request::new().input(&samples[..]).output(&features))?;
    let outputs = head.execute(Request::new().input(&features))?;
    println!("loudness: {:?}", outputs.values::<f32>("loudness")?);
    Ok(())
}
