//! Putting a thread's graph in order as statements.
//!
//! Each value is computed outside every loop that it does not depend on. Independent loops with
//! one variable become one loop, and independent barriers one barrier. Reads are issued in address
//! order, some way ahead of their use, and used as soon as they can be, which keeps few alive.

use rustc_hash::{FxHashMap, FxHashSet};

use super::vectors::{Vector, join};
use super::{Definition, Lowering};
use crate::ir::{Graph, Id, Node, Source, Var};
use crate::kernel::{Lane, Place, Space, Statement, flattened};

/// How many registers' worth of reads are issued before their values are used.
const READ_AHEAD: usize = 40;

/// The statements that compute `roots`, from the values that are `given`.
pub fn statements(
    lowering: &Lowering,
    g: &Graph,
    roots: &[Id],
    given: &FxHashSet<Id>,
) -> Vec<Statement> {
    Scope::build(lowering, g, roots, given.clone())
}

/// Externals that one statement defines or performs.
enum Bundle {
    Read(Vector),
    Write(Vector),
    Loop(Vec<Id>),
    Barrier(Vec<Id>),
}

impl Bundle {
    fn members(&self) -> Vec<Id> {
        match self {
            Bundle::Read(vector) | Bundle::Write(vector) => {
                vector.elements.iter().flatten().copied().collect()
            }
            Bundle::Loop(members) | Bundle::Barrier(members) => members.clone(),
        }
    }
}

/// The statements of one loop body, or of the top level.
struct Scope<'a> {
    lowering: &'a Lowering<'a>,
    g: &'a Graph,
    /// Values that are available, from here or from an enclosing scope.
    done: FxHashSet<Id>,
    /// What each value to be computed here needs first.
    needs: FxHashMap<Id, Vec<Id>>,
    bundles: Vec<Bundle>,
    bundle_of: FxHashMap<Id, usize>,
    statements: Vec<Statement>,
}

impl<'a> Scope<'a> {
    fn build(
        lowering: &'a Lowering,
        g: &'a Graph,
        roots: &[Id],
        done: FxHashSet<Id>,
    ) -> Vec<Statement> {
        let mut scope = Scope {
            lowering,
            g,
            done,
            needs: FxHashMap::default(),
            bundles: Vec::new(),
            bundle_of: FxHashMap::default(),
            statements: Vec::new(),
        };
        let nodes = scope.collect(roots);
        scope.write_inputs_last(&nodes);
        scope.bundle(&nodes);
        scope.emit_in_order(&nodes);
        roots.iter().for_each(|&root| scope.emit(root));
        scope.statements
    }

