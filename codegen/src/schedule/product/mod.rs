//! Matrix products on the GPU: convolutions and their kin, with no column buffer.
//!
//! `phases` says what a kernel computes, `operand` how each factor reaches shared memory, and `tile`
//! what a block does. `blocking` combines these for the cost model to rate. Repacking an operand and
//! adding up a split sum are ordinary maps, which `stages` adds to the program.

mod address;
mod blocking;
mod demand;
mod operand;
mod phases;
mod stages;
mod tile;
mod verdict;

pub use address::{Address, Order};
pub use blocking::Blocking;
pub use operand::Route;
pub use tile::Tile;

use crate::DType;
use crate::ir::{Graph, Id, Program, TensorId};
use crate::lower;
use crate::schedule::choose::SMALL_WORK;
use crate::schedule::{Memory, Request, Schedule, Step};
use crate::target::{Matrix, Target};
use crate::transform::contraction::{self, Contraction};
use blocking::Limits;
use operand::{Copies, Factor};
use phases::Product;
use verdict::{Offer, tiles_win};

/// The scratch that a product may use beyond the size of its own tensors.
const SPARE_SCRATCH: i64 = 16 << 20;

/// A tensor that matrix products compute.
pub struct Claim {
    pub tensor: TensorId,
    pub kernels: Vec<Tiles>,
    /// How many values of [`Request::choice`] differ.
    pub choices: usize,
}

/// The schedule of a product's kernel.
#[derive(Clone, Debug)]
pub struct Tiles {
    /// What it writes: the product's tensor, or partial sums of that.
    pub tensor: TensorId,
    pub product: Product,
    pub blocking: Blocking,
    /// The factors of the tile's rows and of its columns, after repacking.
    pub factors: [Id; 2],
}

/// Takes over the maps that are worth running as matrix products, and adds the maps that those need.
pub fn claims(program: &mut Program, memory: &mut Memory, request: &Request) -> Vec<Claim> {
    let mut copies = Copies::default();
    let live = program.live_tensors().into_iter();
    live.filter_map(|tensor| claim(&mut program.graph, memory, tensor, request, &mut copies))
        .collect()
}

