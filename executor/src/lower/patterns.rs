//! Functions that exporters spell out in several nodes.
//!
//! Each is recognised at its last node, looking back. The tasks of the earlier nodes are dropped later
//! unless something else reads them.

use std::f32::consts::FRAC_1_SQRT_2;

use burst_kernels::{Curve, Function};
use burst_model::infer::reduced_axes;
use burst_model::op::{Binary, Reduce, Unary};
use burst_model::{DataType, Op, ValueId};

use super::Site;
use super::elementwise::map;
use super::lines::normalize_last;
use crate::plan::{Draft, Layout, Scope};

pub(super) fn recognise(draft: &mut Draft, site: &Site, function: Binary) -> Option<Layout> {
    if !site.is_f32(0) || !matches!(function, Binary::Mul | Binary::Div) {
        return None;
    }
    let (scope, result) = (site.scope, site.node.outputs[0]);
    let input = |x| scope.live(x).filter(|x| x.dims == site.dims()).map(Layout::shared);
    if let Some((x, curve)) = scope.gated(result) {
        return Some(map(
            draft,
            Function::Curve(curve),
            vec![input(x)?],
            DataType::F32,
            site.dims(),
        ));
    }
    let (x, epsilon, center) = scope.normalised(result)?;
    Some(normalize_last(draft, &input(x)?, 1, epsilon, center))
}

fn near(a: f32, b: f32) -> bool {
    (a - b).abs() <= 2e-7 * b.abs()
}

impl Scope<'_> {
    fn binary(&self, id: ValueId, function: Binary) -> Option<[ValueId; 2]> {
        let node = self.producer(id).filter(|node| node.op == Op::Binary(function))?;
        Some([node.input(0)?, node.input(1)?])
    }

    fn unary(&self, id: ValueId) -> Option<(Unary, ValueId)> {
        let node = self.producer(id)?;
        if let Op::Unary(function) = node.op { Some((function, node.input(0)?)) } else { None }
    }

    /// `x` and `c` of `x + c`, or of whichever commutative operation is asked for.
    fn with_scalar(&self, id: ValueId, function: Binary) -> Option<(ValueId, f32)> {
        let [a, b] = self.binary(id, function)?;
        self.scalar(b).map(|c| (a, c)).or_else(|| Some((b, self.scalar(a)?)))
    }

    /// `x` and `c` of `x * c`.
    fn scaled(&self, id: ValueId) -> Option<(ValueId, f32)> {
        let divided =
            || self.binary(id, Binary::Div).and_then(|[x, c]| Some((x, self.scalar(c)?.recip())));
        self.with_scalar(id, Binary::Mul).or_else(divided)
    }

    /// `x * gate(x)`, with a constant factor in any one place.
    fn gated(&self, id: ValueId) -> Option<(ValueId, Curve)> {
        let (product, factor) = self.scaled(id).unwrap_or((id, 1.0));
        let [a, b] = self.binary(product, Binary::Mul)?;
        let forms = |id| [Some((id, 1.0)), self.scaled(id)].into_iter().flatten();
        let pairs = [(a, b), (b, a)].into_iter().flat_map(|(x, gate)| {
            forms(x).flat_map(move |x| forms(gate).map(move |gate| (x, gate)))
        });
        pairs.into_iter().find_map(|((x, first), (gate, second))| {
            Some((x, self.gate(x, gate, factor * first * second)?))
        })
    }

    fn gate(&self, x: ValueId, gate: ValueId, factor: f32) -> Option<Curve> {
        match self.unary(gate) {
            Some((Unary::Sigmoid, of)) if of == x && factor == 1.0 => return Some(Curve::Swish),
            Some((Unary::HardSigmoid { alpha, beta }, of)) if of == x && factor == 1.0 => {
                return Some(Curve::HardSwish(alpha, beta));
            }
            Some((Unary::RELU6, of)) if near(factor, 1.0 / 6.0) => {
                return (self.with_scalar(of, Binary::Add)? == (x, 3.0))
                    .then_some(Curve::HardSwish(1.0 / 6.0, 0.5));
            }
            _ => {}
        }
        let (erf, one) = self.with_scalar(gate, Binary::Add)?;
        let (Unary::Erf, argument) = self.unary(erf)? else { return None };
        let (of, scale) = self.scaled(argument)?;
        (of == x && one == 1.0 && factor == 0.5 && near(scale, FRAC_1_SQRT_2))
            .then_some(Curve::Gelu)
    }

    /// What a value is the mean of, over the last axis, which it keeps.
    fn mean(&self, id: ValueId) -> Option<ValueId> {
        let node = self
            .producer(id)
            .filter(|node| node.op == Op::Reduce { kind: Reduce::Mean, keep_dims: true })?;
        let (x, axes) = (node.input(0)?, self.known(node.input(1)?)?.to_list()?);
        let reduced = reduced_axes(self.dims(x)?.len(), Some(&axes)).ok()?;
        matches!(reduced.split_last(), Some((true, outer)) if !outer.contains(&true)).then_some(x)
    }

    /// `x` of `x - mean(x)`.
    fn centred(&self, id: ValueId) -> Option<ValueId> {
        let [x, mean] = self.binary(id, Binary::Sub)?;
        (self.mean(mean)? == x).then_some(x)
    }

    /// `x`, epsilon and whether `d` is centred, of `d / sqrt(mean(d * d) + epsilon)`.
    fn normalised(&self, id: ValueId) -> Option<(ValueId, f32, bool)> {
        let (d, root, wanted) = match self.binary(id, Binary::Div) {
            Some([d, root]) => (d, root, Unary::Sqrt),
            None => self.binary(id, Binary::Mul).map(|[d, root]| (d, root, Unary::Rsqrt))?,
        };
        let (_, sum) = self.unary(root).filter(|(function, _)| *function == wanted)?;
        let (variance, epsilon) = self.with_scalar(sum, Binary::Add)?;
        let square = self.mean(variance)?;
        let base = match self.binary(square, Binary::Mul) {
            Some([a, b]) => (a == b).then_some(a)?,
            None => self
                .binary(square, Binary::Pow)
                .filter(|&[_, power]| self.scalar(power) == Some(2.0))?[0],
        };
        match self.centred(d) {
            Some(x) if self.centred(base) == Some(x) => Some((x, epsilon, true)),
            _ => (base == d).then_some((d, epsilon, false)),
        }
    }
}
