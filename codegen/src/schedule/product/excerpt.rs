//! The parts of its tensors from which one step of a tile decodes a factor. They are copied to
//! shared memory as they are, whatever they mean.

use rustc_hash::FxHashSet;

use super::address::{Order, round_up};
use super::decode::LANES;
use super::phases::Product;
use crate::DType;
use crate::ir::{Graph, Id, Interval, Node, RealOp, TensorId, Unary, Var, ceil_div, gcd};
use crate::schedule::Memory;
use crate::target::VECTOR_BYTES;

/// The narrowest asynchronous copy.
const WORD_BYTES: i64 = 4;
/// Reads that lie this near to each other share an excerpt.
const NEAR_BYTES: i64 = 32;
/// The most that is copied of a table, in which data choose the place.
const TABLE_BYTES: i64 = 4096;
/// A read of shared memory takes the time of this many instructions.
const READ: f64 = 2.0;

/// Some lines of a tensor. Line `l` holds the elements from `start + l × stride` on, by `along`.
#[derive(Clone, Debug)]
pub struct Excerpt {
    pub tensor: TensorId,
    /// What the factor reads in its place: by line, and by distance from the line's start.
    pub stand_in: TensorId,
    /// Of the batch, the tile and the step.
    pub start: Id,
    /// Of the batch. It is all zeros where this fails.
    pub exists: Id,
    pub stride: i64,
    pub lines: i64,
    pub along: Interval,
    /// The elements of the widest aligned copy that the tensor allows, and the bytes of each.
    widest: i64,
    size: i64,
    /// The elements between what neighbouring lanes read of a line; 0 if that varies.
    lane_stride: i64,
}

impl Excerpt {
    /// The elements of one copy.
    pub fn unit(&self) -> i64 {
        let span = (self.along.high - self.along.low + 1) as u64;
        (span.next_power_of_two() as i64).clamp(ceil_div(WORD_BYTES, self.size), self.widest)
    }

    /// The distance from a line's start at which its copies begin, were that start aligned.
    pub fn first(&self) -> i64 {
        self.along.low - self.along.low % self.unit()
    }

    /// A known divisor of every line's start, up to a unit.
    fn alignment(&self, graph: &Graph) -> i64 {
        let terms = graph.as_linear(self.start).terms;
        (terms.iter()).fold(gcd(self.unit(), self.stride), |all, term| gcd(all, term.1))
    }

    /// How many aligned copies cover a line, wherever it starts.
    pub fn copies(&self, graph: &Graph) -> i64 {
        let slack = self.unit() - self.alignment(graph);
        ceil_div(slack + self.along.high + 1 - self.first(), self.unit())
    }

    /// Neighbouring lines miss each other's banks if they lie an odd number of copies apart, or of
    /// the runs that four lanes read side by side.
    pub fn pitch(&self, graph: &Graph) -> i64 {
        let is_dense = [VECTOR_BYTES / 2, VECTOR_BYTES].contains(&(self.lane_stride * self.size));
        let step = if is_dense {
            LANES * self.lane_stride
        } else {
            self.unit()
        };
        (ceil_div(self.copies(graph) * self.unit(), step) | 1) * step
    }

    /// The elements of one stage.
    pub fn len(&self, graph: &Graph) -> i64 {
        round_up(self.lines * self.pitch(graph), VECTOR_BYTES / self.size)
    }
}

/// A factor that is computed in registers.
#[derive(Clone, Debug)]
pub struct Decoder {
    /// Which tile of the factor's rows, and which row of that.
    pub tile: Var,
    pub row: Var,
    /// Of those, the batch and the summed variables. It is yet to be rounded.
    pub value: Id,
    pub excerpts: Vec<Excerpt>,
}

impl Decoder {
    /// For tiles of so many `rows`, and steps that the first summed variable counts. `None` if
    /// nothing can be copied.
    pub fn new(
        graph: &mut Graph,
        memory: &Memory,
        product: &Product,
        side: usize,
        rows: i64,
    ) -> Option<Decoder> {
        let outer = Order::of(graph, &product.outer[side]);
        let [tile, row] = [ceil_div(outer.size(), rows), rows].map(|n| graph.new_var(n));
        let position = graph.flatten_vars(&[tile, row]);
        let mut finder = Finder {
            memory,
            pairs: outer.at(graph, position),
            inside: [&[row], &product.summed[1..]].concat(),
            summed: &product.summed,
            excerpts: Vec::new(),
        };
        let (guard, mut value) = graph.as_guarded(product.factors[side]);
        if let Node::Round(dtype, exact) = *graph.node(value)
            && dtype.size() == 2
        {
            value = exact;
        }
        let value = graph.guarded(guard, value);
        let value = graph.rewrite(&[value], |graph, id| {
            (finder.staged(graph, id))
                .or_else(|| fused(graph, id))
                .unwrap_or(id)
        })[0];
        (!finder.excerpts.is_empty()).then(|| Decoder {
            tile,
            row,
            value: graph.substitute(value, &finder.pairs),
            excerpts: finder.excerpts,
        })
    }

