//! The facts about a group from which its candidate schedules are made.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Id, Node, TensorId, Type, Var};
use crate::schedule::Memory;
use crate::schedule::access::{Access, period};
use crate::schedule::cost::instructions;
use crate::schedule::form::LONGEST_UNROLLED;
use crate::schedule::fuse::is_tap;
use crate::schedule::group::{Group, Sink};
use crate::target::{SECTOR_BYTES, VECTOR_BYTES};

/// A loop longer than this is not unrolled whole.
pub const UNROLL: i64 = 128;
/// What a loop of unknown length is taken to do.
const TYPICAL_TRIPS: i64 = 8;

pub struct Pattern<'a> {
    pub graph: &'a Graph,
    pub group: &'a Group,
    /// Those from the largest tensors first.
    pub loads: Vec<Access>,
    /// The loads that matter for speed: those from tensors near the largest in size.
    pub heavy: Vec<Access>,
    /// The largest result.
    pub store: Option<Access>,
    pub nodes: Vec<Id>,
    /// The least traffic.
    pub bytes: i64,
    /// About how many reads and writes there are in all.
    pub work: i64,
    /// About how many reads one point makes in straight-line code.
    pub unrolled_reads: i64,
    /// Elements of the narrowest heavy tensor in one vector.
    pub width: i64,
}

impl<'a> Pattern<'a> {
    pub fn new(graph: &'a Graph, memory: &Memory, group: &'a Group) -> Pattern<'a> {
        let nodes = graph.reachable(&group.values());
        let mut loads = Access::loads(graph, memory, &group.values());
        let store = |sink: &Sink| Some(Access::new(graph, memory, sink.tensor()?, sink.index()));
        let mut stores: Vec<Access> = group.sinks.iter().filter_map(store).collect();
        // Entries touch no more of their target than there are of them.
        let targets = Some(group.writes())
            .filter(|_| group.is_in_place(graph))
            .unwrap_or_default();
        for access in loads
            .iter_mut()
            .chain(&mut stores)
            .filter(|a| targets.contains(&a.tensor))
        {
            access.bytes = access.bytes.min(
                graph
                    .points(&group.rows)
                    .saturating_mul(access.element_bytes),
            );
        }
        let mut sizes = FxHashMap::<TensorId, i64>::default();
        for access in loads.iter().chain(&stores) {
            // A few reads of a large tensor move a sector each.
            let vars =
                FxHashSet::from_iter(access.index.iter().flat_map(|&at| graph.free_vars(at)));
            let most = vars.into_iter().fold(SECTOR_BYTES, |bytes, &var| {
                bytes.saturating_mul(graph.extent(var))
            });
            let size = sizes.entry(access.tensor).or_default();
            *size = size.saturating_add(most).min(access.bytes);
        }
        let is_read = |store: &&Access| {
            targets.contains(&store.tensor) && loads.iter().any(|load| load.tensor == store.tensor)
        };
        let twice = stores.iter().filter(is_read).map(|store| store.bytes);
        let bytes = sizes
            .into_values()
            .chain(twice)
            .fold(0, i64::saturating_add);
        let is_heavy = |load: &&Access| load.bytes >= loads[0].bytes / 16;
        let heavy: Vec<Access> = loads.iter().filter(is_heavy).cloned().collect();
        let large = heavy
            .iter()
            .chain(&stores)
            .filter(|a| a.bytes >= bytes / 64);
        let narrowest = large.map(|access| access.element_bytes).min().unwrap_or(4);

