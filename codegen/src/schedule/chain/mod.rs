//! Chains on the GPU: a block keeps some rows of a hidden matrix, and passes its columns through.
//!
//! `terms` readies the terms for a thread's registers, `shape` lists and rates what a block can do,
//! and `stages` puts the kernel into the program.

mod shape;
mod stages;
mod terms;

use std::fmt;

pub use shape::Shape;
pub use terms::{Varies, parts};

use crate::ir::{Graph, Id, Program, TensorId, Var};
use crate::lower;
use crate::schedule::choose::SMALL_WORK;
use crate::schedule::product::Outlet;
use crate::schedule::{Memory, Rating, Request, Schedule, Step, cost};
use crate::target::Target;
use crate::transform::chain::{self, Chain, Chains, Vector};

/// Hidden maps are never stored if they are this many times larger than what their chains read.
const OVERSIZED: f64 = 4.0;

/// The schedule of a chain's kernel.
#[derive(Clone, Debug)]
pub struct Pass {
    pub chain: Chain,
    pub shape: Shape,
    /// The distinct factors of the columns, and how each is read.
    pub vectors: Vec<(Vector, Id)>,
    /// The parts of the terms that are the same for all rows and read data, and an `f32` read of each.
    pub scalars: Vec<(Id, Id)>,
    /// Numbers the blocks that share a row's columns.
    pub split: Option<Var>,
    /// Each with the variable that numbers its results for one row, if it has several.
    pub outlets: Vec<(Outlet, Option<Var>)>,
    pub multiply_adds: f64,
    rating: Rating,
    choices: usize,
}

impl Pass {
    pub fn writes(&self) -> Vec<TensorId> {
        self.outlets
            .iter()
            .map(|(outlet, _)| outlet.tensor)
            .collect()
    }

    pub fn step(self, graph: &Graph, memory: &Memory, target: Target) -> Step {
        Step {
            kernel: lower::chain(graph, memory, &self, target),
            rating: self.rating.clone(),
            candidates: self.choices,
            schedule: Schedule::Chain(Box::new(self)),
        }
    }
}

/// Takes over the reductions of products that are not worth storing, all or none.
pub fn claims(program: &mut Program, memory: &mut Memory, request: &Request) -> Vec<Pass> {
    let target = request.target;
    let Chains { chains, hidden } =
        chain::find(program, &|element| target.matrix(element).is_some());
    let graph = &mut program.graph;
    let passes = chains
        .into_iter()
        .map(|chain| pass(graph, memory, chain, request));
    let mut passes = passes.collect::<Option<Vec<Pass>>>().unwrap_or_default();
    if request.choice.is_none() && !pay(graph, &passes, &hidden, target) {
        return Vec::new();
    }
    for pass in &mut passes {
        stages::add(graph, pass);
    }
    let live = program.live_tensors();
    for pass in &mut passes {
        pass.outlets
            .retain(|(outlet, _)| live.contains(&outlet.tensor));
        // The schedule relies on these layouts.
        for tensor in pass.writes() {
            for id in [program.graph.producers(tensor), vec![tensor]].concat() {
                memory.lay_out(id, memory.layout(&program.graph, id));
            }
        }
    }
    passes.retain(|pass| !pass.outlets.is_empty());
    passes
}

fn pass(graph: &mut Graph, memory: &Memory, mut chain: Chain, request: &Request) -> Option<Pass> {
    terms::multiply_by_reciprocals(graph, &mut chain);
    let scalars = terms::scalars(graph, &chain);
    let vectors = terms::vectors(graph, memory, &chain);
    let work = shape::Work::of(graph, &chain, &vectors, scalars.len());
    let mut shapes = work.shapes(request.target);
    let choices = shapes.len();
    let wanted = std::env::var("XCHOICE")
        .ok()
        .map(|n| n.parse().unwrap())
        .or(request.choice);
    let (shape, rating) = shapes.swap_remove(wanted.unwrap_or(0).checked_rem(choices)?);
    Some(Pass {
        split: (shape.splits > 1).then(|| graph.new_var(shape.splits)),
        multiply_adds: work.multiply_adds(),
        chain,
        shape,
        vectors,
        scalars,
        outlets: Vec::new(),
        rating,
        choices,
    })
}

/// Whether the passes beat writing each hidden map once and reading it for each of them.
fn pay(graph: &Graph, passes: &[Pass], hidden: &[TensorId], target: Target) -> bool {
    let total = |of: fn(&Pass) -> f64| passes.iter().map(of).sum::<f64>();
    let sizes = hidden.iter().map(|&id| graph.tensor(id).bytes() as f64);
    let stored: f64 = sizes
        .clone()
        .map(|bytes| cost::pass(2.0 * bytes, target))
        .sum();
    let links = total(|pass| pass.chain.members.len() as f64);
    let own = total(|pass| pass.rating.bytes);
    let reading = links * cost::pass(own / links, target);
    2.0 * total(|pass| pass.multiply_adds) >= SMALL_WORK as f64
        && (hidden.is_empty()
            || sizes.sum::<f64>() > OVERSIZED * own
            || passes.iter().any(|pass| {
                pass.chain
                    .reductions
                    .iter()
                    .any(|each| each.shift.is_some())
            })
            || total(|pass| pass.rating.cycles) < stored + reading)
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Pass { chain, shape, .. } = self;
        let with_factors = chain
            .reductions
            .iter()
            .filter(|each| each.factor.is_some())
            .count();
        write!(
            f,
            "one pass over {} never stored, in {} by {}, for {} reductions of which {with_factors} are products",
            match chain.inner.len() {
                1 => "a product that is".into(),
                count => format!("{count} products that are"),
            },
            chain.element,
            shape.matrix.engine,
            chain.reductions.len(),
        )?;
        if chain.reductions.iter().any(|each| each.shift.is_some()) {
            write!(f, "; its sums follow a running maximum")?;
        }
        write!(f, "; {shape}")
    }
}
