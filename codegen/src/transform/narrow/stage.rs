//! A tensor for a computed factor.

use crate::DType;
use crate::ir::{Graph, Id, Interval, Length, Node, RealOp, Source, TensorId, Var};
use crate::transform::build::{
    VarLengths, as_index, mentions_only, new_vars, one_per_axis, replaced, set_lengths,
};
use crate::transform::lengths::assuming;

/// The factor is the element at `index` of a map of `value` over `vars`.
pub(super) struct Stage {
    vars: Vec<Var>,
    value: Id,
    index: Vec<Id>,
    lengths: Vec<Vec<Length>>,
    /// The tensor whose axes these are.
    model: Option<TensorId>,
}

impl Stage {
    /// With one axis for each variable.
    pub fn dense(graph: &mut Graph, value: Id, lengths: &VarLengths) -> Option<Stage> {
        let vars = graph.free_vars(value).to_vec();
        Some(Stage {
            index: as_index(graph, &vars),
            lengths: lengths.axes(graph, &vars)?,
            model: None,
            vars,
            value,
        })
    }

    /// With the axes of the largest tensor that the factor reads, if it varies with the position in
    /// that alone. Windows that overlap then share their elements, and so do products that walk the
    /// factor in different ways. The factor is used only where `guard` holds.
    pub fn like_its_read(graph: &mut Graph, value: Id, guard: Id) -> Option<Stage> {
        let free = graph.free_vars(value).to_vec();
        let reads = graph.reachable(&[value]).into_iter();
        let reads = reads.filter_map(|id| match graph.node(id) {
            Node::Load(tensor, index) if graph.free_vars(id) == free => Some((id, *tensor, index)),
            _ => None,
        });
        let (read, model, index) = reads.max_by_key(|read| graph.tensor(read.1).elements())?;
        let (mut index, tensor) = (index.to_vec(), graph.tensor(model).clone());

        let inside = graph.in_bounds(model, &index);
        let inside = graph.given(inside, guard);
        let pads_alike = graph.as_bool(inside) == Some(true) || vanishes_with(graph, value, read);
        let spans = index.iter().zip(&tensor.shape).map(|(&at, &size)| {
            let Interval { low, high } = graph.range(at);
            match pads_alike {
                true => Some((0, size)),
                false if tensor.has_lengths() => None,
                false => Some((low, high.checked_sub(low)?.checked_add(1)?)),
            }
        });
        let (starts, sizes): (Vec<i64>, Vec<i64>) = spans.collect::<Option<_>>()?;
        let vars = new_vars(graph, &sizes);
        let mut places = as_index(graph, &vars);
        for (place, &start) in places.iter_mut().zip(&starts) {
            *place = graph.offset(*place, start);
        }
        let moved = index.iter().copied().zip(places).rev();
        let moved = moved.filter(|&(at, _)| !graph.free_vars(at).is_empty());
        let moved = moved.collect();
        let function = replaced(graph, &[value], &moved)[0];
        // Of a tensor that is read in part, the part is smaller.
        let is_compact = graph.points(&vars) <= graph.points(&free) || read == value;
        if !mentions_only(graph, function, &vars) || !is_compact {
            return None;
        }
        for (at, &start) in index.iter_mut().zip(&starts) {
            *at = graph.offset(*at, start.checked_neg()?);
        }
        Some(Stage {
            vars,
            value: function,
            index,
            lengths: tensor.lengths,
            model: Some(model),
        })
    }

    pub fn elements(&self, graph: &Graph) -> i64 {
        graph.points(&self.vars)
    }

    /// The factor, as a read of a new tensor. An input reads as zero beyond its lengths, and
    /// `is_unguarded` says that the product may have come to rely on that.
    pub fn stored(self, graph: &mut Graph, element: DType, is_unguarded: bool) -> Id {
        let name = match *graph.node(self.value) {
            Node::Load(tensor, _) => graph.tensor(tensor).name.clone(),
            _ => "factor".to_owned(),
        };
        let map = graph.new_map(name, element, one_per_axis(&self.vars), self.value);
        set_lengths(graph, map, &self.lengths);
        let read = graph.load(map, &self.index);
        let is_input = |model| matches!(graph.tensor(model).source, Source::Input(_));
        if !is_unguarded || !self.model.is_some_and(is_input) {
            return read;
        }
        let exists = graph.within_lengths(map, &self.index, 1);
        graph.guarded(exists, read)
    }
}

/// The factor with the guards of its reads added to its own, where it is zero without them.
pub(super) fn with_padding_outside(graph: &mut Graph, mut guard: Id, mut value: Id) -> (Id, Id) {
    for id in graph.reachable(&[value]) {
        let (inside, read) = graph.as_guarded(id);
        if read != id
            && matches!(graph.node(read), Node::Load(..))
            && graph.is_known_at_launch(inside)
            && graph.free_vars(id) == graph.free_vars(value)
            && vanishes_with(graph, value, id)
        {
            guard = graph.and(guard, inside);
            value = assuming(graph, value, inside);
        }
    }
    (guard, value)
}

/// Whether `value` is zero where `read` is, given that its other factors are finite.
fn vanishes_with(graph: &mut Graph, value: Id, read: Id) -> bool {
    let of_zero = graph.rewrite(&[value], |graph, id| match *graph.node(id) {
        _ if id == read => graph.zero(graph.ty(read)),
        Node::RealOp(RealOp::Mul, a, b) if graph.is_zero(a) || graph.is_zero(b) => graph.real(0.0),
        _ => id,
    })[0];
    graph.as_real(of_zero) == Some(0.0)
}
