//! Puts an engine of your own behind the server. Its models are polynomials, written as text.

use std::sync::Arc;

use burst_client::{ModelSource, PrepareOptions, Tensor};
use burst_server::{
    Backend, Config, DeviceInfo, Failure, Invocation, Model, Preference, RunError, Runner, Shape,
    Signature, Source, TensorSpec,
};

struct Polynomials;

impl Backend for Polynomials {
    fn describe(&self) -> DeviceInfo {
        DeviceInfo { name: "polynomials".into(), ..DeviceInfo::default() }
    }

    fn prepare(&self, source: Source<'_>, _: Preference) -> Result<Arc<dyn Model>, Failure> {
        let text = str::from_utf8(source.bytes).map_err(Failure::invalid)?;
        let coefficients = text.split_whitespace().map(str::parse).collect::<Result<_, _>>();
        let any_length = |name| vec![TensorSpec::of::<f32>(name, Shape::from_iter([None]))];
        Ok(Arc::new(Polynomial {
            coefficients: coefficients.map_err(Failure::invalid)?,
            signature: Signature {
                inputs: any_length("x"),
                outputs: any_length("y"),
                ..Signature::default()
            },
        }))
    }
}

/// What all the clients of one model share.
struct Polynomial {
    coefficients: Arc<[f32]>,
    signature: Signature,
}

impl Model for Polynomial {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn runner(&self) -> Result<Box<dyn Runner>, Failure> {
        Ok(Box::new(Horner(Arc::clone(&self.coefficients))))
    }
}

/// What one burst has to itself. Scratch memory and state would go here.
struct Horner(Arc<[f32]>);

impl Runner for Horner {
    fn run(&mut self, call: &Invocation<'_>) -> Result<(), RunError> {
        // The server has checked the request. Both views are of the client's own memory.
        let (x, y) = (call.read::<f32>(0)?, call.write_shaped::<f32>(0, call.dims(0))?);
        for (index, x) in x.iter().enumerate() {
            y.set(index, self.0.iter().fold(0.0, |sum, coefficient| sum * x + coefficient));
        }
        Ok(())
    }
}

fn main() -> burst_examples::Result {
    let config = Config { backends: vec![Arc::new(Polynomials)], ..Config::default() };
    let device = burst_examples::private_server(config)?;

    let model = device.prepare(&ModelSource::bytes(b"2 0 -1")?, &PrepareOptions::default())?;
    let outputs = model.burst()?.run(&[Tensor::new(&[3], &[0.0f32, 1.0, 2.0])?])?;
    println!("2x^2 - 1 on {}: {:?}", device.info()?.name, outputs.values::<f32>("y")?);
    Ok(())
}
