//! Orders the steps of a program, and says where each of its tensors lives.

use bytemuck::cast_slice_mut;
use opforge_codegen::ir::{Graph, Id, Program, Source, TensorId, Var, Write};
use opforge_codegen::plan::Layout;
use opforge_codegen::transform::{self, scan::Scan};
use rustc_hash::{FxHashMap, FxHashSet};

use super::chain::{self, Blocked, Blocks};
use super::entries::Entries;
use super::flatten::Strides;
use super::product::Product;
use super::sort::Sort;
use super::stage::{Sink, Stage};
use super::{Request, flatten, launch, lower, pad, pieces, scan, split};

/// With fewer reads of each element, guards cost less than a copy with a border.
const PADDED_USES: f64 = 3.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Input(usize),
    Output(usize),
    Table(usize),
    Temporary(usize),
}

pub enum Step {
    /// Computes a map.
    Map(Stage, Place),
    /// Computes a map, or one stride phase of it, as matrix products.
    Product(Box<Product>, Place),
    /// Computes the results of a chain, a block of rows at a time.
    Chain(Box<Blocks>, Place),
    /// Runs the program's check at this position.
    Check(Stage, usize),
    Sort(Sort, Place),
    /// Of these keys.
    LastPlaces(TensorId, Place),
    Entries(Entries, Place),
}

impl Step {
    pub fn reads(&self) -> &[TensorId] {
        match self {
            Step::Map(stage, _) | Step::Check(stage, _) => &stage.reads,
            Step::Product(product, _) => &product.reads,
            Step::Chain(blocks, _) => &blocks.reads,
            Step::Entries(entries, _) => &entries.reads,
            Step::Sort(Sort { keys, .. }, _) | Step::LastPlaces(keys, _) => {
                std::slice::from_ref(keys)
            }
        }
    }

    pub fn target(&self) -> Option<Place> {
        match self {
            Step::Map(_, place)
            | Step::Product(_, place)
            | Step::Chain(_, place)
            | Step::Sort(_, place)
            | Step::LastPlaces(_, place)
            | Step::Entries(_, place) => Some(*place),
            Step::Check(..) => None,
        }
    }
}

pub struct Plan {
    /// Each step, and the temporaries that are not needed after it.
    pub steps: Vec<(Step, Vec<usize>)>,
    /// What each computes, in words.
    pub labels: Vec<String>,
    pub places: FxHashMap<TensorId, Place>,
    /// The size of each temporary in bytes.
    pub temporaries: Vec<usize>,
    /// The bytes of each table, in words for their alignment.
    pub tables: Vec<Vec<u64>>,
    /// The inputs that are written, whose places follow those of the outputs.
    pub targets: Vec<usize>,
}

struct Planner<'a> {
    graph: Graph,
    request: &'a Request,
    strides: Strides,
    /// The tensors that decide an index or a branch somewhere.
    exact: FxHashSet<TensorId>,
    /// By the tensor that holds their results.
    chains: FxHashMap<TensorId, Blocked>,
    /// The inverse of the plan's places.
    tenants: FxHashMap<Place, TensorId>,
    plan: Plan,
}

impl Plan {
    pub fn new(program: &Program, request: &Request) -> Plan {
        let (chained, chains) = chain::take_over(program).unzip();
        Plan::with_chains(
            chained.as_ref().unwrap_or(program),
            chains.unwrap_or_default(),
            request,
        )
    }

