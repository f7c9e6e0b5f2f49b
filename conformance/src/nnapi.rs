//! NNAPI's operator cases: gzipped JSON Lines, one small model a line, with inputs and outputs.
//!
//! As Android does, each case is also run with signed in place of unsigned quantisation, and with
//! the output shapes left unknown. Unlike there, 32-bit integers must match exactly.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use burst_model::nnapi::{self, ChannelQuantization, Lifetime, Model, OperandType, OperationType};
use burst_model::{DEFAULT_LOOP_TIMEOUT, DataType, Tensor};
use flate2::read::GzDecoder;
use serde::{Deserialize, Deserializer, de};

use crate::Problem;
use crate::compare::{Margin, check_count, check_type, compare};
use crate::engine::{Engine, Source};

/// Ends the loops that are meant to be endless, without the default's long wait.
const ENDLESS_LOOP_TIMEOUT: Duration = Duration::from_millis(100);

/// One line of a file.
#[derive(Clone, Debug, Deserialize)]
pub struct Case {
    /// Unique across the files.
    pub name: String,
    relaxed: bool,
    expect_failure: bool,
    multinomial_tolerance: f64,
    /// The main one comes first.
    subgraphs: Vec<Subgraph>,
}

#[derive(Clone, Debug, Deserialize)]
struct Subgraph {
    operands: Vec<Operand>,
    operations: Vec<Operation>,
    inputs: Vec<u32>,
    outputs: Vec<u32>,
}

#[derive(Clone, Debug, Deserialize)]
struct Operation {
    #[serde(rename = "type", deserialize_with = "operation_type")]
    kind: OperationType,
    inputs: Vec<u32>,
    outputs: Vec<u32>,
}

#[derive(Clone, Debug, Deserialize)]
struct Operand {
    #[serde(rename = "type", deserialize_with = "operand_type")]
    kind: OperandType,
    dims: Vec<u32>,
    scale: f32,
    zero_point: i32,
    channel_quant: Option<Channels>,
    lifetime: Role,
    ignored: bool,
    /// A constant's or an input's value, or an output's expected one.
    #[serde(deserialize_with = "base64")]
    data: Vec<u8>,
    subgraph: Option<u32>,
}

#[derive(Clone, Debug, Deserialize)]
struct Channels {
    scales: Vec<f32>,
    channel_dim: u32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum Role {
    ConstantCopy,
    ConstantReference,
    SubgraphInput,
    SubgraphOutput,
    TemporaryVariable,
    NoValue,
    Subgraph,
}

fn operation_type<'de, D: Deserializer<'de>>(input: D) -> Result<OperationType, D::Error> {
    let name = <&str>::deserialize(input)?;
    let found = OperationType::all().find(|kind| kind.name() == Some(name));
    found.ok_or_else(|| de::Error::custom(format!("unknown operation {name:?}")))
}

fn operand_type<'de, D: Deserializer<'de>>(input: D) -> Result<OperandType, D::Error> {
    let name = <&str>::deserialize(input)?;
    let found = OperandType::all().find(|kind| kind.name() == name);
    found.ok_or_else(|| de::Error::custom(format!("unknown type {name:?}")))
}

fn base64<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(input)?).map_err(de::Error::custom)
}

/// The cases of one file.
pub fn read(path: &Path) -> io::Result<impl Iterator<Item = io::Result<Case>> + use<>> {
    let lines = BufReader::new(GzDecoder::new(File::open(path)?)).lines();
    Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
}

impl Case {
    /// Runs the case and those derived from it.
    pub fn check(&self, engine: &dyn Engine) -> Result<(), Problem> {
        if self.expect_failure {
            return match self.run(engine, self.model(), ENDLESS_LOOP_TIMEOUT) {
                Ok(_) => Err(Problem::Wrong("it ran, but should have failed".into())),
                Err(Problem::Rejected(_)) => Ok(()),
                Err(problem) => Err(problem),
            };
        }
        self.check_model(engine, self.model())?;
        if let Some(twin) = self.signed_twin() {
            twin.check_model(engine, twin.model())
                .map_err(|problem| problem.within("signed twin"))?;
        }
        if !self.uses(&[OperationType::RANK, OperationType::IF, OperationType::WHILE]) {
            let mut model = self.model();
            let outputs =
                model.main.operands.iter_mut().filter(|each| each.lifetime == Lifetime::Output);
            outputs.for_each(|output| output.dims.fill(0));
            self.check_model(engine, model).map_err(|problem| problem.within("unknown shapes"))?;
        }
        Ok(())
    }

    /// The case's model.
    pub fn model(&self) -> Model {
        let mut subgraphs = self.subgraphs.iter().map(Subgraph::convert);
        let main = subgraphs.next().unwrap_or_default();
        Model { referenced: subgraphs.collect(), relaxed_float: self.relaxed, ..Model::new(main) }
    }

    /// The case's inputs; `None` is an omitted one.
    pub fn inputs(&self) -> Result<Vec<Option<Tensor>>, Problem> {
        let given =
            |operand: &Operand| (!operand.data.is_empty()).then(|| operand.tensor()).transpose();
        self.listed(|main| &main.inputs).map(given).collect()
    }

    fn listed(&self, list: fn(&Subgraph) -> &[u32]) -> impl Iterator<Item = &Operand> {
        let main = self.subgraphs.iter().take(1);
        main.flat_map(move |main| {
            list(main).iter().filter_map(|&at| main.operands.get(at as usize))
        })
    }

    fn uses(&self, kinds: &[OperationType]) -> bool {
        let mut operations = self.subgraphs.iter().flat_map(|subgraph| &subgraph.operations);
        operations.any(|operation| kinds.contains(&operation.kind))
    }

