//! The TFLite importer.

mod control;
mod detection;
mod dynamic_range;
mod flatbuffer;
mod flexbuffer;
mod layers;
mod movement;
pub mod names;
mod operation;
mod recurrent;
mod rules;
mod schema;
mod scope;
pub mod tensors;

use std::collections::HashMap;

use burst_model::{GraphBuilder, SubgraphId};

use self::flatbuffer::Tables;
use crate::budget::Budget;
use crate::error::Result;
use crate::support::Answers;

/// Whether the bytes carry TFLite's file identifier.
pub fn recognizes(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(b"TFL3")
}

pub fn lower(bytes: &[u8], builder: &mut GraphBuilder) -> Result<Answers> {
    let model: schema::Model = flatbuffer::root(bytes)?;
    let file = File {
        bytes,
        codes: model.operator_codes()?,
        subgraphs: model.subgraphs()?,
        buffers: model.buffers()?,
        budget: Budget::new(bytes.len()),
    };
    scope::Scope::new(&file, 0, builder, &mut Called::default())?.lower_main()
}

pub fn operations() -> impl Iterator<Item = &'static str> {
    rules::RULES.iter().map(|rule| rule.0)
}

/// What all subgraphs of a file share.
struct File<'a> {
    bytes: &'a [u8],
    codes: Tables<'a, schema::OperatorCode<'a>>,
    subgraphs: Tables<'a, schema::SubGraph<'a>>,
    buffers: Tables<'a, schema::Buffer<'a>>,
    budget: Budget,
}

/// The subgraphs that branches and loops have named.
#[derive(Default)]
struct Called {
    /// Those being lowered, outermost first.
    open: Vec<usize>,
    /// The result of each finished one, or why it was refused.
    done: HashMap<usize, Result<SubgraphId, String>>,
}
