//! The maps that share a product's kernel.
//!
//! A *twin* is a second product with one factor in common. A *follower* is a map of the results,
//! element by element. A *rider* sums one factor over the same terms, as a bias's gradient does.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::address::Address;
use super::phases::Product;
use crate::ir::{Graph, Id, Node, Program, ReduceOp, Source, Substitution, TensorId, Var};
use crate::schedule::Memory;
use crate::schedule::group::fixed_terms;
use crate::transform::contraction::{self, Phase};
use crate::transform::instructions;
use crate::transform::lengths::assuming;

/// In instructions. An epilogue that works in registers is compiled once for each of a thread's sums.
const LARGEST_EPILOGUE: f64 = 100.0;
/// Each takes a share of the buffers that results leave through.
const MOST_MEMBERS: usize = 6;

/// A tensor that a product's kernel writes.
#[derive(Clone, Debug)]
pub struct Outlet {
    pub tensor: TensorId,
    pub index: Vec<Id>,
    /// Of the product's variables and sums.
    pub value: Id,
}

#[derive(Clone, Copy, Debug)]
pub struct Twin {
    /// Which of the product's factors it has another of.
    pub side: usize,
    pub factor: Id,
    pub sum: Id,
}

#[derive(Clone, Debug)]
pub struct Company {
    pub sum: Id,
    pub twin: Option<Twin>,
    /// Those members that are read elsewhere.
    pub outlets: Vec<Outlet>,
    pub members: Vec<TensorId>,
}

impl Company {
    pub fn alone(product: &Product) -> Company {
        Company {
            sum: product.sum,
            twin: None,
            outlets: vec![Outlet {
                tensor: product.tensor,
                index: product.index.clone(),
                value: product.value,
            }],
            members: vec![product.tensor],
        }
    }

    /// How many factors stand on one side of the product.
    pub fn parts(&self, side: usize) -> i64 {
        1 + i64::from(self.twin.is_some_and(|twin| twin.side == side))
    }

    pub fn sums(&self) -> Vec<Id> {
        let twin = self.twin.map(|twin| twin.sum);
        [self.sum].into_iter().chain(twin).collect()
    }

    /// The outlet's value, given each of [`Company::sums`].
    pub fn value(&self, graph: &mut Graph, outlet: &Outlet, totals: &[Id]) -> Id {
        let sums = self.sums();
        let total = |id: Id| sums.iter().position(|&sum| sum == id).map(|at| totals[at]);
        graph.rewrite(&[outlet.value], |_, id| total(id).unwrap_or(id))[0]
    }

    pub fn has_short_epilogue(&self, graph: &Graph) -> bool {
        instructions(graph, &self.epilogue(graph)) <= LARGEST_EPILOGUE
    }

    /// The nodes of the epilogue.
    pub fn epilogue(&self, graph: &Graph) -> Vec<Id> {
        graph.reachable(&Vec::from_iter(self.outlets.iter().map(|each| each.value)))
    }
}

/// A map that holds the sum of one factor.
pub struct Rider {
    pub tensor: TensorId,
    pub side: usize,
    pub sum: Id,
    /// The map's own variable for each of the product's.
    pub vars: Vec<(Var, Id)>,
}

/// Who reads whom, with the members of each kernel so far counted as one.
pub struct Neighbours {
    order: Vec<TensorId>,
    /// By their places in `order`.
    readers: FxHashMap<TensorId, Vec<usize>>,
    producers: FxHashMap<TensorId, Vec<TensorId>>,
    /// Outputs, and what checks read.
    kept: FxHashSet<TensorId>,
    taken: FxHashSet<TensorId>,
}

impl Neighbours {
    pub fn new(program: &Program) -> Neighbours {
        let (graph, order) = (&program.graph, program.live_tensors());
        let producers = FxHashMap::from_iter(order.iter().map(|&id| (id, graph.producers(id))));
        let mut readers: FxHashMap<TensorId, Vec<usize>> = FxHashMap::default();
        for (place, tensor) in order.iter().enumerate() {
            for &read in &producers[tensor] {
                readers.entry(read).or_default().push(place);
            }
        }
        let checked = Vec::from_iter(program.checks.iter().map(|check| check.bad));
        let kept = [graph.tensors_read(&checked), program.outputs.clone()].concat();
        Neighbours {
            order,
            readers,
            producers,
            kept: kept.into_iter().collect(),
            taken: FxHashSet::default(),
        }
    }

    pub fn order(&self) -> Vec<TensorId> {
        self.order.clone()
    }

    pub fn is_taken(&self, tensor: TensorId) -> bool {
        self.taken.contains(&tensor)
    }

    /// Notes that one kernel computes `members`, and goes some way towards `riders`.
    pub fn take(&mut self, members: &[TensorId], riders: &[TensorId]) {
        let inputs = self.inputs(members);
        for &tensor in members.iter().chain(riders) {
            let own = self.producers.entry(tensor).or_default();
            own.extend(&inputs);
            self.taken.insert(tensor);
        }
    }

