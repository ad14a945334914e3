//! Matrix products on the GPU: convolutions and their kin, with no column buffer.
//!
//! `product` says what a kernel computes, `operand` how each factor reaches shared memory, and
//! `tile` what a block does. `blocking` combines these and `cost` rates them. Repacking an operand
//! and adding up a split sum are ordinary maps, which `stages` adds to the program.

mod address;
mod blocking;
mod cost;
mod operand;
mod phases;
mod stages;
mod tile;

pub use address::{Address, Order};
pub use blocking::Blocking;
pub use operand::Route;
pub use tile::Tile;

use crate::DType;
use crate::ir::{Graph, Id, Program, TensorId};
use crate::lower;
use crate::schedule::{Memory, Rating, Request, Schedule, Step};
use crate::target::{Matrix, Target};
use crate::transform::contraction::{self, Phase};
use blocking::Limits;
use operand::{Copies, Factor};
use phases::Product;

/// Below this many multiply-adds, one plain kernel is done before a tiled one has started.
const LEAST_WORK: i64 = 1 << 18;
const LEAST_TERMS: i64 = 8;
/// How many products a value must take part in for shared memory to pay. Depthwise convolutions
/// and small groups fall short, and are left to register tiles.
const LEAST_REUSE: f64 = 5.0;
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
    let phases = contraction::find(graph, tensor)?.phases;
    let work = |phase: &Phase| phase.sizes(graph).into_iter().fold(1, i64::saturating_mul);
    if phases.iter().map(work).fold(0, i64::saturating_add) < LEAST_WORK {
        return None;
    }
    let tensors = [graph.producers(tensor), vec![tensor]].concat();
    let bytes = tensors.iter().map(|&id| graph.tensor(id).bytes());
    let scratch_bytes = bytes.fold(SPARE_SCRATCH, i64::saturating_add);
    let factors: Vec<Id> = phases
        .iter()
        .flat_map(|phase| [phase.left, phase.right])
        .collect();
    let matrix = instruction(graph, &factors, request);
    let element = matrix.element;
    let mut limits = Limits {
        target: &request.target,
        tiles: &Tile::all(matrix, &request.target),
        copies,
        scratch_bytes,
        can_split: phases.len() == 1,
    };

    let mut products = match &phases[..] {
        [only] => {
            let mut product = Product::of(graph, tensor, only);
            for factor in &mut product.factors {
                *factor = stages::outlined(graph, *factor, element).unwrap_or(*factor);
            }
            vec![product]
        }
        _ => phases::join(graph, tensor, &phases),
    };
    let claim = if products.is_empty() {
        // Phases that cannot be joined run one after another, reading their factors in place.
        limits.scratch_bytes = 0;
        products.extend(phases.iter().map(|phase| Product::of(graph, tensor, phase)));
        products
            .iter()
            .find(|product| is_worth_tiling(graph, product))?;
        let mut kernels = Vec::new();
        let mut choices = 0;
        for product in products {
            let (blocking, count) = pick(
                graph,
                memory,
                std::slice::from_ref(&product),
                &limits,
                request,
            )?;
            let factors = blocking.sides.map(|side| product.factors[side]);
            kernels.push(Tiles {
                tensor,
                product,
                blocking,
                factors,
            });
            choices = choices.max(count);
        }
        Claim {
            tensor,
            kernels,
            choices,
        }
    } else {
        products.retain(|product| is_worth_tiling(graph, product));
        let (blocking, choices) = pick(graph, memory, &products, &limits, request)?;
        let product = products.swap_remove(blocking.product);
        let kernel = stages::add(graph, memory, product, blocking, copies);
        Claim {
            tensor: kernel.tensor,
            kernels: vec![kernel],
            choices,
        }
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
            rating: Rating {
                cycles: tiles.blocking.cycles,
                ..Rating::default()
            },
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

fn is_worth_tiling(graph: &Graph, product: &Product) -> bool {
    let [rows, columns] = product
        .outer
        .each_ref()
        .map(|vars| graph.points(vars) as f64);
    rows * columns / (rows + columns) >= LEAST_REUSE && graph.points(&product.summed) >= LEAST_TERMS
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