    fn run(
        &self,
        engine: &dyn Engine,
        model: Model,
        loops: Duration,
    ) -> Result<Vec<Tensor>, Problem> {
        engine.prepare(Source::Nnapi(model))?.start()?.call(self.inputs()?, loops)
    }

    fn check_model(&self, engine: &dyn Engine, model: Model) -> Result<(), Problem> {
        let results = self.run(engine, model, DEFAULT_LOOP_TIMEOUT)?;
        let outputs: Vec<&Operand> = self.listed(|main| &main.outputs).collect();
        check_count(results.len(), outputs.len())?;
        for (index, (actual, output)) in results.iter().zip(outputs).enumerate() {
            let verdict = match output.ignored {
                true => Ok(()),
                false if self.multinomial_tolerance > 0.0 => self.check_draws(actual, output),
                false => compare(actual, &output.tensor()?, self.margin(actual.dtype())),
            };
            verdict.map_err(|problem| problem.within(format!("output {index}")))?;
        }
        Ok(())
    }

    fn margin(&self, dtype: DataType) -> Margin {
        let half = Margin { absolute: 5.0 / 1024.0, relative: 5.0 / 1024.0 };
        let mut operands = self.subgraphs.iter().flat_map(|subgraph| &subgraph.operands);
        let coarse = self.relaxed || operands.any(|each| each.kind == OperandType::TensorFloat16);
        match dtype {
            DataType::F32 if !coarse => {
                Margin { absolute: 1e-5, relative: 5.0 * f64::from(f32::EPSILON) }
            }
            DataType::F32 | DataType::F16 => half,
            DataType::Bool | DataType::I32 => Margin::default(),
            _ => Margin::absolute(1.0),
        }
    }

    /// Each class must be drawn about as often as the softmax of the first input says.
    fn check_draws(&self, actual: &Tensor, output: &Operand) -> Result<(), Problem> {
        let dims: Vec<usize> = output.dims.iter().map(|&size| size as usize).collect();
        check_type(actual, &Tensor::zeros(DataType::I32, &dims).map_err(io::Error::other)?)?;
        let logits = self.inputs()?.into_iter().flatten().next();
        let logits = logits.ok_or_else(|| Problem::Wrong("the case has no logits".into()))?;
        let (weights, draws): (Vec<f64>, _) =
            (logits.to_floats().iter().map(|x| x.exp()).collect(), actual.to_floats());
        for (class, weight) in weights.iter().enumerate() {
            let share = draws.iter().filter(|&&draw| draw == class as f64).count() as f64
                / draws.len() as f64;
            let expected = weight / weights.iter().sum::<f64>();
            if (share - expected).abs() > self.multinomial_tolerance {
                return Err(Problem::Wrong(format!(
                    "class {class} has a share of {share}, not {expected}"
                )));
            }
        }
        Ok(())
    }

    fn signed_twin(&self) -> Option<Self> {
        const WITHOUT_TWIN: [OperationType; 5] = [
            OperationType::CAST,
            OperationType::HASHTABLE_LOOKUP,
            OperationType::LSH_PROJECTION,
            OperationType::PAD_V2,
            OperationType::QUANTIZED_16BIT_LSTM,
        ];
        let is_unsigned = |operand: &Operand| operand.kind == OperandType::TensorQuant8Asymm;
        let [main] = &self.subgraphs[..] else { return None };
        if main.operations.len() != 1
            || self.uses(&WITHOUT_TWIN)
            || !main.operands.iter().any(is_unsigned)
        {
            return None;
        }
        let mut twin = self.clone();
        for operand in twin.subgraphs[0].operands.iter_mut().filter(|operand| is_unsigned(operand))
        {
            operand.kind = OperandType::TensorQuant8AsymmSigned;
            operand.zero_point = operand.zero_point.saturating_sub(128);
            operand.data.iter_mut().for_each(|byte| *byte = byte.wrapping_sub(128));
        }
        Some(twin)
    }
}

impl Subgraph {
    fn convert(&self) -> nnapi::Subgraph {
        let operation =
            |Operation { kind, inputs, outputs }| nnapi::Operation { kind, inputs, outputs };
        nnapi::Subgraph {
            operands: self.operands.iter().map(Operand::convert).collect(),
            operations: self.operations.iter().cloned().map(operation).collect(),
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
        }
    }
}

impl Operand {
    fn convert(&self) -> nnapi::Operand {
        let lifetime = match self.lifetime {
            Role::ConstantCopy | Role::ConstantReference => Lifetime::Constant(self.data.clone()),
            Role::SubgraphInput => Lifetime::Input,
            Role::SubgraphOutput => Lifetime::Output,
            Role::TemporaryVariable => Lifetime::Temporary,
            Role::NoValue => Lifetime::NoValue,
            // The file counts the main subgraph too.
            Role::Subgraph => Lifetime::Subgraph(self.subgraph.unwrap_or(0).wrapping_sub(1)),
        };
        let channels = self.channel_quant.clone();
        let channels = channels.map(|Channels { scales, channel_dim }| ChannelQuantization {
            scales,
            axis: channel_dim,
        });
        let plain =
            nnapi::Operand::new(self.kind, &self.dims).quantized(self.scale, self.zero_point);
        nnapi::Operand { lifetime, channels, ..plain }
    }

    fn tensor(&self) -> Result<Tensor, Problem> {
        let dims: Vec<usize> = self.dims.iter().map(|&size| size as usize).collect();
        let data = if dims.contains(&0) { &[] } else { self.data.as_slice() };
        Ok(Tensor::from_bytes(self.kind.dtype(), &dims, data).map_err(io::Error::other)?)
    }
}