    /// `chains` are by the tensor that holds their results. No others are looked for.
    pub fn with_chains(
        program: &Program,
        chains: FxHashMap<TensorId, Blocked>,
        request: &Request,
    ) -> Plan {
        let mut planner = Planner {
            chains,
            graph: program.graph.clone(),
            request,
            strides: Strides::default(),
            exact: decisive_tensors(program),
            tenants: FxHashMap::default(),
            plan: Plan {
                steps: Vec::new(),
                labels: Vec::new(),
                places: FxHashMap::default(),
                temporaries: Vec::new(),
                tables: Vec::new(),
                targets: Vec::new(),
            },
        };
        for target in program.targets() {
            if let Source::Input(position) = program.graph.tensor(target).source {
                let place = Place::Output(program.outputs.len() + planner.plan.targets.len());
                planner.settle(target, place);
                planner.plan.targets.push(position);
                planner
                    .strides
                    .insert(target, request.inputs[position].clone());
            }
        }
        // Checks go first, so that a fault costs no long loop and touches no output.
        for (position, check) in program.checks.iter().enumerate() {
            planner.provide(&program.graph.tensors_read(&[check.bad]));
            let vars = program.graph.free_vars(check.bad);
            let (graph, strides) = (&mut planner.graph, &planner.strides);
            let stage = Stage::new(graph, strides, vars, check.bad, Sink::Raise, false);
            planner.push(Step::Check(stage, position));
        }
        for (position, &output) in program.outputs.iter().enumerate() {
            let output = planner.unless_a_copy(program, position).unwrap_or(output);
            planner.provide(&program.graph.producers(output));
            planner.write_output(output, position);
        }
        planner.write_in_place(&program.writes);
        planner.plan.mark_last_uses();
        planner.plan
    }

    fn mark_last_uses(&mut self) {
        let mut seen = vec![false; self.temporaries.len()];
        for (step, dead) in self.steps.iter_mut().rev() {
            for place in step.reads().iter().map(|tensor| self.places[tensor]) {
                if let Place::Temporary(at) = place
                    && !std::mem::replace(&mut seen[at], true)
                {
                    dead.push(at);
                }
            }
        }
    }
}

fn decisive_tensors(program: &Program) -> FxHashSet<TensorId> {
    let graph = &program.graph;
    let mut roots: Vec<Id> = program.checks.iter().map(|check| check.bad).collect();
    roots.extend(program.writes.iter().flat_map(Write::roots));
    for tensor in program.live_tensors() {
        roots.extend(graph.tensor(tensor).source.roots());
    }
    let read = graph.tensors_read(&lower::decisive(graph, &roots));
    graph.dependency_order(&read).into_iter().collect()
}

/// False if each stride steps over all that the smaller ones reach.
fn may_overlap(shape: &[i64], strides: &[i64]) -> bool {
    let mut axes: Vec<_> = strides
        .iter()
        .zip(shape)
        .filter(|axis| *axis.1 > 1)
        .collect();
    axes.sort_unstable();
    let mut reach = 0;
    let overlaps = |(&stride, &size): (&i64, &i64)| {
        let below = reach;
        reach += (size - 1) * stride;
        stride <= below
    };
    !shape.contains(&0) && axes.into_iter().any(overlaps)
}

