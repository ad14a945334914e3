//! The values of a forward pass that could be saved, and what each costs to compute.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Item, Saved};
use crate::DType;
use crate::ir::{Graph, Id, Length, Node, ReduceOp, Source, TensorId, Type, Var, work};
use crate::transform::build::{
    VarLengths, as_index, convert, holding_dtype, mentioned, one_per_axis, set_lengths,
};
use crate::transform::chain::{Inner, Matrices};
use crate::transform::cost::{contraction_operands, instructions};
use crate::transform::differentiate::winner;
use crate::transform::narrow::Data;
use crate::transform::scope::scopes;

/// What moving a byte costs, in instructions.
pub(super) const BYTE: f64 = 10.0;
/// What a multiply-add of a matrix product costs.
const ON_TENSOR_CORES: f64 = 0.2;
const IN_TILES: f64 = 1.5;
/// What a sort costs for each key.
const SORTING: f64 = 400.0;
/// A 16-bit product of so few terms is never saved, nor a function of it, so that a chain can hide it.
const QUICKLY_RECOMPUTED: i64 = 128;

/// A value that takes work to compute again.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub item: Item,
    /// In instructions.
    pub work: f64,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// With the type of its data, if it may be rounded to that.
    Product(Option<DType>),
    /// Any other reduction.
    Statistic,
    /// The place of the term that an extremum takes.
    Place,
    /// A tensor that a product reads, which the forward pass stores in any case.
    Factor,
}

/// The axes of a tensor that would hold a node.
#[derive(Clone)]
struct Axes {
    vars: Vec<Var>,
    lengths: Vec<Vec<Length>>,
}

#[derive(Default)]
pub(super) struct Values {
    /// Each after those that it is made of.
    pub candidates: Vec<Candidate>,
    nodes: FxHashMap<Id, Axes>,
    tensors: FxHashSet<TensorId>,
}

impl Values {
    pub fn of(graph: &mut Graph, outputs: &[TensorId], hidden: Option<i64>) -> Values {
        let (mut values, mut data) = (Values::default(), Data::default());
        // The work of the sorts from which a tensor of integers follows.
        let mut sorted: FxHashMap<TensorId, f64> = FxHashMap::default();
        for tensor in work::while_allowed(graph.dependency_order(outputs)) {
            if graph.tensor(tensor).elements() == 0 {
                continue;
            }
            match graph.tensor(tensor).source.clone() {
                Source::Map { axes, value } => {
                    values.add_map(graph, &mut data, tensor, &axes.concat(), value);
                    let behind = graph
                        .producers(tensor)
                        .iter()
                        .filter_map(|read| sorted.get(read))
                        .copied()
                        .reduce(f64::max);
                    if let (Some(work), Type::Int) = (behind, graph.ty(value)) {
                        sorted.insert(tensor, work);
                        let (item, kind) = (Item::Tensor(tensor), Kind::Statistic);
                        values.candidates.push(Candidate { item, work, kind });
                    }
                }
                Source::SortOrder { keys, .. } => {
                    let earlier = sorted.get(&keys).copied().unwrap_or(0.0);
                    sorted.insert(
                        tensor,
                        earlier + SORTING * graph.tensor(keys).elements() as f64,
                    );
                    continue;
                }
                Source::Scatter { over, value, .. } => values.candidates.push(Candidate {
                    item: Item::Tensor(tensor),
                    work: work_of(graph, &over, &[value], None),
                    kind: Kind::Statistic,
                }),
                _ => continue,
            }
            values.tensors.insert(tensor);
        }
        let is_hidden = |graph: &Graph, inner: Inner| {
            inner.is_narrow(graph) && inner.len(graph) <= QUICKLY_RECOMPUTED
                || hidden.is_some_and(|least| graph.points(graph.free_vars(inner.sum)) >= least)
        };
        let matrices = Matrices::of(graph, outputs, &is_hidden);
        values.candidates.retain(|candidate| match candidate.item {
            Item::Tensor(tensor) => !matrices.contains(tensor),
            Item::Node(id) => !matrices.is_element(graph, id),
        });
        values
    }

