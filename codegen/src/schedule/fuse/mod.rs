//! Deciding which stages share a kernel, and which reductions need two.

mod centred;
mod columns;
mod cut;
mod digits;
mod finish;
mod merge;
mod on_chip;
mod recompute;
mod shape;
mod split;
mod statistics;
mod tables;
mod walk;

use rustc_hash::{FxHashMap, FxHashSet};

pub use on_chip::is_long;
pub use shape::{is_taken_whole, is_tap};
pub use walk::along_walk;

use crate::ir::{Graph, Id, Node, Program, Source, TensorId, Var, gcd};
use crate::schedule::access::Access;
use crate::schedule::group::Group;
use crate::schedule::{Layout, Memory};
use crate::target::Target;
use columns::Stepping;

/// What one launch, or one fixed series of launches, computes.
#[derive(Clone, Debug)]
pub enum Work {
    Group(Group),
    /// Tensors with launches of their own: a sort, a scan, or the results of a matrix product.
    Whole(Vec<TensorId>),
}

impl Work {
    pub fn reads(&self, graph: &Graph) -> Vec<TensorId> {
        match self {
            Work::Group(group) => group.reads(graph),
            Work::Whole(tensors) => tensors.iter().flat_map(|&id| graph.producers(id)).collect(),
        }
    }

    pub fn writes(&self) -> Vec<TensorId> {
        match self {
            Work::Group(group) => group.writes(),
            Work::Whole(tensors) => tensors.clone(),
        }
    }
}

/// For each tensor that has launches of its own, all that those write.
pub type Special = FxHashMap<TensorId, Vec<TensorId>>;

/// What becomes of a row that is passed over several times, and is too long for a block's registers.
#[derive(Clone, Copy, PartialEq)]
pub enum LongRows {
    /// A cluster holds it, or the caches do.
    OnChip,
    /// Each pass is a kernel.
    InParts,
}

/// What has been decided about one map.
#[derive(Clone, Debug, Default)]
struct Decision {
    /// The variables that number its teams, if teams compute it.
    rows: Option<Vec<Var>>,
    stepping: Option<Stepping>,
    on_chip: Vec<TensorId>,
}

struct Fuser<'a> {
    program: &'a mut Program,
    memory: &'a mut Memory,
    target: Target,
    special: &'a Special,
    long_rows: LongRows,
    decisions: FxHashMap<TensorId, Decision>,
    ever_on_chip: FxHashSet<TensorId>,
    /// The maps that read each tensor.
    readers: FxHashMap<TensorId, Vec<TensorId>>,
    /// The variables for so many teams and steps.
    steppings: FxHashMap<[i64; 2], [Var; 2]>,
    statistics: Vec<TensorId>,
}

/// A map's definition.
#[derive(Clone)]
struct Stage {
    tensor: TensorId,
    axes: Vec<Vec<Var>>,
    /// Without those of extent 1.
    vars: Vec<Var>,
    value: Id,
}

/// The program's work, in an order in which it can run. `special` maps are left as they are.
pub fn fuse(
    program: &mut Program,
    memory: &mut Memory,
    target: Target,
    special: &Special,
    long_rows: LongRows,
) -> Vec<Work> {
    let mut fuser = Fuser {
        program,
        memory,
        target,
        special,
        long_rows,
        decisions: FxHashMap::default(),
        ever_on_chip: FxHashSet::default(),
        readers: FxHashMap::default(),
        steppings: FxHashMap::default(),
        statistics: Vec::new(),
    };
    fuser.for_each_stage(Fuser::split_digits);
    fuser.for_each_stage(Fuser::split_equal_pieces);
    fuser.for_each_stage(Fuser::tabulate_costly_constants);
    fuser.for_each_stage(Fuser::expose_reductions);
    fuser.for_each_stage(Fuser::follow_input_layout);
    fuser.note_readers();
    fuser.for_each_stage(Fuser::centre_parts);
    fuser.note_readers();
    fuser.for_each_stage(Fuser::keep_producers_on_chip);
    fuser.note_readers();
    fuser.for_each_stage(Fuser::sum_along_rows);
    fuser.for_each_stage(Fuser::store_statistics);
    fuser.for_each_stage(Fuser::split_if_long);
    fuser.finish_with_sums();
    fuser.merged_work()
}

