//! The work of one kernel, before it is scheduled.

use crate::ir::{Check, Fold, Graph, Id, Source, TensorId, Var};

/// The fewest terms for which a team shares out a reduction.
pub const SHORTEST_SHARED: i64 = 8;
/// The fewest terms of a piece of a row whose sum some neighbouring lanes take together.
pub const SHORTEST_PIECE: i64 = 32;

#[derive(Clone, Debug)]
pub enum Destination {
    Element(TensorId, Vec<Id>),
    /// The value is the report of the program's check at this position, which may have a bound.
    Fault(usize, Option<Id>),
}

/// One result of a kernel.
#[derive(Clone, Debug)]
pub struct Sink {
    pub destination: Destination,
    pub value: Id,
    /// Nothing is stored where this fails.
    pub guard: Id,
    /// Variables beyond the group's rows, which the row's team shares out.
    pub within: Vec<Var>,
}

#[derive(Clone, Debug)]
pub struct Group {
    /// The variables that are independent of each other. None has extent 1.
    pub rows: Vec<Var>,
    /// A variable that each team steps through, so that sums over it stay in registers.
    pub serial: Option<Var>,
    /// Whether a team of threads works on each row, and not one thread.
    pub by_teams: bool,
    pub sinks: Vec<Sink>,
    /// Stages that are computed here and never stored.
    pub on_chip: Vec<TensorId>,
}

impl Sink {
    pub fn tensor(&self) -> Option<TensorId> {
        match self.destination {
            Destination::Element(tensor, _) => Some(tensor),
            Destination::Fault(..) => None,
        }
    }

    pub fn index(&self) -> &[Id] {
        match &self.destination {
            Destination::Element(_, index) => index,
            Destination::Fault(..) => &[],
        }
    }

    /// The fold, if each of the sink's elements within a row is that of a piece of the row.
    pub fn as_pieces<'a>(&self, graph: &'a Graph) -> Option<&'a Fold> {
        let fold = graph
            .as_fold(self.value)
            .filter(|fold| fold.op().is_some() && fold.over.len() == 1)?;
        let terms = fixed_terms(graph, fold)?;
        let is_steady = graph
            .free_vars(self.value)
            .iter()
            .all(|var| !self.within.contains(var));
        (terms >= SHORTEST_PIECE && terms.count_ones() == 1 && !is_steady).then_some(fold)
    }

    /// Applies `change` to each of the sink's expressions.
    pub fn map(&mut self, mut change: impl FnMut(Id) -> Id) {
        if let Destination::Element(_, index) = &mut self.destination {
            index.iter_mut().for_each(|at| *at = change(*at));
        }
        self.value = change(self.value);
        self.guard = change(self.guard);
    }
}

impl Group {
    pub const EMPTY: Group = Group {
        rows: Vec::new(),
        serial: None,
        by_teams: false,
        sinks: Vec::new(),
        on_chip: Vec::new(),
    };

    fn plain(graph: &mut Graph, mut rows: Vec<Var>, destination: Destination, value: Id) -> Group {
        rows.retain(|&var| graph.extent(var) != 1);
        let sink = Sink {
            destination,
            value,
            guard: graph.bool(true),
            within: Vec::new(),
        };
        Group {
            rows,
            sinks: vec![sink],
            ..Group::EMPTY
        }
    }

    /// The group that computes one map; `None` for any other tensor.
    pub fn of_map(graph: &mut Graph, tensor: TensorId) -> Option<Group> {
        let Source::Map { axes, value } = graph.tensor(tensor).source.clone() else {
            return None;
        };
        let index = axes.iter().map(|axis| graph.flatten_vars(axis)).collect();
        let destination = Destination::Element(tensor, index);
        Some(Group::plain(graph, axes.concat(), destination, value))
    }

    /// The group that fills a tensor of integers with zeros, before a kernel that updates it.
    pub fn clearing(graph: &mut Graph, tensor: TensorId) -> Group {
        let shape = graph.tensor(tensor).shape.clone();
        let vars = Vec::from_iter(shape.into_iter().map(|size| graph.new_var(size)));
        let (index, zero) = (
            vars.iter().map(|&var| graph.var(var)).collect(),
            graph.int(0),
        );
        Group::plain(graph, vars, Destination::Element(tensor, index), zero)
    }

    pub fn of_check(graph: &mut Graph, position: usize, check: &Check) -> Group {
        let rows = graph.free_vars(check.bad).to_vec();
        Group::plain(
            graph,
            rows,
            Destination::Fault(position, check.bound),
            check.bad,
        )
    }

    pub fn values(&self) -> Vec<Id> {
        self.sinks.iter().map(|sink| sink.value).collect()
    }

    pub fn reads(&self, graph: &Graph) -> Vec<TensorId> {
        graph.tensors_read(&self.values())
    }

    pub fn writes(&self) -> Vec<TensorId> {
        self.sinks.iter().filter_map(Sink::tensor).collect()
    }

    /// Whether it changes the call's inputs.
    pub fn is_in_place(&self, graph: &Graph) -> bool {
        let is_input = |tensor| matches!(graph.tensor(tensor).source, Source::Input(_));
        self.sinks.iter().filter_map(Sink::tensor).any(is_input)
    }

    /// Whether `id` is a component of a fold that a row's team shares out.
    pub fn shares(&self, graph: &Graph, id: Id) -> bool {
        let per_row = |var: &Var| self.rows.contains(var) || self.serial == Some(*var);
        graph.as_fold(id).is_some_and(|fold| {
            self.by_teams
                && fold.commutes()
                && graph.free_vars(id).iter().all(per_row)
                && fold.over.iter().all(|&(var, _)| self.serial != Some(var))
                && fixed_terms(graph, fold).is_some_and(|terms| terms >= SHORTEST_SHARED)
        })
    }

    /// The tensors that hold just the result of a plain reduction which the team shares.
    pub fn shared_results(&self, graph: &Graph) -> Vec<TensorId> {
        let is_plain =
            |sink: &&Sink| self.shares(graph, sink.value) && graph.as_reduce(sink.value).is_some();
        self.sinks
            .iter()
            .filter(is_plain)
            .filter_map(Sink::tensor)
            .collect()
    }
}

/// The number of terms, if the fold runs over the whole extent of each variable.
pub fn fixed_terms(graph: &Graph, fold: &Fold) -> Option<i64> {
    let whole = |&(var, count): &(Var, Id)| graph.as_int(count) == Some(graph.extent(var));
    let fixed = fold.over.iter().all(whole);
    fixed.then(|| graph.points(&fold.vars()))
}