    /// Those of one stage.
    pub fn bytes(&self, graph: &Graph) -> i64 {
        self.excerpts
            .iter()
            .map(|each| each.len(graph) * each.size)
            .sum()
    }

    /// About how many instructions a thread takes for one element, if it decodes all values of `own`
    /// together.
    pub fn instructions(&self, graph: &mut Graph, own: &[Var]) -> f64 {
        let (order, count) = (Order::of(graph, own), graph.points(own));
        let element = |position: i64| {
            let position = graph.int(position);
            let pairs = order.at(graph, position);
            graph.substitute(self.value, &pairs)
        };
        let elements = Vec::from_iter((0..count).map(element));
        let (mut total, mut vectors) = (0.0, FxHashSet::default());
        for id in graph.reachable(&elements) {
            total += match graph.node(id) {
                _ if graph.is_known_at_launch(id) => 0.0,
                Node::Load(tensor, index) => match self.vector(graph, *tensor, index) {
                    Some(vector) => READ * f64::from(u8::from(vectors.insert(vector))),
                    None => 2.0 * READ,
                },
                // A field of bits and its constant offset come with its conversion.
                Node::IntOp(_, _, by) if graph.as_int(*by).is_some() => 0.25,
                Node::Linear(sum) => sum.terms.len() as f64 - 1.0,
                Node::ToReal(_) => 1.5,
                _ => 1.0,
            };
        }
        // Two elements are rounded and packed at once.
        total / count as f64 + 0.5
    }

    /// What tells the aligned vector that holds an element of an excerpt from others.
    fn vector(
        &self,
        graph: &Graph,
        tensor: TensorId,
        index: &[Id],
    ) -> Option<impl Eq + std::hash::Hash + use<>> {
        let excerpt = self.excerpts.iter().find(|each| each.stand_in == tensor)?;
        let along = graph.as_linear(index[1]);
        let width =
            (along.terms.iter()).fold(excerpt.alignment(graph), |all, term| gcd(all, term.1));
        Some((
            tensor,
            index[0],
            along.terms,
            along.constant.div_euclid(width),
        ))
    }
}

/// `a · b ± c` as one instruction, if the product is exact. The result is then the same.
fn fused(graph: &mut Graph, id: Id) -> Option<Id> {
    let Node::RealOp(op @ (RealOp::Add | RealOp::Sub), left, right) = *graph.node(id) else {
        return None;
    };
    let factors = |id: Id| match *graph.node(id) {
        Node::RealOp(RealOp::Mul, a, b) if digits(graph, id) <= f32::MANTISSA_DIGITS => {
            Some([a, b])
        }
        _ => None,
    };
    let ([a, b], c) = match op {
        RealOp::Add if let Some(both) = factors(right) => (both, left),
        RealOp::Add => (factors(left)?, right),
        _ => (factors(left)?, graph.unary(Unary::Neg, right)),
    };
    Some(graph.mul_add(a, b, c))
}

/// The most significant bits that a real can have.
fn digits(graph: &Graph, id: Id) -> u32 {
    let dtype = match *graph.node(id) {
        Node::RealOp(RealOp::Mul, a, b) => {
            return digits(graph, a).saturating_add(digits(graph, b));
        }
        Node::ToReal(int) => {
            let Interval { low, high } = graph.range(int);
            return (low.unsigned_abs().max(high.unsigned_abs()) | 1).ilog2() + 1;
        }
        Node::Load(tensor, _) => graph.tensor(tensor).dtype,
        Node::FromBits(dtype, _) | Node::Round(dtype, _) => dtype,
        _ => graph.precision(),
    };
    match dtype {
        DType::F16 => 11,
        _ if dtype.size() <= 2 => 8,
        _ => u32::MAX,
    }
}

struct Finder<'a> {
    memory: &'a Memory,
    /// The factor's outer variables, by tile and row.
    pairs: Vec<(Var, Id)>,
    /// The variables that run within one step of one tile.
    inside: Vec<Var>,
    summed: &'a [Var],
    excerpts: Vec<Excerpt>,
}