impl Fuser<'_> {
    fn stage(&self, tensor: TensorId) -> Option<Stage> {
        let graph = &self.program.graph;
        let definition = graph.tensor(tensor);
        let Source::Map { axes, value } = &definition.source else {
            return None;
        };
        let mut vars = axes.concat();
        vars.retain(|&var| graph.extent(var) != 1);
        (definition.elements() > 0 && !self.special.contains_key(&tensor)).then(|| Stage {
            tensor,
            axes: axes.clone(),
            vars,
            value: *value,
        })
    }

    fn has_teams(&self, tensor: TensorId) -> bool {
        self.decisions
            .get(&tensor)
            .is_some_and(|decision| decision.rows.is_some())
    }

    fn is_stepping(&self, tensor: TensorId) -> bool {
        (self.decisions.get(&tensor)).is_some_and(|decision| decision.stepping.is_some())
    }

    /// Visits each live map after those that it reads.
    fn for_each_stage(&mut self, visit: fn(&mut Self, Stage)) {
        for tensor in self.program.live_tensors() {
            if let Some(stage) = self.stage(tensor) {
                visit(self, stage);
            }
        }
    }

    fn note_readers(&mut self) {
        self.readers.clear();
        self.for_each_stage(|fuser, stage| {
            for producer in fuser.program.graph.producers(stage.tensor) {
                fuser
                    .readers
                    .entry(producer)
                    .or_default()
                    .push(stage.tensor);
            }
        });
    }

    fn redefine(&mut self, stage: &mut Stage, value: Id) {
        stage.value = value;
        let axes = stage.axes.clone();
        (self.program.graph).redefine(stage.tensor, Source::Map { axes, value });
    }

    /// Splits a variable that conditions cut into a few equal pieces, as in a concatenation of
    /// halves. A thread can then take one element of each piece, and the conditions fold.
    fn split_equal_pieces(&mut self, mut stage: Stage) {
        let graph = &mut self.program.graph;
        let nodes = graph.reachable(&[stage.value]);
        let mut value = stage.value;
        for axis in &mut stage.axes {
            let [var] = axis[..] else { continue };
            let cuts = nodes.iter().filter_map(|&id| match *graph.node(id) {
                Node::AtLeast(x, bound) if *graph.node(x) == Node::Var(var) => Some(bound),
                _ => None,
            });
            let length = cuts.fold(graph.extent(var), gcd);
            let pieces = graph.extent(var) / length;
            if (2..=4).contains(&pieces) && length >= 8 {
                *axis = vec![graph.new_var(pieces), graph.new_var(length)];
                let at = graph.flatten_vars(axis);
                value = graph.substitute(value, &[(var, at)]);
            }
        }
        self.redefine(&mut stage, value);
    }

    /// Lays a temporary out as its largest input is, so that channels-last data stays so.
    fn follow_input_layout(&mut self, stage: Stage) {
        let graph = &self.program.graph;
        let loads = Access::loads(graph, self.memory, &[stage.value]);
        let Some(main) = loads.first() else { return };
        if (self.memory.layout(graph, main.tensor).strides).is_sorted_by(|a, b| a >= b) {
            return;
        }
        let order = main.order(graph, &stage.vars);
        let place = |axis: &usize| {
            order
                .iter()
                .rposition(|var| stage.axes[*axis].contains(var))
        };
        let mut axes: Vec<usize> = (0..stage.axes.len()).collect();
        axes.sort_by_key(place);
        let shape = &graph.tensor(stage.tensor).shape;
        let mut layout = Layout::contiguous(shape);
        let mut stride = 1_i64;
        for &axis in axes.iter().rev() {
            layout.strides[axis] = stride;
            stride = stride.saturating_mul(shape[axis]);
        }
        self.memory.lay_out(stage.tensor, layout);
    }
}