    fn definition(&self, id: Id) -> Option<&'a Definition> {
        self.lowering.definitions.get(&id)
    }

    fn is_available(&self, id: Id) -> bool {
        match self.g.node(id) {
            Node::Int(_) | Node::Real(_) | Node::Bool(_) => true,
            Node::Var(_) | Node::IntArg(_) | Node::RealArg(_) => true,
            _ => self.done.contains(&id),
        }
    }

    fn operands(&self, id: Id) -> Vec<Id> {
        let defined = self.definition(id).map(Definition::operands);
        defined.unwrap_or_else(|| self.g.node(id).operands())
    }

    /// The values that this scope must compute, operands first.
    fn collect(&mut self, roots: &[Id]) -> Vec<Id> {
        let mut pending = roots.to_vec();
        while let Some(id) = pending.pop() {
            if self.is_available(id) || self.needs.contains_key(&id) {
                continue;
            }
            let needs = match self.definition(id).and_then(Definition::header) {
                Some((var, _)) => self.invariants(id, var),
                None => self.operands(id),
            };
            pending.extend(&needs);
            self.needs.insert(id, needs);
        }
        let mut nodes: Vec<Id> = self.needs.keys().copied().collect();
        nodes.sort_unstable();
        nodes
    }

    /// A write in place waits for the reads of its tensor, which must find the old elements.
    fn write_inputs_last(&mut self, nodes: &[Id]) {
        for &id in nodes {
            if let Some(Definition::Write(Place { space, .. }, _)) = self.definition(id)
                && let Space::Global(tensor) = *space
                && let Source::Input(_) = self.g.tensor(tensor).source
            {
                let reads_it = |&other: &Id| matches!(self.definition(other), Some(Definition::Read(place, _)) if place.space == *space);
                let reads = Vec::from_iter(nodes.iter().copied().filter(reads_it));
                self.needs.entry(id).or_default().extend(reads);
            }
        }
    }

    /// The largest parts of a loop that depend neither on its variable nor on an inner loop's.
    fn invariants(&self, id: Id, var: Var) -> Vec<Id> {
        let mut bound = vec![var];
        let (mut seen, mut found) = (FxHashSet::default(), Vec::new());
        let mut pending = self.operands(id);
        while let Some(id) = pending.pop() {
            if !seen.insert(id) {
                continue;
            }
            if bound.iter().any(|&var| self.g.mentions(id, var)) {
                let header = self.definition(id).and_then(Definition::header);
                bound.extend(header.map(|(inner, _)| inner));
                pending.extend(self.operands(id));
            } else {
                found.push(id);
            }
        }
        found.sort_unstable();
        found
    }

    /// For each node, the longest chain below it of nodes that `counts`.
    fn depths(&self, nodes: &[Id], counts: impl Fn(&Definition) -> bool) -> FxHashMap<Id, usize> {
        let mut depths: FxHashMap<Id, usize> = FxHashMap::default();
        for &id in nodes {
            let below = self.needs[&id].iter().filter_map(|need| depths.get(need));
            let own = usize::from(self.definition(id).is_some_and(&counts));
            depths.insert(id, below.max().unwrap_or(&0) + own);
        }
        depths
    }

    fn bundle(&mut self, nodes: &[Id]) {
        // Nodes at one depth cannot depend on each other, so they can be one statement.
        let steps = self.depths(nodes, |definition| {
            definition.header().is_some() || matches!(definition, Definition::Barrier(_))
        });
        let mut accesses = Buckets::default();
        let mut together = Buckets::default();
        for &id in nodes {
            let family = |place: &Place| (place.space, place.base, place.guard);
            match self.definition(id) {
                Some(Definition::Read(place, after)) => {
                    accesses.push((true, family(place), *after), (*place, id));
                }
                Some(Definition::Write(place, _)) => {
                    accesses.push((false, family(place), None), (*place, id));
                }
                Some(Definition::Barrier(_)) => together.push((None, steps[&id]), id),
                Some(definition) if definition.header().is_some() => {
                    together.push((definition.header(), steps[&id]), id);
                }
                _ => {}
            }
        }
        for ((reads, ..), mut family) in accesses.lists {
            family.sort_by_key(|(place, _)| place.offset);
            let vectors = join(self.lowering, self.g, &family, reads).into_iter();
            self.bundles
                .extend(vectors.map(if reads { Bundle::Read } else { Bundle::Write }));
        }
        for ((header, _), members) in together.lists {
            self.bundles.push(match header {
                Some(_) => Bundle::Loop(members),
                None => Bundle::Barrier(members),
            });
        }
        for (position, bundle) in self.bundles.iter().enumerate() {
            self.bundle_of
                .extend(bundle.members().into_iter().map(|id| (id, position)));
        }
    }

    /// The reads in the order of their issue: a member of each, its depth and its registers.
    fn ranked_reads(&self, nodes: &[Id]) -> Vec<(Id, usize, usize)> {
        let depths = self.depths(nodes, |definition| {
            !matches!(definition, Definition::Write(..))
        });
        let mut bases = Vec::new();
        let mut reads = Vec::new();
        for bundle in &self.bundles {
            let Bundle::Read(Vector { place, elements }) = bundle else {
                continue;
            };
            if !bases.contains(&(place.space, place.base)) {
                bases.push((place.space, place.base));
            }
            // Small tensors, such as filters, come first: they are used with all the rest.
            let (bytes, dtype) = match place.space {
                Space::Global(tensor) => {
                    (self.g.tensor(tensor).bytes(), self.g.tensor(tensor).dtype)
                }
                Space::Shared(array) => (i64::MAX, self.lowering.shared[array].dtype),
            };
            let base = bases
                .iter()
                .position(|&base| base == (place.space, place.base));
            let member = bundle.members()[0];
            let key = (depths[&member], bytes, base, place.offset);
            reads.push((key, member, (elements.len() * dtype.size()).div_ceil(4)));
        }
        reads.sort_unstable();
        let ranked = reads.into_iter();
        ranked
            .map(|(key, member, registers)| (member, key.0, registers))
            .collect()
    }

    fn emit_in_order(&mut self, nodes: &[Id]) {
        let reads = self.ranked_reads(nodes);
        let ranks: FxHashMap<usize, usize> = (reads.iter().enumerate())
            .map(|(rank, read)| (self.bundle_of[&read.0], rank))
            .collect();
        // A node is due once the last read that it depends on has arrived.
        let mut due: FxHashMap<Id, usize> = FxHashMap::default();
        for &id in nodes {
            let own = self.bundle_of.get(&id).and_then(|bundle| ranks.get(bundle));
            let inherited = self.needs[&id].iter().filter_map(|need| due.get(need));
            if let Some(&rank) = inherited.chain(own).max() {
                due.insert(id, rank);
            }
        }
        for members in self.bundles.iter().map(Bundle::members) {
            if let Some(&rank) = members.iter().filter_map(|id| due.get(id)).max() {
                due.extend(members.into_iter().map(|id| (id, rank)));
            }
        }
        let mut due: Vec<(usize, Id)> = due.into_iter().map(|(id, rank)| (rank, id)).collect();
        due.sort_unstable();
        let (mut issued, mut in_flight) = (0, 0);
        for batch in due.chunk_by(|a, b| a.0 == b.0) {
            let rank = batch[0].0;
            while let Some(&(member, depth, registers)) = reads.get(issued)
                && (issued <= rank || (in_flight < READ_AHEAD && depth == reads[rank].1))
            {
                self.emit(member);
                (issued, in_flight) = (issued + 1, in_flight + registers);
            }
            batch.iter().for_each(|&(_, id)| self.emit(id));
            in_flight -= reads[rank].2;
        }
    }

    fn emit(&mut self, id: Id) {
        if self.is_available(id) {
            return;
        }
        let bundle = self.bundle_of.get(&id).copied();
        let members = bundle.map_or(vec![id], |bundle| self.bundles[bundle].members());
        for member in &members {
            for need in self.needs[member].clone() {
                self.emit(need);
            }
        }
        let statement = match (
            bundle.map(|bundle| &self.bundles[bundle]),
            self.definition(id),
        ) {
            (Some(Bundle::Read(vector)), _) => {
                Statement::Read(vector.place, vector.elements.clone())
            }
            (Some(Bundle::Write(vector)), _) => {
                let value = |&member: &Id| match self.definition(member) {
                    Some(&Definition::Write(_, value)) => Some(value),
                    _ => None,
                };
                Statement::Write(vector.place, members.iter().filter_map(value).collect())
            }
            (Some(Bundle::Barrier(_)), _) => Statement::Barrier,
            (Some(Bundle::Loop(_)), definition) => {
                let header = definition.and_then(Definition::header);
                self.one_loop(header.expect("a loop's members have its header"), &members)
            }
            (None, Some(&Definition::Fault(check, when, numbers))) => Statement::Fault {
                check,
                when,
                numbers,
            },
            (None, Some(&Definition::Shuffle(value, distance))) => Statement::Shuffle {
                result: id,
                value,
                lane: Lane::Across(distance),
            },
            (None, _) => Statement::Let(id),
        };
        self.statements.push(statement);
        self.done.extend(members);
    }

    fn one_loop(&self, (var, count): (Var, Id), members: &[Id]) -> Statement {
        let (mut accumulators, mut roots) = (Vec::new(), Vec::new());
        let mut done = self.done.clone();
        for &member in members {
            match self.definition(member) {
                Some(Definition::Fold {
                    accumulators: own, ..
                }) => {
                    for each in own.iter().filter(|each| done.insert(each.current)) {
                        roots.push(each.next);
                        accumulators.push(*each);
                    }
                }
                Some(Definition::Each { effects, .. }) => roots.extend(effects),
                _ => {}
            }
        }
        let mut body = Scope::build(self.lowering, self.g, &roots, done);
        // The next step's writes must not overtake this step's reads.
        if (flattened(&body).iter()).any(|statement| matches!(statement, Statement::Barrier)) {
            body.push(Statement::Barrier);
        }
        Statement::Loop {
            var,
            count,
            unroll: unroll(&body),
            accumulators,
            body,
        }
    }
}