    /// What the maps read, apart from each other.
    pub fn inputs(&self, maps: &[TensorId]) -> Vec<TensorId> {
        let read = maps.iter().flat_map(|map| &self.producers[map]).copied();
        let outside = read.filter(|tensor| !maps.contains(tensor));
        BTreeSet::from_iter(outside).into_iter().collect()
    }

    /// Whether one kernel can compute all the maps: nothing else lies between two of them.
    fn are_adjacent(&self, maps: &[TensorId]) -> bool {
        let (mut pending, mut seen) = (self.inputs(maps), FxHashSet::default());
        while let Some(tensor) = pending.pop() {
            if maps.contains(&tensor) {
                return false;
            } else if seen.insert(tensor) {
                pending.extend(&self.producers[&tensor]);
            }
        }
        true
    }

    /// Whether no kernel has the map, and the company does not need it first.
    fn is_free(&self, tensor: TensorId, company: &Company) -> bool {
        let needs =
            |&member: &TensorId| member == tensor || self.producers[&member].contains(&tensor);
        !self.is_taken(tensor) && !company.members.iter().any(needs)
    }

    fn readers_of(&self, tensors: &[TensorId]) -> BTreeSet<usize> {
        let lists = tensors.iter().filter_map(|read| self.readers.get(read));
        lists.flatten().copied().collect()
    }

    /// Makes the product stand for the first outlet of its company.
    pub fn gather(
        &self,
        graph: &mut Graph,
        memory: &Memory,
        product: &mut Product,
        wants_twin: bool,
    ) -> Company {
        let mut company = Company::alone(product);
        let wants_twin = wants_twin && product.exact_term.is_none();
        let mut near = graph.tensors_read(&product.factors);
        near.retain(|_| wants_twin);
        let mut pending = self.readers_of(&[near, vec![product.tensor]].concat());
        while let Some(tensor) = pending.pop_first().map(|place| self.order[place])
            && company.members.len() < MOST_MEMBERS
        {
            if self.is_free(tensor, &company)
                && lies_alike(graph, memory, [product.tensor, tensor])
                && let Some(larger) = admit(graph, memory, product, &company, tensor)
                && (wants_twin || larger.twin.is_none())
                && larger.has_short_epilogue(graph)
                && self.are_adjacent(&larger.members)
            {
                company = larger;
                pending.extend(self.readers_of(&[tensor]));
            }
        }
        let is_outside = |&place: &usize| !company.members.contains(&self.order[place]);
        company.outlets.retain(|each| {
            self.kept.contains(&each.tensor)
                || self.readers_of(&[each.tensor]).iter().any(is_outside)
        });
        (product.tensor, product.value) = (company.outlets[0].tensor, company.outlets[0].value);
        company
    }

    /// A map that sums the factor on one of `sides`, and that the company need not wait for.
    pub fn rider(
        &self,
        graph: &mut Graph,
        product: &Product,
        company: &Company,
        sides: &[usize],
    ) -> Option<Rider> {
        sides.iter().find_map(|&side| {
            let near = self.readers_of(&graph.tensors_read(&[product.factors[side]]));
            let mut maps = near.into_iter().map(|place| self.order[place]);
            maps.find_map(|tensor| {
                let both = [&company.members[..], &[tensor]].concat();
                let rider = as_rider(graph, product, side, tensor)?;
                (self.is_free(tensor, company) && self.are_adjacent(&both)).then_some(rider)
            })
        })
    }
}

/// Whether both are reals of one shape, in which the same axis runs fastest.
fn lies_alike(graph: &Graph, memory: &Memory, tensors: [TensorId; 2]) -> bool {
    let [first, second] = tensors.map(|id| {
        let (tensor, strides) = (graph.tensor(id), memory.layout(graph, id).strides);
        let long = (0..strides.len()).filter(|&axis| tensor.shape[axis] > 1);
        let fastest = long.min_by_key(|&axis| strides[axis]);
        (&tensor.shape, &tensor.lengths, fastest)
    });
    first == second && tensors.iter().all(|&id| graph.tensor(id).dtype.is_float())
}

