//! Captures each frame straight into shared memory while the server works on the one before.

use burst_client::{Execution, ModelSource, PrepareOptions};
use burst_model::builder::{ModelBuilder, Pool2d};
use burst_server::Config;

const HEIGHT: usize = 240;
const WIDTH: usize = 320;
const FRAMES: usize = 4;

fn main() -> burst_examples::Result {
    let device = burst_examples::private_server(Config::default())?;

    // Stands in for a detector: the brightest pixel in each quarter of the frame.
    let quarters = Pool2d::tiles([HEIGHT / 2, WIDTH / 2]);
    let mut builder = ModelBuilder::new();
    builder
        .input::<f32>("frame", [1, HEIGHT, WIDTH, 1])?
        .max_pool_2d("peaks", "frame", quarters)?;
    let source = ModelSource::graph(&builder.finish()?)?;
    let burst = device.prepare(&source, &PrepareOptions::default())?.burst()?;

    // Each execution has its own buffers. From here on nothing is copied or allocated for a call.
    let (mut current, mut next) = (burst.execution()?, burst.execution()?);
    capture(0, &mut current)?;
    for frame in 0..FRAMES {
        current.submit()?;
        capture(frame + 1, &mut next)?;
        current.wait()?;
        println!("frame {frame}: {:?}", current.output::<f32>("peaks")?);
        std::mem::swap(&mut current, &mut next);
    }
    Ok(())
}

/// Stands in for a camera: a bright spot that moves from quarter to quarter.
fn capture(frame: usize, execution: &mut Execution) -> burst_client::Result<()> {
    let (row, column) = (frame / 2 % 2 * HEIGHT / 2, frame % 2 * WIDTH / 2);
    let pixels = execution.input_mut::<f32>("frame")?;
    pixels.fill(0.0);
    pixels[row * WIDTH + column] = 1.0;
    Ok(())
}
