//! One operation's operands, as its lowering reads them. Validation has checked their number and
//! types.

use burst_model::nnapi::{self, Lifetime, Operand, OperandType, Subgraph};
use burst_model::op::Unary;
use burst_model::{GraphBuilder, Op, TensorSpec, ValueId};

use super::{Callee, Callees, rules};
use crate::build::{Build, size, typed};
use crate::error::Result;

pub struct Operation<'a> {
    pub g: &'a mut GraphBuilder,
    pub subgraph: &'a Subgraph,
    pub operation: &'a nnapi::Operation,
    pub values: &'a [Option<ValueId>],
    pub(super) callees: &'a Callees,
}

impl<'a> Operation<'a> {
    /// The results, each a value of its own with its operand's type and shape.
    pub fn lower(mut self) -> Result<Vec<ValueId>> {
        let mut unused = self.g.subgraph().values.len();
        let mut results = rules::lower(&mut self)?;
        for (position, result) in results.iter_mut().enumerate() {
            let declared = self.output(position).spec();
            let TensorSpec { dtype, quantization, .. } = declared.clone();
            let real = self.g.dtype(*result).is_float() || self.g.quantization(*result).is_some();
            *result = match real {
                true => self.g.convert(*result, dtype, quantization)?,
                false => self.g.relabel(*result, dtype, quantization)?,
            };
            if result.0 < unused {
                *result = self.g.op(Op::Identity, &[*result])?;
            }
            unused = result.0 + 1;
            self.g.refine(*result, &declared.shape)?;
        }
        Ok(results)
    }

    pub fn input_count(&self) -> usize {
        self.operation.inputs.len()
    }

    pub fn output_count(&self) -> usize {
        self.operation.outputs.len()
    }

    fn operand(&self, position: usize) -> Option<&'a Operand> {
        Some(self.subgraph.operand(*self.operation.inputs.get(position)?))
    }

    pub fn is(&self, position: usize, kind: OperandType) -> bool {
        self.operand(position).is_some_and(|operand| operand.kind == kind)
    }

    pub fn scale(&self, position: usize) -> f32 {
        self.operand(position).map_or(0.0, |operand| operand.scale)
    }

    pub fn output(&self, position: usize) -> &'a Operand {
        self.subgraph.operand(self.operation.outputs[position])
    }

    /// The type and quantisation of the first output.
    pub fn result_type(&self) -> TensorSpec {
        let TensorSpec { dtype, quantization, .. } = self.output(0).spec();
        typed(dtype, quantization)
    }

    /// An input that may have no value, or be past the end of the list.
    pub fn optional(&self, position: usize) -> Option<ValueId> {
        self.values[*self.operation.inputs.get(position)? as usize]
    }

    pub fn input(&self, position: usize) -> Result<ValueId> {
        self.optional(position).ok_or_else(|| malformed!("input {position} is required"))
    }

    pub fn inputs<const N: usize>(&self, first: usize) -> Result<[ValueId; N]> {
        self.each(first, Self::input, ValueId(0))
    }

    pub fn inputs_from(&self, first: usize) -> Result<Vec<ValueId>> {
        (first..self.input_count()).map(|position| self.input(position)).collect()
    }

    /// An input as floats.
    pub fn real(&mut self, position: usize) -> Result<ValueId> {
        let input = self.input(position)?;
        self.g.real(input)
    }

    pub(super) fn callee(&self, position: usize) -> Result<Callee> {
        match self.operand(position).map(|operand| &operand.lifetime) {
            Some(&Lifetime::Subgraph(index)) => {
                self.callees[index as usize].clone().map_err(|reason| unsupported!("{reason}"))
            }
            _ => Err(malformed!("input {position} is not a subgraph")),
        }
    }

    fn scalar(&self, position: usize) -> Result<f64> {
        let number = self.g.known_number(self.input(position)?);
        number.ok_or_else(|| unsupported!("input {position} must be a constant"))
    }

    pub fn int(&self, position: usize) -> Result<i64> {
        Ok(self.scalar(position)? as i64)
    }

    pub fn float(&self, position: usize) -> Result<f32> {
        Ok(self.scalar(position)? as f32)
    }

    pub fn floats<const N: usize>(&self, first: usize) -> Result<[f32; N]> {
        self.each(first, Self::float, 0.0)
    }

    pub fn size(&self, position: usize) -> Result<usize> {
        size(self.int(position)?, &format!("input {position}"))
    }

    pub fn sizes<const N: usize>(&self, first: usize) -> Result<[usize; N]> {
        self.each(first, Self::size, 0)
    }

    /// A flag, which is off if the list ends before it.
    pub fn flag(&self, position: usize) -> Result<bool> {
        Ok(position < self.input_count() && self.scalar(position)? != 0.0)
    }

    /// An axis, which is the last if the list ends before it.
    pub fn axis(&self, position: usize) -> Result<i64> {
        if position < self.input_count() { self.int(position) } else { Ok(-1) }
    }

    fn each<T: Copy, const N: usize>(
        &self,
        first: usize,
        read: fn(&Self, usize) -> Result<T>,
        blank: T,
    ) -> Result<[T; N]> {
        let mut items = [blank; N];
        for (item, position) in items.iter_mut().zip(first..) {
            *item = read(self, position)?;
        }
        Ok(items)
    }

    /// Adds a node that gives the first output's type directly.
    pub fn compute(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        let output = self.result_type();
        Ok(self.g.op_as(op, inputs, output)?)
    }

    /// Applies the fused activation that an input names.
    pub fn activate(&mut self, x: ValueId, position: usize) -> Result<ValueId> {
        let function = match self.int(position)? {
            0 => return Ok(x),
            1 => Unary::RELU,
            2 => Unary::RELU1,
            3 => Unary::RELU6,
            code => return Err(malformed!("{code} is not an activation")),
        };
        emit!(self.g, function, x)
    }

    /// An image input as channels-last, given the position of the layout flag.
    pub fn image(&mut self, position: usize, layout: usize) -> Result<ValueId> {
        let x = self.input(position)?;
        if self.flag(layout)? { emit!(self.g, Op::Transpose, x, [0, 2, 3, 1]) } else { Ok(x) }
    }

    /// A channels-last result in the operation's own layout.
    pub fn in_layout(&mut self, x: ValueId, layout: usize) -> Result<ValueId> {
        if self.flag(layout)? { emit!(self.g, Op::Transpose, x, [0, 3, 1, 2]) } else { Ok(x) }
    }

    /// A result that may have lost every axis. NNAPI has no tensors of rank 0.
    pub fn at_least_1d(&mut self, x: ValueId) -> Result<ValueId> {
        match self.g.spec(x).shape.rank() {
            Some(0) => Ok(self.g.reshape(x, &[1])?),
            Some(_) => Ok(x),
            None => emit!(self.g, Op::Broadcast, x, [1]),
        }
    }
}