/// The claim is on a new tensor of partial sums if the map is left to add them up.
fn claim(
    graph: &mut Graph,
    memory: &mut Memory,
    tensor: TensorId,
    request: &Request,
    copies: &mut Copies,
) -> Option<Claim> {
    let Contraction { phases, merged } = contraction::find(graph, tensor)?;
    let sizes = phases
        .iter()
        .map(|phase| phase.sizes(graph).map(|size| size as f64));
    let multiply_adds: f64 = sizes
        .clone()
        .map(|sizes| sizes.iter().product::<f64>())
        .sum();
    // Tiles share values along rows and along columns, and small work is not searched at all.
    let is_matrix = |[_, rows, columns, terms]: [f64; 4]| rows.min(columns).min(terms) > 1.0;
    let merged_sizes = (merged.iter()).map(|phase| phase.sizes(graph).map(|size| size as f64));
    if 2.0 * multiply_adds < SMALL_WORK as f64 || !sizes.chain(merged_sizes).any(is_matrix) {
        return None;
    }
    let tensors = [graph.producers(tensor), vec![tensor]].concat();
    let bytes = tensors.iter().map(|&id| graph.tensor(id).bytes());
    let bytes = bytes.fold(0, i64::saturating_add);
    let factors = Vec::from_iter(phases.iter().flat_map(|phase| [phase.left, phase.right]));
    let matrix = instruction(graph, &factors, request);
    let mut limits = Limits {
        target: &request.target,
        tiles: &Tile::all(matrix, &request.target),
        copies,
        scratch_bytes: bytes.saturating_add(SPARE_SCRATCH),
        least_bytes: bytes as f64,
        can_split: true,
    };
    let wins = |graph: &Graph, cycles: f64| {
        let bytes = bytes as f64;
        let offer = Offer {
            cycles,
            multiply_adds,
            bytes,
        };
        tiles_win(graph, memory, tensor, &offer, request)
    };

    let (mut products, whole) = match &phases[..] {
        [only] => (Vec::new(), Some(only)),
        _ => (
            Vec::from_iter(phases::join(graph, tensor, &phases)),
            merged.as_ref(),
        ),
    };
    if let Some(whole) = whole {
        let mut product = Product::of(graph, tensor, whole);
        for factor in &mut product.factors {
            let room = &mut limits.scratch_bytes;
            *factor = stages::outlined(graph, *factor, matrix.element, room).unwrap_or(*factor);
        }
        products.push(product);
    }
    let (mut kernels, mut choices) = (Vec::new(), 0);
    if products.is_empty() {
        // Phases that cannot be joined run one after another, reading their factors in place.
        (limits.scratch_bytes, limits.can_split) = (0, false);
        limits.least_bytes /= phases.len() as f64;
        for phase in &phases {
            let product = Product::of(graph, tensor, phase);
            let (blocking, count) = pick(
                graph,
                memory,
                std::slice::from_ref(&product),
                &limits,
                request,
            )?;
            kernels.push(Tiles {
                tensor,
                factors: blocking.sides.map(|side| product.factors[side]),
                product,
                blocking,
            });
            choices = choices.max(count);
        }
        wins(graph, kernels.iter().map(|each| each.blocking.cycles).sum()).then_some(())?;
    } else {
        let (blocking, count) = pick(graph, memory, &products, &limits, request)?;
        wins(graph, blocking.cycles).then_some(())?;
        let product = products.swap_remove(blocking.product);
        kernels.push(stages::add(graph, memory, product, blocking, copies));
        choices = count;
    }
    let claim = Claim {
        tensor: kernels[0].tensor,
        kernels,
        choices,
    };
    // The schedule relies on these layouts.
    for id in [graph.producers(claim.tensor), vec![claim.tensor]].concat() {
        memory.lay_out(id, memory.layout(graph, id));
    }
    Some(claim)
}

impl Claim {
    pub fn steps(self, graph: &Graph, memory: &Memory, target: Target) -> Vec<Step> {
        let step = |tiles: Tiles| Step {
            kernel: lower::product(graph, memory, &tiles, target),
            rating: tiles.blocking.rating.clone(),
            schedule: Schedule::Tiles(Box::new(tiles)),
            candidates: self.choices,
        };
        self.kernels.into_iter().map(step).collect()
    }
}

/// The fastest instruction whose elements hold every factor exactly, or as TF32 if that is allowed.
fn instruction(graph: &Graph, factors: &[Id], request: &Request) -> Matrix {
    let holds = |&dtype: &DType| match dtype {
        _ if graph.precision() != DType::F32 => false,
        DType::F32 => request.tf32,
        _ => (factors.iter()).all(|&id| contraction::fits(graph, id, dtype)),
    };
    let mut elements = [DType::F16, DType::BF16, DType::F32]
        .into_iter()
        .filter(holds);
    let on_tensor_cores = elements.find_map(|element| request.target.matrix(element));
    on_tensor_cores.unwrap_or(Matrix::scalar(graph.precision()))
}

/// The schedule that the request asks for, among those of alternative products, and their number.
fn pick(
    graph: &mut Graph,
    memory: &Memory,
    products: &[Product],
    limits: &Limits,
    request: &Request,
) -> Option<(Blocking, usize)> {
    let mut schedules = Vec::new();
    for (number, product) in products.iter().enumerate() {
        let element = limits.tiles.first()?.matrix.element;
        let factors = [0, 1].map(|side| Factor::new(graph, memory, product, side, element));
        schedules.extend(blocking::list(graph, number, &factors, limits));
    }
    let mut schedules = blocking::ranked(schedules);
    let count = schedules.len();
    let rank = request.choice.unwrap_or(0).checked_rem(count)?;
    Some((schedules.swap_remove(rank), count))
}
