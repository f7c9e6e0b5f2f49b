//! The operand types that an operation takes, written as patterns.
//!
//! A form is `inputs>outputs`, one letter an operand; spaces only group. The list may end at any
//! `|`, and `*` repeats the letter before it at least once. The main operand is the
//! first `T`, or else the first of all.
//!
//! | Letter | Operand |
//! |---|---|
//! | `T` | a tensor of the main type |
//! | `S` | likewise, with the same scale and zero point |
//! | `W` | weights: as `T`, or per channel if that is quantised |
//! | `A` | a bias: as `T`, or `I` if that is quantised |
//! | `R`, `C` | boxes, anchors: as `T`, or unsigned, symmetric 16-bit if that is quantised |
//! | `D` | box deltas: as `T`, or 8-bit if that is quantised |
//! | `I`, `B` | `TENSOR_INT32`, `TENSOR_BOOL8` |
//! | `F`, `Q`, `U` | any float tensor, any asymmetric 8-bit one, the unsigned one |
//! | `Y`, `Z` | symmetric 8-bit, symmetric 16-bit |
//! | `N` | a float, `I` or `U` tensor |
//! | `i`, `b`, `s` | `INT32`, `BOOL`, `SUBGRAPH` |
//! | `f` | `FLOAT32`, or `FLOAT16` if the main type is |
//! | `v` | a scalar that could be an element of the main tensor |
//! | `?` | anything |

use super::OperandType::{self, *};
use super::{Operand, Operation};
use crate::error::{Result, ensure, invalid};

/// What one operation accepts.
pub struct Signature {
    /// The types that its main tensor may have.
    pub types: &'static [&'static [OperandType]],
    pub forms: &'static [&'static str],
}

pub const FLOAT: &[OperandType] = &[TensorFloat32, TensorFloat16];
pub const QUANT: &[OperandType] = &[TensorQuant8Asymm, TensorQuant8AsymmSigned];
pub const UNSIGNED: &[OperandType] = &[TensorQuant8Asymm];
pub const SIGNED: &[OperandType] = &[TensorQuant8AsymmSigned];
pub const INT: &[OperandType] = &[TensorInt32];
pub const BOOL: &[OperandType] = &[TensorBool8];
pub const SINGLE: &[OperandType] = &[TensorFloat32];
pub const SYMM8: &[OperandType] = &[TensorQuant8Symm];
pub const CHANNELS: &[OperandType] = &[TensorQuant8SymmPerChannel];
pub const ASYMM16: &[OperandType] = &[TensorQuant16Asymm];
pub const SYMM16: &[OperandType] = &[TensorQuant16Symm];
pub const SUBGRAPHS: &[OperandType] = &[Subgraph];

impl Signature {
    /// Checks an operation whose operand indices are in range.
    pub fn check(&self, operation: &Operation, subgraph: &super::Subgraph) -> Result<()> {
        let (inputs, outputs) = (operation.inputs.len(), operation.outputs.len());
        let indices = operation.inputs.iter().chain(&operation.outputs);
        let operands: Vec<&Operand> = indices.map(|&index| subgraph.operand(index)).collect();
        let mut outcome = Err(invalid!("it cannot have {inputs} input(s) and {outputs} output(s)"));
        for (before, after) in self.forms.iter().filter_map(|form| form.split_once('>')) {
            if let (Some(before), Some(after)) = (expand(before, inputs), expand(after, outputs))
                && outcome.is_err()
            {
                outcome = self.check_form(&[before, after].concat(), &operands, inputs);
            }
        }
        outcome
    }

    fn check_form(&self, letters: &[u8], operands: &[&Operand], inputs: usize) -> Result<()> {
        let main = operands[letters.iter().position(|&letter| letter == b'T').unwrap_or(0)];
        let allowed = self.types.iter().any(|types| types.contains(&main.kind));
        ensure!(allowed, "it does not work on {}", main.kind);
        for (position, (&letter, operand)) in letters.iter().zip(operands).enumerate() {
            let (side, position) =
                position.checked_sub(inputs).map_or(("input", position), |at| ("output", at));
            let fits = accepts(letter, main.kind, operand.kind);
            ensure!(fits, "{side} {position} cannot be {} beside {}", operand.kind, main.kind);
            let alike = (operand.scale, operand.zero_point) == (main.scale, main.zero_point);
            ensure!(
                alike || letter != b'S' || !main.kind.has_scale(),
                "{side} {position} must have the scale and zero point of its data"
            );
        }
        Ok(())
    }
}

/// The letters for exactly `count` operands, if the pattern allows that many.
fn expand(pattern: &str, count: usize) -> Option<Vec<u8>> {
    let fixed = pattern.bytes().filter(|byte| !b" |*".contains(byte)).count();
    let mut letters = Vec::new();
    for byte in pattern.bytes() {
        match byte {
            b'|' if letters.len() == count => break,
            b'|' | b' ' => {}
            b'*' => letters.resize(letters.len() + count.checked_sub(fixed)?, *letters.last()?),
            letter => letters.push(letter),
        }
    }
    (letters.len() == count).then_some(letters)
}

fn accepts(letter: u8, main: OperandType, kind: OperandType) -> bool {
    let or_quantized = |types: &[OperandType]| match main.has_scale() {
        true => types.contains(&kind),
        false => kind == main,
    };
    match letter {
        b'T' | b'S' => kind == main,
        b'W' => or_quantized(&[main, TensorQuant8SymmPerChannel]),
        b'A' => or_quantized(INT),
        b'R' => or_quantized(ASYMM16),
        b'C' => or_quantized(SYMM16),
        b'D' => or_quantized(QUANT),
        b'I' => kind == TensorInt32,
        b'B' => kind == TensorBool8,
        b'F' => FLOAT.contains(&kind),
        b'Q' => QUANT.contains(&kind),
        b'U' => kind == TensorQuant8Asymm,
        b'Y' => kind == TensorQuant8Symm,
        b'Z' => kind == TensorQuant16Symm,
        b'N' => [FLOAT, INT, UNSIGNED].iter().any(|types| types.contains(&kind)),
        b'i' => kind == Int32,
        b'b' => kind == Bool,
        b's' => kind == Subgraph,
        b'v' if !FLOAT.contains(&main) => kind == Int32,
        b'f' | b'v' => kind == if main == TensorFloat16 { Float16 } else { Float32 },
        b'?' => kind != Subgraph,
        _ => false,
    }
}
