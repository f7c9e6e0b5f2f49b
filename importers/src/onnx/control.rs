//! `If`, `Loop` and `Scan`.
//!
//! ONNX's inner graphs see the names around them, and the graph's subgraphs see only their inputs.
//! So each outer value that one reads becomes a further input, or a constant of its own.

use std::collections::BTreeSet;

use burst_model::op::Binary::{Add, And, Sub};
use burst_model::op::Compare::Less;
use burst_model::{DataType, GraphBuilder, Op, Shape, SubgraphId, TensorSpec, ValueId};

use super::layout::Laid;
use super::node::Node;
use super::proto::GraphProto;
use super::scope::{Scope, names_read_in};
use crate::build::{Build, RESHAPE, size, take};
use crate::error::{Fault, Result};

/// The outer names that a graph reads, with what they stand for.
fn captured<'a>(
    outer: &Scope<'a, '_, '_>,
    graph: &'a GraphProto,
) -> Vec<(&'a str, Result<Laid, String>)> {
    let names: BTreeSet<&str> = names_read_in(graph).into_iter().collect();
    names.into_iter().filter_map(|name| Some((name, outer.values.get(name)?.clone()))).collect()
}

/// Makes a subgraph that takes `parameters`, then the outer values that `graph` reads, which are
/// also returned. `body` is given the parameters, and gives the outputs.
fn subgraph<'a>(
    outer: &mut Scope<'a, '_, '_>,
    graph: Option<&'a GraphProto>,
    parameters: Vec<TensorSpec>,
    body: impl FnOnce(&mut Scope<'a, '_, '_>, &[ValueId]) -> Result<Vec<ValueId>>,
) -> Result<(SubgraphId, Vec<ValueId>)> {
    let with_value = |x: Laid| (outer.g.subgraph().value(x.id).clone(), x);
    let captured: Vec<_> = graph
        .into_iter()
        .flat_map(|graph| captured(outer, graph))
        .map(|(name, x)| (name, x.map(with_value)))
        .collect();
    let (mut inner, mut passed) = (outer.nested()?, Vec::new());
    inner.g.begin_subgraph();
    let fill = || {
        let parameters: Vec<_> =
            parameters.into_iter().map(|spec| inner.g.input(spec)).collect::<Result<_, _>>()?;
        for (name, found) in captured {
            let local = match found {
                Ok((value, x)) => {
                    let spec = value.spec;
                    passed.extend(value.constant.is_none().then_some(x.id));
                    Ok(x.with(match value.constant {
                        Some(constant) => inner.g.constant_as(spec, constant)?,
                        None => inner.g.input(spec)?,
                    }))
                }
                Err(reason) => Err(reason),
            };
            inner.values.insert(name, local);
        }
        body(&mut inner, &parameters)
            .map(|outputs| outputs.into_iter().for_each(|id| inner.g.output(id)))
    };
    let filled: Result<()> = fill();
    let id = inner.g.end_subgraph();
    filled.map(|()| (id, passed))
}

pub fn branch(n: &mut Node) -> Result<Vec<Laid>> {
    let (condition, branches) = (n.operand(0)?, [n.graph("then_branch")?, n.graph("else_branch")?]);
    let results = if let Some(flag) = n.known_number(condition) {
        let taken = branches[usize::from(flag == 0.0)];
        let values = captured(n.scope, taken);
        let mut inner = n.scope.nested()?;
        inner.values.extend(values);
        inner.lower_nested(taken)?
    } else {
        let lowered = branches.map(|graph| {
            subgraph(n.scope, Some(graph), Vec::new(), |inner, _| inner.lower_nested(graph))
        });
        let ((then, first), (otherwise, second)) = match lowered {
            [Err(Fault::Unsupported(a)), Err(Fault::Unsupported(b))] => {
                return Err(unsupported!("{a}, and {b}"));
            }
            [then, otherwise] => (then?, otherwise?),
        };
        n.node(Op::If { then, otherwise }, &[vec![condition], first, second].concat())?
    };
    Ok(results.into_iter().map(Laid::from).collect())
}

