//! A model as Android's NNAPI has it: operands and operations, by index.
//!
//! ```
//! use burst_model::nnapi::{Model, Operand, OperandType, OperationType, Subgraph};
//!
//! let tensor = || Operand::new(OperandType::TensorFloat32, &[2, 3]);
//! let mut main = Subgraph::default();
//! let (a, b) = (main.add_input(tensor()), main.add_input(tensor()));
//! let activation = main.add_operand(Operand::int32(0));
//! let sum = main.add_output(tensor());
//! main.add_operation(OperationType::ADD, &[a, b, activation], &[sum]);
//! Model::new(main).validate()?;
//! # Ok::<(), burst_model::GraphError>(())
//! ```

mod operand;
mod operation;
mod signature;
mod validate;

use serde::{Deserialize, Serialize};

pub use operand::{ChannelQuantization, Lifetime, Operand, OperandType};
pub use operation::OperationType;

/// A whole model. The fields are open, so it means nothing until it has been validated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// What a call runs.
    pub main: Subgraph,
    /// What [`Lifetime::Subgraph`] operands refer to.
    pub referenced: Vec<Subgraph>,
    /// Whether `f32` may be computed with the range and precision of `f16`.
    pub relaxed_float: bool,
    /// The vendor extensions that its operation codes use.
    pub extensions: Vec<Extension>,
}

/// Names the extension whose operation codes have `prefix` as their upper 16 bits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extension {
    /// Of `a-z`, `0-9`, `_` and at least one `.`.
    pub name: String,
    /// Not zero.
    pub prefix: u16,
}

/// A list of operands, and operations on them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subgraph {
    /// What every index refers to.
    pub operands: Vec<Operand>,
    /// In an order in which they can run.
    pub operations: Vec<Operation>,
    /// Exactly the operands with [`Lifetime::Input`].
    pub inputs: Vec<u32>,
    /// Exactly the operands with [`Lifetime::Output`].
    pub outputs: Vec<u32>,
}

/// One operation, with the operands that NNAPI documents for its code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Operation {
    pub kind: OperationType,
    pub inputs: Vec<u32>,
    pub outputs: Vec<u32>,
}

impl Model {
    /// A model without control flow or extensions.
    pub fn new(main: Subgraph) -> Self {
        Self { main, ..Self::default() }
    }

    /// Adds a branch, loop condition or loop body, and returns an operand that refers to it.
    pub fn add_subgraph(&mut self, subgraph: Subgraph) -> Operand {
        let lifetime = Lifetime::Subgraph(self.referenced.len() as u32);
        self.referenced.push(subgraph);
        Operand { lifetime, ..Operand::new(OperandType::Subgraph, &[]) }
    }
}

impl Subgraph {
    /// Adds an operand and returns its index.
    pub fn add_operand(&mut self, operand: Operand) -> u32 {
        self.operands.push(operand);
        self.operands.len() as u32 - 1
    }

    /// Adds an operand as the next input.
    pub fn add_input(&mut self, operand: Operand) -> u32 {
        let index = self.add_operand(Operand { lifetime: Lifetime::Input, ..operand });
        self.inputs.push(index);
        index
    }

    /// Adds an operand as the next output.
    pub fn add_output(&mut self, operand: Operand) -> u32 {
        let index = self.add_operand(Operand { lifetime: Lifetime::Output, ..operand });
        self.outputs.push(index);
        index
    }

    /// Adds the next operation.
    pub fn add_operation(&mut self, kind: OperationType, inputs: &[u32], outputs: &[u32]) {
        self.operations.push(Operation {
            kind,
            inputs: inputs.to_vec(),
            outputs: outputs.to_vec(),
        });
    }

    /// An operand of this subgraph. Panics on an index that validation would refuse.
    pub fn operand(&self, index: u32) -> &Operand {
        &self.operands[index as usize]
    }
}
