//! Evaluating a kernel's addresses for a few pairs of neighbouring warps, spread over its grid.

use rustc_hash::FxHashMap;

use crate::ir::{Id, Node, Type, Value, Var};
use crate::kernel::{Kernel, Place, Statement, flattened};

/// Where the pairs are, as fractions of the grid: far from those at which round sizes have borders.
const PLACES: [f64; 3] = [0.1459, 0.5345, 0.8197];
pub const PAIR: usize = 64;
pub const LANES: usize = PLACES.len() * PAIR;

pub struct Sample {
    slots: FxHashMap<Id, usize>,
    values: Vec<[Value; LANES]>,
}

impl Sample {
    pub fn of(kernel: &Kernel) -> Sample {
        let graph = &kernel.graph;
        let mut roots = Vec::new();
        let mut sources: FxHashMap<Id, (Id, i64)> = FxHashMap::default();
        let mut parallel: Vec<Var> = Vec::new();
        for statement in flattened(&kernel.body) {
            match statement {
                Statement::Read(place, elements) => {
                    roots.extend([place.base, place.guard]);
                    let ints = elements
                        .iter()
                        .flatten()
                        .filter(|&&id| graph.ty(id) == Type::Int);
                    sources.extend(ints.map(|&id| (id, (place.base, place.offset))));
                }
                Statement::Write(place, _) => roots.extend([place.base, place.guard]),
                Statement::Loop { count, .. } => roots.push(*count),
                Statement::Region { var, .. } => parallel.push(*var),
                _ => {}
            }
        }
        let mut sample = Sample {
            slots: FxHashMap::default(),
            values: Vec::new(),
        };
        for id in graph.reachable(&roots) {
            let leaf = |lane: usize| match *graph.node(id) {
                Node::Var(var) => {
                    let (extent, pair) = (graph.extent(var), PAIR as i64);
                    let place = (PLACES[lane / PAIR] * extent as f64) as i64;
                    let in_pair = place / pair * pair + lane as i64 % pair;
                    Value::Int(match var {
                        _ if var == kernel.block => place,
                        _ if var == kernel.thread || parallel.contains(&var) => in_pair % extent,
                        _ => 0,
                    })
                }
                Node::IntArg(_) if graph.has_lengths(id) => Value::Int(graph.range(id).high),
                _ if graph.ty(id) == Type::Real => Value::Real(0.3),
                _ => {
                    // An integer from data is taken to be a random function of its address.
                    let address = sources.get(&id).map_or(0, |&(base, offset)| {
                        sample.values[sample.slots[&base]][lane]
                            .int()
                            .wrapping_add(offset)
                    });
                    let random = address.wrapping_mul(0x5851_f42d_4c95_7f2d) >> 40 & 511;
                    Value::Int(random.clamp(graph.range(id).low, graph.range(id).high))
                }
            };
            let values = std::array::from_fn(|lane| {
                let operand = |operand: Id| sample.values[sample.slots[&operand]][lane];
                graph.apply(id, operand).unwrap_or_else(|| leaf(lane))
            });
            sample.slots.insert(id, sample.values.len());
            sample.values.push(values);
        }
        sample
    }

    pub fn values(&self, id: Id) -> &[Value; LANES] {
        &self.values[self.slots[&id]]
    }

    /// Each lane's address in bytes, where its guard holds.
    pub fn addresses(&self, place: &Place, element_bytes: i64) -> [Option<i64>; LANES] {
        let (bases, guards) = (self.values(place.base), self.values(place.guard));
        std::array::from_fn(|lane| {
            let element = bases[lane].int().wrapping_add(place.offset);
            guards[lane]
                .is_true()
                .then(|| element.wrapping_mul(element_bytes))
        })
    }
}
