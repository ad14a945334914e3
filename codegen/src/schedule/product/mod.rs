//! Matrix products on the GPU: convolutions and their kin, with no column buffer.
//!
//! `product` says what a kernel computes, `operand` how each factor reaches shared memory, and
//! `tile` what a block does. `schedule` combines these and `cost` rates them. Repacking an operand
//! and adding up a split sum are ordinary maps, which `stages` adds to the program. `indexing` then
//! gives the kernel's index math, and `emit` puts that into the template.

mod access;
mod cost;
mod emit;
mod indexing;
mod operand;
mod product;
mod schedule;
mod stages;
mod tile;

use crate::DType;
use crate::emit::Launch;
use crate::ir::{Graph, Id, Program, TensorId};
use crate::schedule::{Memory, Request};
use crate::transform::contraction::{self, Phase};
use operand::{Copies, Factor};
use product::Product;
use schedule::{Limits, Schedule};
use tile::{Engine, Tile};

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
    kernels: Vec<ProductKernel>,
    /// How many values of [`Request::choice`] differ.
    pub choices: usize,
}

struct ProductKernel {
    product: Product,
    schedule: Schedule,
    /// The factors of the tile's rows and of its columns, after repacking.
    factors: [Id; 2],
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
    let element = element_type(graph, &factors, request);
    let engine = Engine::best(element, request.tf32, &request.target);
    let mut limits = Limits {
        target: &request.target,
        tiles: &Tile::all(engine, element, &request.target),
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
        _ => product::join(graph, tensor, &phases),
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
            let (schedule, count) = pick(
                graph,
                memory,
                std::slice::from_ref(&product),
                &limits,
                request,
            )?;
            let factors = schedule.sides.map(|side| product.factors[side]);
            kernels.push(ProductKernel {
                product,
                schedule,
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
        let (schedule, choices) = pick(graph, memory, &products, &limits, request)?;
        let product = products.swap_remove(schedule.product);
        let (tensor, kernel) = stages::add(graph, memory, product, schedule, copies);
        Claim {
            tensor,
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
    /// Adds the launches, and describes them.
    pub fn emit(
        &self,
        graph: &Graph,
        memory: &mut Memory,
        request: &Request,
        launches: &mut Vec<Launch>,
    ) -> Result<String, String> {
        let mut lines = Vec::new();
        for kernel in &self.kernels {
            launches.push(emit::launch(
                graph.clone(),
                memory,
                self.tensor,
                kernel,
                request,
            )?);
            lines.push(format!(
                "{}: {}",
                graph.tensor(self.tensor).name,
                kernel.schedule
            ));
        }
        Ok(lines.join("\n"))
    }
}

/// The narrowest type that the device multiplies and that holds every factor exactly.
fn element_type(graph: &Graph, factors: &[Id], request: &Request) -> DType {
    let multiplied = |dtype| dtype == DType::F16 || request.target.arch >= 80;
    let holds = |dtype| {
        factors
            .iter()
            .all(|&id| contraction::fits(graph, id, dtype))
    };
    let usable =
        |&dtype: &DType| graph.precision() == DType::F32 && multiplied(dtype) && holds(dtype);
    [DType::F16, DType::BF16]
        .into_iter()
        .find(usable)
        .unwrap_or(graph.precision())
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
) -> Option<(Schedule, usize)> {
    let mut schedules = Vec::new();
    for (number, product) in products.iter().enumerate() {
        let element = limits.tiles.first()?.element;
        let factors = [0, 1].map(|side| Factor::new(graph, memory, product, side, element));
        schedules.extend(schedule::list(graph, number, &factors, limits));
    }
    let mut schedules = schedule::ranked(schedules);
    let count = schedules.len();
    let rank = request.choice.unwrap_or(0).checked_rem(count)?;
    Some((schedules.swap_remove(rank), count))
}