    fn add_map(
        &mut self,
        graph: &mut Graph,
        data: &mut Data,
        tensor: TensorId,
        outer: &[Var],
        value: Id,
    ) {
        let (scopes, known) = (scopes(graph, &[value]), VarLengths::of(graph, tensor));
        for id in graph.reachable(&[value]) {
            let mut around = outer.to_vec();
            for &(var, count) in &scopes[&id].loops {
                if graph.is_known_at_launch(count) && !around.contains(&var) {
                    around.push(var);
                }
            }
            let vars = mentioned(graph, &around, &[id]);
            let is_indexed = vars.len() == graph.free_vars(id).len();
            let is_never_empty = |part: &Length| graph.range(part.value).low > 0;
            let lengths = (known.axes(graph, &vars))
                .filter(|axes| is_indexed && axes.iter().flatten().all(is_never_empty));
            if let Some(lengths) = lengths {
                self.add_node(graph, data, id, Axes { vars, lengths });
            }
        }
    }

    fn add_node(&mut self, graph: &mut Graph, data: &mut Data, id: Id, axes: Axes) {
        if self.nodes.insert(id, axes.clone()).is_some() {
            return;
        }
        let Some(fold) = graph.as_fold(id).cloned() else {
            return;
        };
        let (factors, element) = (
            contraction_operands(graph, id, &axes.vars),
            data.element_of_sum(graph, id),
        );
        let mut points = axes.vars.clone();
        points.extend(fold.vars());
        let each = element
            .map(|_| ON_TENSOR_CORES)
            .or(factors.map(|_| IN_TILES));
        let work = work_of(graph, &points, &fold.body, each);
        for read in graph.tensors_read(factors.as_ref().map_or(&[], |both| both)) {
            if self.tensors.contains(&read)
                && element.is_none_or(|to| graph.tensor(read).dtype == to)
            {
                // Computing it again takes a write, and a read of at least as much.
                let work = 2.0 * BYTE * graph.tensor(read).bytes() as f64;
                let (item, kind) = (Item::Tensor(read), Kind::Factor);
                self.candidates.push(Candidate { item, work, kind });
            }
        }
        let kind = match factors.is_some() || element.is_some() {
            true => Kind::Product(element),
            false => Kind::Statistic,
        };
        let item = Item::Node(id);
        self.candidates.push(Candidate { item, work, kind });
        if graph.ty(id) == Type::Real && fold.op().is_some_and(|op| op != ReduceOp::Sum) {
            let place = winner(graph, &fold);
            self.nodes.insert(place, axes);
            let (item, kind) = (Item::Node(place), Kind::Place);
            self.candidates.push(Candidate { item, work, kind });
        }
    }

    /// How many elements it has, if it is a value of the forward pass that a tensor can hold.
    pub fn elements(&self, graph: &Graph, item: Item) -> Option<i64> {
        match item {
            Item::Node(id) => Some(graph.points(&self.nodes.get(&id)?.vars)),
            Item::Tensor(id) => (self.tensors.contains(&id)).then(|| graph.tensor(id).elements()),
        }
    }

    /// The item in a new map.
    pub fn stored(&self, graph: &mut Graph, item: Item, dtype: DType) -> Saved {
        let (tensor, index) = match item {
            Item::Tensor(tensor) => (convert(graph, tensor, dtype), Vec::new()),
            Item::Node(id) => {
                let Axes { vars, lengths } = &self.nodes[&id];
                let map = graph.new_map("saved", dtype, one_per_axis(vars), id);
                set_lengths(graph, map, lengths);
                (map, as_index(graph, vars))
            }
        };
        Saved {
            tensor,
            item,
            index,
        }
    }
}

/// A type that holds the item exactly, and that every adapter's framework has.
pub(super) fn exact_dtype(graph: &Graph, item: Item) -> DType {
    let dtype = match item {
        Item::Tensor(tensor) => graph.tensor(tensor).dtype,
        Item::Node(id) => match *graph.node(id) {
            Node::Load(tensor, _) => graph.tensor(tensor).dtype,
            Node::Round(dtype, _) => dtype,
            _ => holding_dtype(graph, id),
        },
    };
    // Every framework has tensors of these.
    match dtype {
        DType::I8 | DType::U16 => DType::I32,
        DType::Bool => DType::U8,
        DType::F8E4M3 | DType::F8E5M2 => DType::F16,
        _ => dtype,
    }
}

/// The cost of `body` at every point. Half of its reads count, as a gradient makes many in any case.
fn work_of(graph: &Graph, points: &[Var], body: &[Id], each: Option<f64>) -> f64 {
    // Neighbouring points share much of their work.
    let each = each.unwrap_or_else(|| 1.0 + instructions(graph, &graph.reachable(body)) / 2.0);
    let read = graph.tensors_read(body).into_iter();
    let bytes: f64 = read.map(|id| graph.tensor(id).bytes() as f64).sum();
    each * graph.points(points) as f64 + BYTE * bytes / 2.0
}
