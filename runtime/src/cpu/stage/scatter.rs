//! A scatter that adds its entries one after another. The order for each element follows from the sizes.

use opforge_codegen::ir::{Graph, Id, Node, Source, TensorId, Var};
use opforge_codegen::transform::counted_by_data;

use super::fit::{self, Layout};
use super::run::Unit;
use super::{Stage, memories};
use crate::cpu::columns::{EVEN_COUNTS, positions_read, stride_along};
use crate::cpu::flatten::{self, Strides};
use crate::cpu::launch::{self, Numbers};
use crate::cpu::lower::Lowering;

/// Fewer columns than this take in the next variable.
const FEW_COLUMNS: i64 = 32;

impl Stage {
    /// `tensor` is a scatter that `prepare_for_cpu` left, and is row-major.
    pub fn of_scatter(
        graph: &mut Graph,
        strides: &Strides,
        tensor: TensorId,
        exact: bool,
    ) -> Stage {
        let Source::Scatter {
            over,
            guard,
            index,
            value,
        } = graph.tensor(tensor).source.clone()
        else {
            unreachable!("the planner looked at its source")
        };
        let (counted, guard) = counted_by_data(graph, &over, guard);
        let mut free = over;
        free.retain(|&var| counted.iter().all(|over| over.0 != var));
        // Each value of these has a stretch of the target to itself.
        let mut rows = Vec::new();
        for (&at, &size) in index
            .iter()
            .zip(&graph.tensor(tensor).shape)
            .filter(|axis| *axis.1 > 1)
        {
            match *graph.node(at) {
                Node::Var(var) if free.contains(&var) && graph.extent(var) == size => {
                    free.retain(|&other| other != var);
                    rows.push(var);
                }
                _ => break,
            }
        }
        let inside = graph.in_bounds(tensor, &index);
        let (position, inside) = (
            flatten::position_of(graph, strides, tensor, &index),
            graph.and(guard, inside),
        );
        let mut roots = vec![graph.guarded(inside, value), position];
        roots.extend(counted.iter().map(|over| over.1));
        let (roots, read) = flatten::flatten_loads(graph, strides, &roots);
        let [value, position] = [roots[0], roots[1]];
        let counted = Vec::from_iter(
            counted
                .iter()
                .zip(&roots[2..])
                .map(|(over, &count)| (over.0, count)),
        );

        let columns = columns_among(graph, &free, &counted, &roots);
        free.retain(|var| !columns.contains(var));
        let (owned, mut loops) = (rows.len(), Vec::new());
        let is_small =
            graph.points(&rows).saturating_mul(graph.points(&columns)) < fit::TILE as i64 / 2;
        match is_small {
            true => rows.append(&mut free),
            false => loops.extend(
                free.iter()
                    .map(|&var| (var, launch::count(graph, guard, var))),
            ),
        }
        loops.extend(counted);
        let (outer, unit) = match rows.len() > owned {
            true => (owned, Unit::Group),
            false => (
                fit::outer_vars(graph, &roots, &loops, &rows, &columns),
                Unit::Band,
            ),
        };
        let mut numbers = vec![graph.int(0)];
        for (place, &var) in rows.iter().chain(&columns).enumerate() {
            let stride = if place < owned {
                own_stride(graph, tensor, &index, var)
            } else {
                0
            };
            // Columns follow each other at one stride, so only their first variable can end early.
            let count = if place <= rows.len() {
                launch::count(graph, guard, var)
            } else {
                graph.int(graph.extent(var))
            };
            numbers.extend([count, graph.int(stride)]);
        }
        let (dtype, memories) = (graph.tensor(tensor).dtype, memories(graph, &read));
        let mut lowering = Lowering::new(graph, memories, &roots, exact);
        lowering.bind_axes(&rows, outer, &columns);
        lowering.add(&loops, dtype, position, value);
        let lowered = lowering.finish();
        let repeats: f64 = loops
            .iter()
            .map(|&over| fit::likely_count(graph, over))
            .product();
        let steps = repeats * (1.0 + fit::steps_per_point(graph, value));
        let tile = Layout::new(graph, (&rows, outer), &columns, &lowered, steps).tile();
        Stage {
            reads: read.into_iter().map(|(tensor, _)| tensor).collect(),
            code: lowered.placed(tile),
            numbers: Numbers::new(graph, &numbers),
            row_vars: rows.len(),
            outer_vars: outer,
            tile,
            element_size: dtype.size(),
            bands_together: 1,
            unit,
            scattered: Some(graph.tensor(tensor).bytes() as usize),
            steps,
        }
    }
}

/// The stride of the first axis that `var` runs along.
fn own_stride(graph: &Graph, tensor: TensorId, index: &[Id], var: Var) -> i64 {
    let axis = index
        .iter()
        .take_while(|&&at| *graph.node(at) != Node::Var(var))
        .count();
    graph.tensor(tensor).shape[axis + 1..].iter().product()
}

/// The variable along which most accesses are contiguous, after enough of those before it.
fn columns_among(graph: &Graph, free: &[Var], counted: &[(Var, Id)], roots: &[Id]) -> Vec<Var> {
    let makes_ragged = |var: Var| {
        counted
            .iter()
            .any(|&(own, count)| graph.extent(own) > EVEN_COUNTS && graph.mentions(count, var))
    };
    let mut columns = Vec::from_iter(free.iter().copied().filter(|&var| !makes_ragged(var)));
    let positions = [positions_read(graph, &roots[..1]), vec![roots[1]]].concat();
    let merit = |&at: &usize| {
        let is_contiguous =
            |&&position: &&Id| stride_along(graph, position, columns[at]) == Some(1);
        positions.iter().filter(is_contiguous).count() as i64
            * graph.extent(columns[at]).min(FEW_COLUMNS)
    };
    columns.truncate(
        (0..columns.len())
            .max_by_key(merit)
            .map_or(0, |fastest| fastest + 1),
    );
    let first = (0..columns.len()).rfind(|&at| graph.points(&columns[at..]) >= FEW_COLUMNS);
    columns.split_off(first.unwrap_or(0))
}
