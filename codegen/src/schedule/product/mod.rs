//! Matrix products on the GPU: convolutions and their kin, with no column buffer.
//!
//! `phases` says what a kernel computes, `operand` how each factor reaches shared memory, and `tile`
//! what a block does. `company` finds the other maps that the kernel can compute, and `decode` the
//! ways to read packed data. `blocking` combines these for the cost model to rate. Repacking an operand and
//! adding up a split sum are ordinary maps, which `stages` adds to the program.

mod address;
mod blocking;
mod company;
mod decode;
mod demand;
mod excerpt;
mod instruction;
mod operand;
mod phases;
mod stages;
mod tile;
mod verdict;
mod view;

pub use address::{Address, Order, round_up};
pub use blocking::Blocking;
pub use company::Outlet;
pub use decode::Decoding;
pub use excerpt::{Decoder, Excerpt};
pub use operand::Route;
pub use tile::{Stream, Tile};
pub use view::View;

use crate::ir::{Graph, Id, Program, TensorId, Var};
use crate::lower;
use crate::schedule::choose::SMALL_WORK;
use crate::schedule::{Memory, Request, Schedule, Step};
use crate::target::{Engine, LINE_BYTES, Target};
use crate::transform::contraction::{self, Contraction};
use crate::transform::is_packed;
use blocking::Limits;
use company::{Company, Neighbours};
use operand::{Copies, Factor};
use phases::Product;
use verdict::{Offer, tiles_win};

/// The scratch that a product may use beyond the size of its own tensors.
const SPARE_SCRATCH: i64 = 16 << 20;

/// Tensors that matrix products compute together.
pub struct Claim {
    pub tensors: Vec<TensorId>,
    pub kernels: Vec<Tiles>,
    /// How many values of [`Request::choice`] differ.
    pub choices: usize,
}

/// The schedule of a product's kernel.
#[derive(Clone, Debug)]
pub struct Tiles {
    /// The first that it writes.
    pub tensor: TensorId,
    pub product: Product,
    /// If the sum is split, its outlets are the partial sums.
    pub company: Company,
    pub blocking: Blocking,
    /// Numbers the splits, if there are several.
    pub split: Option<Var>,
    /// The factors of the tile's rows and of its columns, after repacking. A twin's comes second.
    pub factors: [Vec<Id>; 2],
    pub rider: Option<Riding>,
}

/// The sums of the factor on one side of the tile.
#[derive(Clone, Debug)]
pub struct Riding {
    pub side: usize,
    pub outlet: Outlet,
}

impl Riding {
    /// Two warps take a row for each thread.
    pub const ROWS_AT_ONCE: i64 = 64;
}

impl Tiles {
    /// The variables that number the matrices of results.
    pub fn matrices(&self) -> Vec<Var> {
        [self.split.as_slice(), &self.product.batch].concat()
    }

    pub fn address(&self, graph: &mut Graph, memory: &Memory, outlet: &Outlet) -> Address {
        let exists = memory.exists(graph, outlet.tensor, &outlet.index);
        let guard = graph.and(self.product.inside, exists);
        Address::new(graph, memory, outlet.tensor, &outlet.index, guard)
    }

    pub fn writes(&self) -> Vec<TensorId> {
        let rider = self.rider.iter().map(|rider| &rider.outlet);
        let outlets = self.company.outlets.iter().chain(rider);
        outlets.map(|outlet| outlet.tensor).collect()
    }
}

/// Takes over the maps that are worth running as matrix products, and adds the maps that those need.
/// Each list in `together` is written by one kernel already.
pub fn claims(
    program: &mut Program,
    memory: &mut Memory,
    request: &Request,
    together: &[Vec<TensorId>],
) -> Vec<Claim> {
    let (mut copies, mut neighbours) = (Copies::default(), Neighbours::new(program));
    together
        .iter()
        .for_each(|tensors| neighbours.take(tensors, &[]));
    let graph = &mut program.graph;
    let live = neighbours.order().into_iter();
    live.filter_map(|tensor| claim(graph, memory, tensor, request, &mut copies, &mut neighbours))
        .collect()
}