        let (mut loops, mut open_ended) = (Vec::new(), Vec::new());
        for &id in &nodes {
            if let Node::Fold(fold, _) = graph.node(id) {
                loops.extend(fold.vars());
                let open = fold
                    .over
                    .iter()
                    .filter(|(_, count)| graph.as_int(*count).is_none());
                open_ended.extend(open.map(|&(var, _)| var));
            }
        }
        let evaluations = |load: &Access| {
            let mut vars: Vec<Var> = load
                .index
                .iter()
                .flat_map(|&at| graph.free_vars(at))
                .copied()
                .collect();
            vars.sort_unstable();
            vars.dedup();
            vars.retain(|var| !group.rows.contains(var));
            let trips = |var: &Var| match graph.extent(*var) {
                extent if open_ended.contains(var) => extent.min(TYPICAL_TRIPS),
                extent => extent,
            };
            vars.iter().map(trips).fold(1, i64::saturating_mul)
        };
        let within = group.sinks.iter().map(|sink| graph.points(&sink.within));
        let per_point = loads
            .iter()
            .map(evaluations)
            .chain(within)
            .fold(0, i64::saturating_add);
        let unrolled = loads.iter().map(evaluations);
        let is_loop = |reads: i64| {
            reads > UNROLL
                || loops
                    .iter()
                    .any(|&var| graph.extent(var) == reads && reads > LONGEST_UNROLLED)
        };
        let unrolled = unrolled.map(|reads| if is_loop(reads) { TYPICAL_TRIPS } else { reads });
        Pattern {
            graph,
            group,
            heavy,
            store: stores.iter().rev().max_by_key(|store| store.bytes).cloned(),
            nodes,
            bytes,
            work: graph.points(&group.rows).saturating_mul(per_point),
            unrolled_reads: unrolled.max().unwrap_or(1),
            width: VECTOR_BYTES / narrowest,
            loads,
        }
    }

    /// The rows in the order of the largest result, the fastest last.
    pub fn output_order(&self) -> Vec<Var> {
        self.order_by(self.store.as_ref().or(self.loads.first()))
    }

    pub fn input_order(&self) -> Vec<Var> {
        self.order_by(self.loads.first().or(self.store.as_ref()))
    }

    fn order_by(&self, access: Option<&Access>) -> Vec<Var> {
        let rows = &self.group.rows;
        access.map_or(rows.clone(), |access| access.order(self.graph, rows))
    }

    pub fn period(&self, var: Var) -> i64 {
        period(self.graph, &self.nodes, var)
    }

    /// How many divisions, roots and the like must be redone at each step along `vars`.
    pub fn costly_steps(&self, vars: &[Var]) -> usize {
        let graph = self.graph;
        let redone = |&&id: &&Id| {
            graph.ty(id) == Type::Real
                && instructions(graph, id) > 4.0
                && vars.iter().any(|&var| graph.mentions(id, var))
        };
        self.nodes.iter().filter(redone).count()
    }

    pub fn is_tap(&self, var: Var) -> bool {
        is_tap(self.graph, &self.heavy, var)
    }

    /// Whether neighbours along `var` read some of the same heavy elements.
    pub fn reuses(&self, var: Var) -> bool {
        let graph = self.graph;
        self.heavy.iter().any(|load| {
            let differs = |other: &Access| {
                let axes = load.index.iter().zip(&other.index);
                let mut moved = axes.filter(|(at, _)| graph.mentions(**at, var));
                other.tensor == load.tensor && moved.any(|(at, theirs)| at != theirs)
            };
            let moves = load.stride(graph, var) > 0.0;
            let repeats = moves && self.period(var) > 1;
            repeats || load.slides(graph, var) || self.heavy.iter().any(differs)
        })
    }

    /// Whether a heavy load that is made many times for each point is the same all along `vars`.
    pub fn shares_terms(&self, vars: &[Var]) -> bool {
        let is_shared = |load: &Access| vars.iter().all(|&var| load.stride(self.graph, var) == 0.0);
        self.unrolled_reads >= TYPICAL_TRIPS && self.heavy.iter().any(is_shared)
    }

    /// Whether one step of `outer` is, for every heavy access, a whole run of `inner`.
    pub fn continues(&self, outer: Var, inner: Var) -> bool {
        let graph = self.graph;
        let follows = |access: &Access| {
            access.stride(graph, outer) == access.stride(graph, inner) * graph.extent(inner) as f64
        };
        let store = self.store.as_ref().filter(|_| !self.stores_little());
        // A tile along `outer` alone would share the arithmetic that only `inner` changes.
        let shares_steps = self.costly_steps(&[outer]) < self.costly_steps(&[inner]);
        !self.reuses(outer)
            && !self.reuses(inner)
            && !shares_steps
            && self.heavy.iter().chain(store).all(follows)
    }

    /// Whether the results are so few, beside what is read, that their order hardly matters.
    pub fn stores_little(&self) -> bool {
        self.store
            .as_ref()
            .is_none_or(|store| store.bytes < self.bytes / 16)
    }

    /// `order`, cut into runs of variables that every heavy access walks as one.
    pub fn runs(&self, order: &[Var]) -> Vec<Vec<Var>> {
        let runs = order.chunk_by(|&outer, &inner| self.continues(outer, inner));
        runs.map(<[Var]>::to_vec).collect()
    }

    /// Choices of small variables to unroll whole, the largest first.
    pub fn window_choices(&self) -> Vec<Vec<Var>> {
        let graph = self.graph;
        let (output, input) = (self.output_order(), self.input_order());
        let short_last = |order: &[Var], var: Var| {
            let short = order
                .iter()
                .rev()
                .take_while(|&&var| graph.extent(var) <= 4);
            let short = order.len() - short.take(2).count();
            // A short axis that every access walks as one with the rest needs no unrolling.
            order[short..].contains(&var)
                && short > 0
                && !self.continues(order[short - 1], order[short])
        };
        let chooses =
            |id: Id, var: Var| graph.as_bound(id).is_some() && graph.free_vars(id) == [var];
        let is_window = |&var: &Var| {
            let mut main = self
                .loads
                .iter()
                .filter(|load| load.tensor == self.loads[0].tensor);
            let unread = main.any(|load| load.stride(graph, var) == 0.0);
            self.is_tap(var)
                || (unread && graph.extent(var) <= 8)
                || (graph.extent(var) <= 4 && self.nodes.iter().any(|&id| chooses(id, var)))
                || short_last(&output, var)
                || short_last(&input, var)
        };
        let windows: Vec<Var> = output.iter().copied().filter(is_window).collect();
        let mut choices: Vec<Vec<Var>> =
            (0..=windows.len()).map(|n| windows[n..].to_vec()).collect();
        choices.retain(|vars| graph.points(vars) <= 64 && vars.len() < output.len().max(1));
        // All that fit, one fewer, and none.
        if choices.len() > 3 {
            choices.drain(2..choices.len() - 1);
        }
        choices
    }
}