/// The company with `tensor` in it, as a follower or a twin.
fn admit(
    graph: &mut Graph,
    memory: &Memory,
    product: &Product,
    company: &Company,
    tensor: TensorId,
) -> Option<Company> {
    let Source::Map { axes, value } = graph.tensor(tensor).source.clone() else {
        return None;
    };
    let mut larger = company.clone();
    let nodes = graph.reachable(&[value]);
    let (pairs, own_index, value) = if nodes.iter().any(|&id| graph.as_fold(id).is_some()) {
        let phases = contraction::find(graph, tensor).filter(|_| company.twin.is_none())?;
        let [phase] = <[Phase; 1]>::try_from(phases.phases).ok()?;
        let (twin, pairs) = as_twin(graph, memory, product, &phase)?;
        let read = graph.tensors_read(&[twin.factor]);
        larger.twin = Some(twin).filter(|_| !company.members.contains(&read[0]));
        larger.twin?;
        (pairs, phase.index, phase.value)
    } else {
        let read = graph.tensors_read(&[value]);
        read.iter().find(|id| company.members.contains(id))?;
        let mut pairs = Vec::new();
        for (axis, &at) in axes.iter().zip(&product.index) {
            let sizes = Vec::from_iter(axis.iter().map(|&var| graph.extent(var)));
            pairs.extend(axis.iter().copied().zip(graph.unflatten(at, &sizes)));
        }
        let index = axes.iter().map(|axis| graph.flatten_vars(axis)).collect();
        (pairs, index, value)
    };
    let mut onto_product = Substitution::new(pairs);
    let own_index = Vec::from_iter(own_index.iter().map(|&at| onto_product.apply(graph, at)));
    let value = onto_product.apply(graph, value);
    let mut is_elementwise = own_index == product.index;
    let value = graph.rewrite(&[value], |graph, id| {
        let Node::Load(read, index) = graph.node(id) else {
            return id;
        };
        let Some(member) = company.outlets.iter().find(|each| each.tensor == *read) else {
            return id;
        };
        is_elementwise &= **index == *own_index;
        graph.stored(graph.tensor(member.tensor).dtype, member.value)
    })[0];
    larger.members.push(tensor);
    larger.outlets.push(Outlet {
        tensor,
        index: own_index,
        value,
    });
    is_elementwise.then_some(larger)
}

/// The phase in the product's variables, if it differs only in where one factor lies.
fn as_twin(
    graph: &mut Graph,
    memory: &Memory,
    product: &Product,
    phase: &Phase,
) -> Option<(Twin, Vec<(Var, Id)>)> {
    let own = [&phase.batch, &phase.rows, &phase.columns, &phase.summed];
    let [rows, columns] = &product.outer;
    let theirs = [&product.batch, rows, columns, &product.summed];
    let extents = |vars: &Vec<Var>| Vec::from_iter(vars.iter().map(|&var| graph.extent(var)));
    let is_like = phase.exact.is_none() && graph.ty(phase.sum) == graph.ty(product.sum);
    if !is_like || own.map(extents) != theirs.map(extents) {
        return None;
    }
    let values = theirs.into_iter().flatten().map(|&var| graph.var(var));
    let pairs = Vec::from_iter(own.into_iter().flatten().copied().zip(values));
    let count = phase.count.map(|id| graph.substitute(id, &pairs));
    (count == product.taps.map(|taps| taps.0)).then_some(())?;
    let is_counted = product.is_counted(graph);
    let factors = [phase.left, phase.right].map(|id| {
        let id = graph.substitute(id, &pairs);
        assuming(graph, id, is_counted)
    });
    let side = (0..2).find(|&side| factors[1 - side] == product.factors[1 - side])?;
    let reads = [product.factors[side], factors[side]].map(|id| Address::of(graph, memory, id));
    let [first, second] = reads;
    let are_alike = first?.is_like(graph, memory, &second?);
    let twin = Twin {
        side,
        factor: factors[side],
        sum: phase.sum,
    };
    are_alike.then_some((twin, pairs))
}

fn as_rider(graph: &mut Graph, product: &Product, side: usize, tensor: TensorId) -> Option<Rider> {
    let Source::Map { value, .. } = graph.tensor(tensor).source else {
        return None;
    };
    product.taps.is_none().then_some(())?;
    let mut folds = graph.reachable(&[value]);
    folds.retain(|&id| graph.as_fold(id).is_some());
    let [sum] = folds[..] else { return None };
    fixed_terms(graph, graph.as_fold(sum)?)?;
    let reduce = graph
        .as_reduce(sum)
        .filter(|each| each.op == ReduceOp::Sum)?;
    let reads = [product.factors[side], reduce.body].map(|term| graph.as_guarded(term).1);
    let [Node::Load(_, theirs), Node::Load(_, own)] = reads.map(|id| graph.node(id).clone()) else {
        return None;
    };
    let (mut vars, mut summed) = (Vec::new(), Vec::new());
    for (&theirs, &own) in theirs.iter().zip(&own) {
        if let (&Node::Var(from), &Node::Var(to)) = (graph.node(theirs), graph.node(own)) {
            let is_summed = product.summed.contains(&from);
            (graph.extent(from) == graph.extent(to) && is_summed == reduce.vars().contains(&to))
                .then_some(())?;
            summed.extend(is_summed.then_some(to));
            vars.push((from, own));
        }
    }
    let all = [&product.batch[..], &product.outer[side], &product.summed].concat();
    let distinct = BTreeSet::from_iter(vars.iter().map(|&(_, own)| own));
    let is_renamed = all.iter().all(|var| vars.iter().any(|pair| pair.0 == *var))
        && distinct.len() == all.len()
        && summed.len() == reduce.over.len();
    (is_renamed && graph.substitute(product.factors[side], &vars) == reduce.body).then_some(Rider {
        tensor,
        side,
        sum,
        vars,
    })
}
