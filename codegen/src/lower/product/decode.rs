//! Copying packed data to shared memory, and decoding it into the registers of matrix instructions.

use super::block::Block;
use crate::ir::{Graph, Id, Interval, Node, Type, Var, ceil_div};
use crate::kernel::{Place, Registers, SharedTile, Space, Statement};
use crate::lower::builder::Builder;
use crate::lower::matrix::{Multipliers, Operand};
use crate::lower::pipeline::copy;
use crate::schedule::product::{Decoder, Decoding, Excerpt};
use crate::target::{Engine, Spread, Target};

/// The terms that are decoded and multiplied at a time: a vector of the other factor for each lane.
const ROUND: i64 = 32;

/// The stages of a decoded factor's excerpts.
pub struct Packed<'a> {
    block: &'a Block<'a>,
    decoder: &'a Decoder,
    decoding: Decoding,
    spaces: Vec<Space>,
}

impl<'a> Packed<'a> {
    /// `None` if the block decodes nothing.
    pub fn new(b: &mut Builder, block: &'a Block<'a>) -> Option<Packed<'a>> {
        let (decoder, decoding) = (
            block.tiles.blocking.decoder.as_deref()?,
            block.tiles.product.decoding?,
        );
        let stages = block.tiles.blocking.tile.stages;
        let array =
            |each: &Excerpt| b.shared(b.g.tensor(each.tensor).dtype, stages * each.len(&b.g));
        Some(Packed {
            spaces: decoder.excerpts.iter().map(array).collect(),
            block,
            decoder,
            decoding,
        })
    }

    /// The variables that place the excerpts.
    fn at(&self, step: Id) -> Vec<(Var, Id)> {
        let own = [
            (self.decoder.tile, self.block.numbers[0]),
            (self.block.tiles.product.summed[0], step),
        ];
        [&self.block.batch[..], &own].concat()
    }

    /// Threads take the aligned copies that cover each line, in turn.
    pub fn fill(&self, b: &mut Builder, stage: Id, step: Id, target: Target) {
        for (excerpt, &space) in self.decoder.excerpts.iter().zip(&self.spaces) {
            let (unit, copies) = (excerpt.unit(), excerpt.copies(&b.g));
            let (pitch, len) = (excerpt.pitch(&b.g), excerpt.len(&b.g));
            let (all, span) = (excerpt.lines * copies, b.memory.span(&b.g, excerpt.tensor));
            let [start, is_any] = [excerpt.start, excerpt.exists].map(|id| {
                let id = b.g.substitute(id, &self.at(step));
                b.lowered(id)
            });
            for round in 0..ceil_div(all, b.threads()) {
                let first = round * b.threads();
                let g = &mut b.g;
                let number = g.offset(b.thread, first);
                let (line, within) = (g.div_by(number, copies), g.mod_by(number, copies));
                let own = g.linear(&[(start, 1), (line, excerpt.stride)], 0);
                let aligned = g.div_by(own, unit);
                let from = g.linear(&[(aligned, unit), (within, unit)], excerpt.first());
                let to = g.linear(&[(stage, len), (line, pitch), (within, unit)], 0);
                let (exists, is_wanted) = (g.in_range(from, span), g.below(number, all));
                let exists = g.and(exists, is_any);
                let from = Place::new(g, Space::Global(excerpt.tensor), from, exists);
                let to = Place::new(g, space, to, is_wanted);
                // Short lines share their sectors with those of the next steps.
                copy(b, [from, to], unit, copies == 1, target);
            }
        }
    }

    /// The factor, with reads of the stage in place of those of the excerpts.
    fn value(&self, b: &mut Builder, stage: Id) -> Id {
        let mut arrays = Vec::new();
        for (excerpt, &space) in self.decoder.excerpts.iter().zip(&self.spaces) {
            let (model, len) = (b.g.tensor(excerpt.stand_in).clone(), b.array(space).len);
            let array =
                b.g.new_tensor("stages", model.dtype, vec![len], model.source);
            b.stand_in(array, space);
            arrays.push((excerpt, array));
        }
        b.g.rewrite(&[self.decoder.value], |g, id| {
            let Node::Load(tensor, index) = g.node(id).clone() else {
                return id;
            };
            let Some(&(excerpt, array)) = arrays.iter().find(|each| each.0.stand_in == tensor)
            else {
                return id;
            };
            let own = g.linear(&[(excerpt.start, 1), (index[0], excerpt.stride)], 0);
            let shift = g.mod_by(own, excerpt.unit());
            let terms = [
                (stage, excerpt.len(g)),
                (index[0], excerpt.pitch(g)),
                (shift, 1),
                (index[1], 1),
            ];
            let address = g.linear(&terms, -excerpt.first());
            g.load(array, &[address])
        })[0]
    }

    /// For each register of a factor, its row or column and its place in the step's order, in the
    /// round that starts at the term `first` of this thread's slice.
    fn places(
        &self,
        b: &mut Builder,
        multipliers: Multipliers,
        spread: &Spread,
        first: i64,
    ) -> Vec<[Id; 2]> {
        let place = |register: i64| {
            let register = b.g.int(register);
            let [outer, term] = multipliers.place(b, spread, register);
            let terms = [
                (
                    multipliers.slice,
                    self.decoding.depth / self.decoding.slices,
                ),
                (term, 1),
            ];
            let term = b.g.linear(&terms, first);
            [outer, self.decoding.position(&mut b.g, term)]
        };
        (0..spread.len()).map(place).collect()
    }

    /// This thread's elements of one step, round by round. All their packed data are read at once.
    fn rounds(
        &self,
        b: &mut Builder,
        multipliers: Multipliers,
        [stage, step]: [Id; 2],
    ) -> Vec<Registers> {
        let blocking = &self.block.tiles.blocking;
        let (value, spread) = (self.value(b, stage), blocking.factor(0, ROUND));
        let value = b.g.substitute(value, &self.at(step));
        let mut elements = Vec::new();
        for first in (0..self.decoding.depth / self.decoding.slices).step_by(ROUND as usize) {
            for [row, term] in self.places(b, multipliers, &spread, first) {
                let mut pairs = blocking.summed.at(&mut b.g, term);
                pairs[0] = (self.decoder.row, row);
                elements.push(b.g.substitute(value, &pairs));
            }
        }
        let mut reads = b.g.reachable(&elements);
        reads.retain(|&id| is_plain_read(&b.g, id));
        let reads = Vec::from_iter(reads.into_iter().map(|id| b.lowered(id)));
        b.compute(&reads);
        let rounds = elements
            .chunks(spread.len() as usize)
            .map(|elements| Registers {
                spread: spread.clone(),
                values: elements.iter().map(|&id| b.lowered(id)).collect(),
            });
        rounds.collect()
    }

    /// Multiplies one stage. `wgmma` runs on while the next round is decoded.
    pub fn multiply(
        &self,
        b: &mut Builder,
        multipliers: Multipliers,
        (at, other): ([Id; 2], SharedTile),
        sums: &mut Registers,
        refill: &dyn Fn(&mut Builder),
    ) {
        let rounds = self.rounds(b, multipliers, at);
        refill(b);
        let (count, is_asynchronous) = (rounds.len(), multipliers.matrix.engine == Engine::Wgmma);
        for (number, left) in rounds.into_iter().enumerate() {
            let (first, length) = (number as i64 * ROUND, other.lines.length);
            let right = if is_asynchronous {
                let skipped = first / length * other.lines.panel() + first % length;
                let start = b.g.offset(other.start, skipped);
                Operand::Shared(SharedTile { start, ..other })
            } else {
                let (spread, mut elements) =
                    (self.block.tiles.blocking.factor(1, ROUND), Vec::new());
                for [column, term] in self.places(b, multipliers, &spread, first) {
                    let column = b.g.mod_by(column, other.lines.size[0]);
                    elements.push(other.element(&mut b.g, [column, term]));
                }
                let values = b.read(&elements, Type::Real, Interval::FULL);
                Operand::Registers(Registers { spread, values })
            };
            multipliers.multiply(b, &[Operand::Registers(left), right], ROUND, sums);
            if is_asynchronous {
                let (pending, sums) = (i64::from(number + 1 < count), Vec::new());
                b.push(Statement::AwaitProducts { pending, sums });
            }
        }
    }
}

/// Whether it is a read whose place no decoded value decides.
fn is_plain_read(g: &Graph, id: Id) -> bool {
    let Node::Load(_, index) = g.node(id) else {
        return false;
    };
    let is_decoded = |&id: &Id| matches!(g.node(id), Node::Load(_, index) if index.iter().any(|&at| is_per_thread(g, at)));
    !g.reachable(index).iter().any(is_decoded)
}

/// Only the kernel's own values, such as its stage, are externals.
fn is_per_thread(g: &Graph, at: Id) -> bool {
    g.reachable(&[at])
        .iter()
        .any(|&id| matches!(g.node(id), Node::External(_)))
}