/// A body with few reads gains by unrolling, because those of several steps then overlap.
fn unroll(body: &[Statement]) -> i64 {
    let all = flattened(body);
    let is_vector = |each: &&&Statement| matches!(each, Statement::Read(place, elements) if !place.is_shared() && elements.len() > 1);
    let is_plain = all
        .iter()
        .all(|each| each.body().is_empty() && !each.is_collective());
    match (all.len(), all.iter().filter(is_vector).count()) {
        (..=24, _) => 4,
        (..=96, 1) if is_plain => 4,
        (..=192, 1 | 2) if is_plain => 2,
        _ => 1,
    }
}

/// Lists of values by key, in the order in which the keys first came.
struct Buckets<K, V> {
    positions: FxHashMap<K, usize>,
    lists: Vec<(K, Vec<V>)>,
}

impl<K, V> Default for Buckets<K, V> {
    fn default() -> Self {
        Buckets {
            positions: FxHashMap::default(),
            lists: Vec::new(),
        }
    }
}

impl<K: Copy + Eq + std::hash::Hash, V> Buckets<K, V> {
    fn push(&mut self, key: K, value: V) {
        let position = *self.positions.entry(key).or_insert(self.lists.len());
        if position == self.lists.len() {
            self.lists.push((key, Vec::new()));
        }
        self.lists[position].1.push(value);
    }
}