/// Runs `graph` at most `limit` times, for as long as `go` holds, and gives the last carried values
/// and the stacks of its other outputs.
///
/// `step` is given the count of steps so far, `go`, the carried values and the `fixed` ones. It
/// gives the next `go`, the next carried values and what to stack.
fn repeat<'a>(
    n: &mut Node<'_, 'a, '_, '_>,
    graph: &'a GraphProto,
    [limit, go]: [Option<ValueId>; 2],
    [carried, fixed]: [&[ValueId]; 2],
    step: impl FnOnce(&mut Scope<'a, '_, '_>, &[ValueId]) -> Result<Vec<ValueId>>,
) -> Result<Vec<ValueId>> {
    let scalar = |g: &mut GraphBuilder, x| emit!(g, RESHAPE, x, Vec::new());
    let go = go.unwrap_or_else(|| n.scalar(DataType::Bool, 1.0));
    let limit = limit.unwrap_or_else(|| n.list(&[i64::MAX]));
    let (count, go, limit) = (n.scalar(DataType::I64, 0.0), scalar(n, go)?, scalar(n, limit)?);
    let carried = [&[count, go], carried].concat();
    // What is carried may change its size from step to step.
    let resizable = |id: &ValueId| {
        let shape = n
            .spec(*id)
            .shape
            .rank()
            .map_or(Shape::UNKNOWN, |rank| (0..rank).map(|_| None).collect());
        TensorSpec::new("", n.dtype(*id), shape)
    };
    let specs: Vec<TensorSpec> = carried.iter().map(resizable).collect();
    let with = |extra: &[ValueId]| {
        let extra =
            extra.iter().map(|&id| TensorSpec::new("", n.dtype(id), n.spec(id).shape.clone()));
        specs.iter().cloned().chain(extra).collect()
    };
    let (of_condition, of_body) = (with(&[limit]), with(fixed));

    let (condition, _) = subgraph(n.scope, None, of_condition, |inner, given| {
        let below = emit!(inner.g, Less, given[0], given[carried.len()])?;
        Ok(vec![emit!(inner.g, And, below, given[1])?])
    })?;
    let (body, passed) = subgraph(n.scope, Some(graph), of_body, |inner, given| {
        let mut next = step(inner, given)?;
        ensure!(next.len() + 1 >= carried.len(), "its body has too few outputs");
        next[0] = scalar(inner.g, next[0])?;
        next.insert(0, emit!(inner.g, Add, given[0], 1.0)?);
        Ok(next)
    })?;
    let op = Op::While { condition, body, carried: carried.len() };
    Ok(n.node(op, &[&carried, &[limit][..], fixed, &passed].concat())?.split_off(2))
}

/// Lowers a body on these inputs.
fn call<'a>(
    inner: &mut Scope<'a, '_, '_>,
    graph: &'a GraphProto,
    inputs: &[ValueId],
) -> Result<Vec<ValueId>> {
    ensure!(graph.input.len() == inputs.len(), "its body must take {} inputs", inputs.len());
    inner
        .values
        .extend(graph.input.iter().zip(inputs).map(|(input, &id)| (&*input.name, Ok(id.into()))));
    inner.lower_nested(graph)
}

fn operands(n: &mut Node, from: usize) -> Result<Vec<ValueId>> {
    (from..n.inputs.len()).map(|position| n.operand(position)).collect()
}

pub fn general_loop(n: &mut Node) -> Result<Vec<Laid>> {
    let (graph, bounds, carried) =
        (n.graph("body")?, [n.optional(0)?, n.optional(1)?], operands(n, 2)?);
    let results =
        repeat(n, graph, bounds, [&carried, &[]], |inner, given| call(inner, graph, given))?;
    Ok(results.into_iter().map(Laid::from).collect())
}

pub fn scan(n: &mut Node) -> Result<Vec<Laid>> {
    refuse_if!(n.opset() < 9, "its batched form, before operator set 9");
    let (graph, inputs) = (n.graph("body")?, operands(n, 0)?);
    let count = size(n.required_int("num_scan_inputs")?, "num_scan_inputs")?;
    ensure!(
        (1..=inputs.len()).contains(&count),
        "it cannot scan {count} of {} inputs",
        inputs.len()
    );
    let (carried, scanned) = inputs.split_at(inputs.len() - count);
    let entries = |name| {
        n.ints(name)
            .map(|list| move |at: usize| list.and_then(|list| list.get(at)).copied().unwrap_or(0))
    };
    let (axes, backwards) = (entries("scan_input_axes")?, entries("scan_input_directions")?);
    let (stack_axes, prepends) = (entries("scan_output_axes")?, entries("scan_output_directions")?);

    let length = n.sizes(scanned[0], &[axes(0)])?;
    let mut results =
        repeat(n, graph, [Some(length), None], [carried, scanned], |inner, given| {
            let (step, go, (carried, scanned)) =
                (given[0], given[1], given[2..].split_at(carried.len()));
            let mut inputs = carried.to_vec();
            for (at, &sequence) in scanned.iter().enumerate() {
                let index =
                    if backwards(at) == 0 { step } else { emit!(inner.g, Sub, -1.0, step)? };
                inputs.push(emit!(inner.g, take(axes(at)), sequence, index)?);
            }
            Ok([vec![go], call(inner, graph, &inputs)?].concat())
        })?;
    for (at, stack) in results.iter_mut().skip(carried.len()).enumerate() {
        if prepends(at) != 0 {
            *stack = emit!(n, Op::Slice, *stack, [-1], [i64::MIN], [0], [-1])?;
        }
        if stack_axes(at) != 0 {
            let rank = n.rank(*stack)?;
            let mut order = Vec::from_iter(1..rank as i64);
            order.insert(burst_model::infer::resolve_axis(stack_axes(at), rank)?, 0);
            *stack = emit!(n, Op::Transpose, *stack, order)?;
        }
    }
    Ok(results.into_iter().map(Laid::from).collect())
}