impl Planner<'_> {
    fn push(&mut self, step: Step) {
        let way = match step {
            Step::Product(..) => ", as a matrix product",
            Step::Chain(..) => ", a block of rows at a time",
            Step::Sort(..) => ", by a sort",
            Step::Entries(..) => ", at some entries",
            Step::Map(ref stage, _) if stage.scattered.is_some() => ", an entry at a time",
            Step::Map(..) | Step::LastPlaces(..) | Step::Check(..) => "",
        };
        let label = step.target().map_or("checks on the data".into(), |place| {
            let tensor = self.graph.tensor(self.tenants[&place]);
            format!(
                "`{}` ({} {:?}){way}",
                tensor.name, tensor.dtype, tensor.shape
            )
        });
        self.plan.labels.push(label);
        self.plan.steps.push((step, Vec::new()));
    }

    fn settle(&mut self, tensor: TensorId, place: Place) {
        self.plan.places.insert(tensor, place);
        self.tenants.insert(place, tensor);
    }

    /// Plans all that is needed to read the `wanted` tensors.
    fn provide(&mut self, wanted: &[TensorId]) {
        let is_planned = |tensor| self.plan.places.contains_key(&tensor);
        for tensor in self.graph.dependency_order_short_of(wanted, is_planned) {
            if !self.plan.places.contains_key(&tensor) {
                self.define(tensor);
            }
        }
    }

    /// The scatter that an output copies, if that can be computed in the output's own memory.
    fn unless_a_copy(&mut self, program: &Program, position: usize) -> Option<TensorId> {
        let (output, layout) = (program.outputs[position], &self.request.outputs[position]);
        let original = transform::copied(&mut self.graph, output)?;
        let tensor = self.graph.tensor(original);
        let is_dense = layout.strides == Layout::contiguous(&tensor.shape).strides
            && !layout.ends_at_lengths();
        let is_scatter =
            matches!(tensor.source, Source::Scatter { .. }) && !self.chains.contains_key(&original);
        let is_free = !self.plan.places.contains_key(&original) && !self.exact.contains(&original);
        (is_scatter && is_dense && is_free && !self.request.accumulate).then_some(original)
    }

    fn write_output(&mut self, tensor: TensorId, position: usize) {
        let layout = self.request.outputs[position].clone();
        assert!(!may_overlap(
            &self.graph.tensor(tensor).shape,
            &layout.strides
        ));
        self.strides.insert(tensor, layout);
        self.settle(tensor, Place::Output(position));
        self.compute(tensor, false, self.request.accumulate);
    }

    /// All that needs memory comes before the first write, so that a call that fails has made none.
    fn write_in_place(&mut self, writes: &[Write]) {
        let mut steps = Vec::new();
        for write in writes {
            let (tensor, place) = (write.target, self.plan.places[&write.target]);
            if write.is_whole {
                self.provide(&self.graph.tensors_read(&[write.value]));
                let sink = Sink::Store {
                    tensor,
                    index: &write.index,
                    accumulate: false,
                };
                let stage = Stage::new(
                    &mut self.graph,
                    &self.strides,
                    &write.over,
                    write.value,
                    sink,
                    false,
                );
                steps.push(Step::Map(stage, place));
            } else {
                let entries = Entries::new(&mut self.graph, &self.strides, write);
                self.provide(&entries.reads);
                steps.push(Step::Entries(entries, place));
            }
        }
        steps.into_iter().for_each(|step| self.push(step));
    }

    /// Gives a tensor a place that is not an output, and fills it.
    fn define(&mut self, id: TensorId) {
        let tensor = self.graph.tensor(id);
        let place = match &tensor.source {
            &Source::Input(position) => {
                self.strides
                    .insert(id, self.request.inputs[position].clone());
                Place::Input(position)
            }
            Source::Table(values) => {
                let mut bytes = Vec::new();
                (values.iter()).for_each(|value| value.encode(tensor.dtype, &mut bytes));
                let mut words = vec![0_u64; bytes.len().div_ceil(8)];
                cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);
                self.plan.tables.push(words);
                Place::Table(self.plan.tables.len() - 1)
            }
            _ => {
                self.plan.temporaries.push(tensor.bytes() as usize);
                Place::Temporary(self.plan.temporaries.len() - 1)
            }
        };
        self.settle(id, place);
        self.compute(id, self.exact.contains(&id), false);
    }

    fn compute(&mut self, id: TensorId, exact: bool, accumulate: bool) {
        let (tensor, place) = (self.graph.tensor(id), self.plan.places[&id]);
        match tensor.source.clone() {
            _ if tensor.elements() == 0 => {}
            Source::Input(_) | Source::Table(_) => {}
            Source::Scatter { .. } if !self.chains.contains_key(&id) => {
                let stage = Stage::of_scatter(&mut self.graph, &self.strides, id, exact);
                self.push(Step::Map(stage, place));
            }
            Source::Scatter { .. } => {
                let blocks = Blocks::new(&self.graph, &self.strides, &self.chains[&id]);
                self.provide(&blocks.reads);
                self.push(Step::Chain(Box::new(blocks), place));
            }
            Source::LastPlaces { keys } => self.push(Step::LastPlaces(keys, place)),
            Source::SortOrder { keys, length } => {
                let sort = Sort {
                    keys,
                    length: length as usize,
                };
                self.push(Step::Sort(sort, place));
            }
            Source::Map { .. } if let Some(scan) = Scan::of(&mut self.graph, id) => {
                self.scan(scan, exact, accumulate);
            }
            Source::Map { axes, value } => {
                match Product::of_map(&mut self.graph, &self.strides, id, exact, accumulate) {
                    Some(phases) => {
                        for phase in phases {
                            self.provide(&phase.reads);
                            self.push(Step::Product(Box::new(phase), place));
                        }
                    }
                    None => self.map(id, &axes, value, exact, accumulate),
                }
            }
        }
    }

    fn scan(&mut self, scan: Scan, exact: bool, accumulate: bool) {
        let known = self.graph.tensor_count();
        let pieces = scan::pieces(&mut self.graph, scan);
        if exact {
            self.exact.extend(self.graph.tensor_ids().skip(known));
        }
        for piece in pieces {
            self.provide(&self.graph.tensors_read(&[piece.value]));
            let stage = Stage::of_scan(&mut self.graph, &self.strides, &piece, accumulate, exact);
            self.push(Step::Map(stage, self.plan.places[&piece.tensor]));
        }
    }

    /// The map over variables that each end at a length, if it has to end at its lengths.
    fn in_a_box(&mut self, tensor: TensorId, axes: &[Vec<Var>], value: Id) -> (Vec<Vec<Var>>, Id) {
        let graph = &mut self.graph;
        let index_of = |graph: &mut Graph, axes: &[Vec<Var>]| -> Vec<Id> {
            axes.iter().map(|axis| graph.flatten_vars(axis)).collect()
        };
        let ends = self
            .strides
            .get(&tensor)
            .is_some_and(|layout| layout.ends_at_lengths());
        let index = index_of(graph, axes);
        if !ends || launch::is_box(graph, tensor, &index) {
            return (axes.to_vec(), value);
        }
        let (new, mut pairs) = (transform::new_axes(graph, tensor), Vec::new());
        for (axis, at) in axes.iter().zip(index_of(graph, &new)) {
            let sizes: Vec<i64> = axis.iter().map(|&var| graph.extent(var)).collect();
            pairs.extend(axis.iter().copied().zip(graph.unflatten(at, &sizes)));
        }
        (new, graph.substitute(value, &pairs))
    }

    fn map(
        &mut self,
        tensor: TensorId,
        axes: &[Vec<Var>],
        value: Id,
        exact: bool,
        accumulate: bool,
    ) {
        let (axes, value) = self.in_a_box(tensor, axes, value);
        let (vars, is_wide) = (axes.concat(), pad::has_long_rows(&self.graph, value));
        let value = if is_wide {
            pad::padded(&mut self.graph, value, PADDED_USES)
        } else {
            value
        };
        let (value, partials) = split::long_reductions(&mut self.graph, &vars, value);
        if exact {
            self.exact.extend(&partials);
        }
        self.provide(&self.graph.tensors_read(&[value]));
        let mut roots = vec![value];
        roots.extend(axes.iter().map(|axis| self.graph.flatten_vars(axis)));
        let has_lengths = self.graph.tensor(tensor).has_lengths();
        let whole = || vec![(vars.clone(), Vec::new())];
        for (vars, pairs) in if has_lengths {
            whole()
        } else {
            pieces::of(&mut self.graph, &vars, value)
        } {
            let mut roots = roots.clone();
            flatten::substitute(&mut self.graph, &mut roots, &pairs);
            let sink = Sink::Store {
                tensor,
                index: &roots[1..],
                accumulate,
            };
            let stage = Stage::new(&mut self.graph, &self.strides, &vars, roots[0], sink, exact);
            self.push(Step::Map(stage, self.plan.places[&tensor]));
        }
    }
}
