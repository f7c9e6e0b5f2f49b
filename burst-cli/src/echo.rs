//! The function that `burst bench --echo` calls, to time the transport with almost no work behind it.

use anyhow::{Error, ensure};
use burst_model::{Call, RunError, Signature, TensorSpec};
use burst_server::Function;
use bytesize::ByteSize;

use crate::inputs::MAX_INVENTED;

/// What a server calls the function.
pub const NAME: &str = "echo";

/// Words in a cache line.
const LINE: usize = 16;

/// Parses the size of a request.
pub fn size(text: &str) -> anyhow::Result<usize> {
    let size: ByteSize = text.parse().map_err(Error::msg)?;
    ensure!(size <= MAX_INVENTED, "the limit is {MAX_INVENTED}");
    Ok(size.0.try_into()?)
}

pub fn signature(bytes: usize) -> Signature {
    let tensor = |name| vec![TensorSpec::of::<u8>(name, [bytes])];
    Signature { inputs: tensor("request"), outputs: tensor("response"), ..Signature::default() }
}

pub fn function(bytes: usize) -> Function {
    let Signature { inputs, outputs, .. } = signature(bytes);
    Function::new(inputs, outputs, |call| add_one(call))
}

/// Adds one to each little-endian 32-bit word. Bytes left over count as a shorter word.
#[inline]
pub fn add_one(call: &impl Call) -> Result<(), RunError> {
    let omitted = || RunError::InvalidArgument("the echo needs its input and its output".into());
    let input = call.input(0).ok_or_else(omitted)?;
    let (from, to) = (input.data, call.output(0, input.dims)?.ok_or_else(omitted)?);

    let (lines, new_lines) = (from.cast::<[u32; LINE]>(), to.cast::<[u32; LINE]>());
    for index in 0..lines.len() {
        new_lines.set(index, lines.get(index).map(|word| word.wrapping_add(1)));
    }
    let (words, new_words) = (from.cast::<u32>(), to.cast::<u32>());
    for index in lines.len() * LINE..words.len() {
        new_words.set(index, words.get(index).wrapping_add(1));
    }
    let mut carry = true;
    for index in words.len() * size_of::<u32>()..from.len() {
        let sum;
        (sum, carry) = from.get(index).overflowing_add(carry.into());
        to.set(index, sum);
    }
    Ok(())
}