fn claim(
    graph: &mut Graph,
    memory: &mut Memory,
    tensor: TensorId,
    request: &Request,
    copies: &mut Copies,
    neighbours: &mut Neighbours,
) -> Option<Claim> {
    if neighbours.is_taken(tensor) {
        return None;
    }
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
    let is_matrix = sizes.chain(merged_sizes).any(is_matrix);
    let mut factors = Vec::from_iter(phases.iter().flat_map(|phase| [phase.left, phase.right]));
    let has_packed = factors.iter().any(|&id| is_packed(graph, id));
    let instructions = multiply_adds * if has_packed { 8.0 } else { 2.0 };
    if instructions < SMALL_WORK as f64 || !(is_matrix || has_packed) {
        return None;
    }
    let mut only = (phases.len() == 1).then(|| Product::of(graph, tensor, &phases[0]));
    if let Some(product) = only.as_mut().filter(|_| has_packed) {
        instruction::take_scales(graph, product, request.target);
        factors = product.factors.to_vec();
    }
    let matrix = instruction::fastest(graph, &factors, request)?;
    let is_scaled = only.as_ref().is_some_and(|product| product.scale.is_some());
    let alone = |product: Product| (Company::alone(&product), product);
    let mut ways = match only {
        Some(mut product) => {
            product.rely_on_count(graph, LINE_BYTES / matrix.element.size() as i64);
            let wants_twin = matrix.engine != Engine::Scalar && !is_scaled;
            vec![(
                neighbours.gather(graph, memory, &mut product, wants_twin),
                product,
            )]
        }
        None => {
            let joined = phases::join(graph, tensor, &phases).into_iter();
            let merged = merged.map(|phase| Product::of(graph, tensor, &phase));
            joined.chain(merged).map(alone).collect()
        }
    };
    let (members, written, parts) = match ways.first() {
        Some((company, _)) => {
            let written = company.outlets.iter().map(|outlet| outlet.tensor);
            (
                company.members.clone(),
                written.collect(),
                company.sums().len(),
            )
        }
        None => (vec![tensor], vec![tensor], 1),
    };
    let tensors = [neighbours.inputs(&members), written].concat();
    let bytes = tensors.iter().map(|&id| graph.tensor(id).bytes());
    let bytes = bytes.fold(0, i64::saturating_add);
    let mut limits = Limits {
        target: &request.target,
        matrix,
        tiles: &Tile::all(matrix, is_scaled || matrix.is_coarse(), &request.target),
        copies,
        scratch_bytes: bytes.saturating_add(SPARE_SCRATCH),
        least_bytes: bytes as f64,
        can_split: true,
    };
    let wins = |graph: &Graph, cycles: f64| {
        let offer = Offer {
            cycles: cycles / parts as f64,
            multiply_adds,
            bytes: bytes as f64 / parts as f64,
        };
        tiles_win(graph, memory, tensor, &offer, request)
    };

    let (mut kernels, mut choices, mut rider) = (Vec::new(), 0, None);
    if ways.is_empty() {
        // Phases that cannot be joined run one after another, reading their factors in place.
        (limits.scratch_bytes, limits.can_split) = (0, false);
        limits.least_bytes /= phases.len() as f64;
        for phase in &phases {
            let way = [alone(Product::of(graph, tensor, phase))];
            let (blocking, count) = pick(graph, memory, &way, &limits, request)?;
            let [(company, product)] = way;
            kernels.push(Tiles {
                tensor,
                factors: blocking.sides.map(|side| vec![product.factors[side]]),
                product,
                company,
                blocking,
                split: None,
                rider: None,
            });
            choices = choices.max(count);
        }
        wins(graph, kernels.iter().map(|each| each.blocking.cycles).sum()).then_some(())?;
    } else {
        let decoded = ways
            .iter()
            .flat_map(|way| decode::ways(graph, memory, way, matrix, &request.target));
        let decoded = Vec::from_iter(decoded);
        ways.retain(|_| is_matrix);
        for (_, product) in ways.iter_mut().filter(|way| way.1.phase.is_none()) {
            for factor in &mut product.factors {
                let room = &mut limits.scratch_bytes;
                *factor = stages::outlined(graph, *factor, matrix.element, room).unwrap_or(*factor);
            }
        }
        ways.extend(decoded);
        let (blocking, count) = pick(graph, memory, &ways, &limits, request)?;
        wins(graph, blocking.cycles).then_some(())?;
        let (company, product) = ways.swap_remove(blocking.product);
        rider = neighbours.rider(graph, &product, &company, &blocking.sides_for_riders());
        let mut kernel = stages::add(graph, memory, (product, company), blocking, copies);
        if let Some(rider) = &rider {
            stages::take_along(graph, &mut kernel, rider);
        }
        kernels.push(kernel);
        choices = count;
    }
    neighbours.take(&members, rider.map(|rider| rider.tensor).as_slice());
    let tensors = kernels[0].writes();
    // The schedule relies on these layouts.
    for &tensor in &tensors {
        for id in [graph.producers(tensor), vec![tensor]].concat() {
            memory.lay_out(id, memory.layout(graph, id));
        }
    }
    Some(Claim {
        tensors,
        kernels,
        choices,
    })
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

/// The schedule that the request asks for, among those of alternative products, and their number.
fn pick(
    graph: &mut Graph,
    memory: &Memory,
    ways: &[(Company, Product)],
    limits: &Limits,
    request: &Request,
) -> Option<(Blocking, usize)> {
    let mut schedules = Vec::new();
    for (number, (company, product)) in ways.iter().enumerate() {
        let element = limits.matrix.element;
        let factors = [0, 1].map(|side| Factor::new(graph, memory, product, side, element));
        schedules.extend(match product.decoding {
            Some(decoding) => decode::list(graph, memory, number, &factors, decoding, limits),
            None => blocking::list(graph, memory, number, &factors, company, limits),
        });
    }
    let mut schedules = blocking::ranked(schedules);
    let count = schedules.len();
    let rank = request.choice.unwrap_or(0).checked_rem(count)?;
    Some((schedules.swap_remove(rank), count))
}
