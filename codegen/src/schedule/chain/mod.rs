//! Chains on the GPU: a block keeps some rows of a hidden matrix, and passes its columns through.
//!
//! `columns` says what is copied for each column, `work` lists and rates the `shape`s that a
//! block can take, `visits` lists the tiles that a mask leaves, and `stages` puts the kernel into the
//! program.

mod columns;
mod shape;
mod stages;
mod visits;
mod work;

use std::fmt;

pub use shape::Shape;

use crate::DType;
use crate::ir::{Graph, Id, Program, TensorId, Var};
use crate::lower;
use crate::schedule::choose::SMALL_WORK;
use crate::schedule::{Memory, Rating, Request, Schedule, Step, cost};
use crate::target::{Engine, Matrix, Target};
use crate::transform::chain::{self, Chain, Chains, Member, Vector};
use visits::Visits;
use work::Work;

/// From this many multiply-adds on, skipping tiles may save more than the launches that find them take.
const WORTH_SKIPPING: f64 = (1_u64 << 31) as f64;
/// What a multiply-add takes in nested loops, in instructions.
const IN_LOOPS: f64 = 3.0;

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
    pub visits: Option<Visits>,
    pub outlets: Vec<Member>,
    /// Whether its terms may take approximate instructions.
    pub is_tolerant: bool,
    pub multiply_adds: f64,
    rating: Rating,
    choices: usize,
}

impl Pass {
    pub fn writes(&self) -> Vec<TensorId> {
        self.outlets.iter().map(|outlet| outlet.tensor).collect()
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
    let mut trial = program.clone();
    let found = chain::has_inner_products(&mut trial, 0).then(|| chain::find(&mut trial));
    let mut found = found.unwrap_or_default();
    let is_needed = request.choice.is_some() || found.are_needed(&trial);
    let (graph, chains) = (&mut trial.graph, std::mem::take(&mut found.chains));
    let passes = chains
        .into_iter()
        .map(|chain| pass(graph, memory, chain, request));
    let mut passes = passes.collect::<Option<Vec<Pass>>>().unwrap_or_default();
    if passes.is_empty() || !(is_needed || pay(graph, &passes, &found, request)) {
        return Vec::new();
    }
    for pass in &mut passes {
        stages::add(graph, pass);
    }
    *program = trial;
    let live = program.live_tensors();
    for pass in &mut passes {
        pass.outlets.retain(|outlet| live.contains(&outlet.tensor));
        (pass.chain.members).retain(|member| live.contains(&member.tensor));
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
    let is_tolerant = chain::is_tolerant(graph, &chain);
    if is_tolerant {
        chain::tidy(graph, &mut chain);
    }
    let scalars = columns::scalars(graph, &chain);
    let vectors = columns::vectors(graph, memory, &chain);
    let work = Work::of(graph, &chain, &vectors, scalars.len());
    let mut shapes = work.shapes(request.target);
    let choices = shapes.len();
    let (shape, rating) = shapes.swap_remove(request.choice.unwrap_or(0).checked_rem(choices)?);
    let skips = graph.as_bool(chain.mask).is_none()
        && (work.multiply_adds() >= WORTH_SKIPPING || request.choice.is_some_and(|n| n % 2 == 0));
    Some(Pass {
        visits: skips.then(|| Visits::of(graph, &chain, &shape)),
        split: (shape.splits > 1).then(|| graph.new_var(shape.splits)),
        is_tolerant,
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

/// Whether the passes beat writing each hidden map once and reading it for each reduction. With no
/// such map, their rivals are loops.
fn pay(graph: &Graph, passes: &[Pass], found: &Chains, request: &Request) -> bool {
    let target = request.target;
    let total = |of: &dyn Fn(&Pass) -> f64| passes.iter().map(of).sum::<f64>();
    let sizes = found
        .hidden
        .iter()
        .map(|&id| graph.tensor(id).bytes() as f64);
    let bytes = found.matrix_bytes.unwrap_or(0) as f64;
    let stored: f64 = sizes.map(|bytes| cost::pass(bytes, target)).sum();
    let rival = total(&|pass| {
        let (mut matrix, links) = (pass.shape.matrix, pass.chain.reductions.len() as f64);
        let mut work = pass.multiply_adds;
        if found.matrix_bytes.is_none() {
            (matrix, work) = (Matrix::scalar(DType::F32), IN_LOOPS * work);
        } else if request.tf32 && matrix.engine == Engine::Scalar {
            matrix = target.matrix(DType::F32).unwrap_or(matrix);
        }
        cost::least([work, 0.0], matrix, 0.0, target)
            + links * cost::pass(bytes + pass.rating.bytes / links, target)
    });
    2.0 * total(&|pass| pass.multiply_adds) >= SMALL_WORK as f64
        && total(&|pass| pass.rating.cycles) < stored + rival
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
            "one pass over {} never stored, in {} by {}, for {} of its rows and {with_factors} with further factors",
            match chain.inner.len() {
                1 => "a product that is".into(),
                count => format!("{count} products that are"),
            },
            chain.element,
            shape.matrix.engine,
            match chain.reductions.len() - with_factors {
                1 => "1 reduction".into(),
                count => format!("{count} reductions"),
            },
        )?;
        if chain.reductions.iter().any(|each| each.shift.is_some()) {
            write!(f, "; its sums follow a running maximum")?;
        }
        if self.visits.is_some() {
            write!(f, "; it skips the tiles that its mask rules out")?;
        }
        write!(f, "; {shape}")
    }
}