impl Finder<'_> {
    /// A read as one of an excerpt, if what a step reads in that way lies close together.
    fn staged(&mut self, graph: &mut Graph, read: Id) -> Option<Id> {
        let Node::Load(tensor, index) = graph.node(read).clone() else {
            return None;
        };
        let (layout, source) = (
            self.memory.layout(graph, tensor),
            graph.tensor(tensor).clone(),
        );
        let size = source.dtype.size() as i64;
        // No copy may reach past the tensor's last element.
        let whole = gcd(
            self.memory.span(graph, tensor) * size,
            layout.alignment as i64,
        );
        let widest = gcd(whole, VECTOR_BYTES);
        if source.has_lengths() || widest < WORD_BYTES || !self.varies(graph, read) {
            return None;
        }
        let tamed = |(&at, &size): (&Id, &i64)| match graph.is_known_at_launch(at) {
            true => at,
            false => graph.clamp(at, 0, size - 1),
        };
        let tame = Vec::from_iter(index.iter().zip(&source.shape).map(tamed));
        let address = layout.address(graph, tensor, &tame);
        let address = graph.substitute(address, &self.pairs);
        let (start, terms) = self.parted(graph, address, size)?;
        let (stride, line, along) = as_lines(graph, terms, size)?;
        let low = graph.range(line).low;
        let line = graph.offset(line, -low);
        let along = graph.offset(along, graph.as_linear(address).constant + low * stride);
        let (lines, range) = (graph.range(line).high + 1, graph.range(along));
        let elements = lines.saturating_mul(range.high - range.low + 1);
        if range.low < 0 || elements > 2 * graph.points(&self.inside) {
            return None;
        }

        let inside = graph.in_bounds(tensor, &index);
        let (own, whole): (Vec<Id>, Vec<Id>) = graph
            .conjuncts(inside)
            .into_iter()
            .partition(|&id| self.varies(graph, id));
        let (own, exists) = (graph.all(own), graph.all(whole));
        let lane = graph.var(self.summed[self.summed.len() - 2]);
        let lane_stride = graph.as_linear(along).coefficient(lane);
        let is_near = |each: &&mut Excerpt| {
            let gap = (each.along.low - range.high).max(range.low - each.along.high);
            (each.tensor, each.start, each.stride, each.lines) == (tensor, start, stride, lines)
                && each.exists == exists
                && gap * size <= NEAR_BYTES
        };
        let stand_in = if let Some(known) = self.excerpts.iter_mut().find(is_near) {
            known.along = known.along.union(range);
            known.stand_in
        } else {
            // Its source is never run, and gives the range of its elements.
            let shape = vec![lines, i64::MAX / lines];
            let stand_in = graph.new_tensor("excerpt", source.dtype, shape, source.source);
            self.excerpts.push(Excerpt {
                tensor,
                stand_in,
                start,
                exists,
                stride,
                lines,
                along: range,
                widest: widest / size,
                size,
                lane_stride,
            });
            stand_in
        };
        let staged = graph.load(stand_in, &[line, along]);
        Some(graph.guarded(own, staged))
    }

    /// Whether it changes with the row or the term.
    fn varies(&self, graph: &Graph, id: Id) -> bool {
        let outer = self.pairs.iter().map(|pair| pair.0);
        outer
            .chain(self.summed.iter().copied())
            .any(|var| graph.mentions(id, var))
    }

    /// The terms of an address that move an excerpt, as a sum, and those that move within it.
    fn parted(&self, graph: &mut Graph, address: Id, size: i64) -> Option<(Id, Vec<(Id, i64)>)> {
        let (mut outer, mut inner) = (Vec::new(), Vec::new());
        for (term, k) in graph.as_linear(address).terms {
            let range = graph.range(term);
            let bytes = range
                .high
                .checked_sub(range.low)?
                .checked_mul(k.abs() * size)?;
            let is_inside = |var: &Var| self.inside.contains(var);
            let vars = graph.free_vars(term);
            let most = match graph.is_known_at_launch(term) {
                true if vars.iter().all(is_inside) => i64::MAX,
                true => NEAR_BYTES,
                false => TABLE_BYTES,
            };
            if !vars.iter().any(is_inside) && bytes >= VECTOR_BYTES {
                outer.push((term, k));
            } else if bytes <= most {
                inner.push((term, k));
            } else {
                return None;
            }
        }
        Some((graph.linear(&outer, 0), inner))
    }
}

/// `stride`, `line` and `along` such that the terms add up to `stride × line + along`, and whole
/// lines cover the fewest bytes.
fn as_lines(graph: &mut Graph, mut terms: Vec<(Id, i64)>, size: i64) -> Option<(i64, Id, Id)> {
    terms.sort_by_key(|term| -term.1.abs());
    let parting = |cut: usize| {
        let (far, near) = terms.split_at(cut);
        let stride = far.iter().fold(0, |all, term| gcd(all, term.1));
        let steps = Vec::from_iter(far.iter().map(|&(term, k)| (term, k / stride)));
        let [line, along] = [&steps[..], near].map(|terms| graph.linear(terms, 0));
        let [lines, span] = [line, along].map(|id| graph.range(id).high - graph.range(id).low + 1);
        let bytes = lines.saturating_mul(span.saturating_mul(size).saturating_add(VECTOR_BYTES));
        (bytes, (stride, line, along))
    };
    let best = (0..=terms.len()).map(parting).min_by_key(|each| each.0)?;
    Some(best.1)
}
