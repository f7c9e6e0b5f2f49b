//! What the two sides do to the payload. Every peer runs these same functions.

use burst_server::{View, ViewMut};

const BLOCK: usize = 16;

/// Writes the whole input.
#[inline(never)]
pub fn fill(input: &mut [u32], value: u32) {
    input.fill(value);
}

#[inline(never)]
pub fn add_one(input: View<'_, u32>, output: ViewMut<'_, u32>) {
    let whole = input.len() / BLOCK * BLOCK;
    for index in (0..whole).step_by(BLOCK) {
        output.store(index, input.load::<BLOCK>(index).map(|word| word.wrapping_add(1)));
    }
    for index in whole..input.len() {
        output.set(index, input.get(index).wrapping_add(1));
    }
}

/// Reads the whole output, and fails unless it is right.
#[inline(never)]
pub fn check(output: &[u32], filled_with: u32) -> anyhow::Result<()> {
    let expected = filled_with.wrapping_add(1);
    anyhow::ensure!(
        output.iter().fold(0, |bits, word| bits | (word ^ expected)) == 0,
        "a wrong answer"
    );
    Ok(())
}
