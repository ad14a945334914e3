//! Taking a sum in the kernel that works along the rows of the same data.
//!
//! A norm's weight gradient sums over many rows what its input gradient reads row by row. That kernel
//! can store the sums of whole rows or of their pieces. Else each team steps through several rows, and
//! keeps its part of the column sums in registers.

use super::shape::{Longest, own_reductions};
use super::split::exact_dtype;
use super::{Fuser, Stage};
use crate::ir::{Fold, Graph, Id, IntOp, ReduceOp, TensorId, Type, Var, ceil_div, gcd};
use crate::schedule::access::Access;
use crate::schedule::group::SHORTEST_PIECE;
use crate::target::{VECTOR_BYTES, WARP};
use crate::transform::{load_at, mentions_any, one_per_axis, unflatten_vars};

/// The lengths of row for which a team's registers hold the sums, and the most where teams are abreast.
const ROW_LENGTHS: std::ops::RangeInclusive<i64> = 16..=16384;
const LONGEST_ABREAST: i64 = 64;
/// The most terms that one row gives a column.
const FEW_TERMS: i64 = 4;
const FEWEST_ROWS: i64 = 512;
/// Fewer steps would make the partial sums rival the input in size; more would hurt accuracy.
const STEPS: (i64, i64) = (8, 1024);
/// The elements of the rows that one multiprocessor works on at once. All teams then run in one wave.
const HELD_ELEMENTS: i64 = 8 << 10;

/// At each step the teams take neighbouring values of the `stepped` variables.
#[derive(Clone, Debug)]
pub struct Stepping {
    pub step: Var,
    team: Var,
    stepped: Vec<Var>,
    /// So many neighbouring rows exist or do not together, which lets them be read as a vector.
    grain: i64,
    /// All that number a row, in the order of the kernel that works along them.
    pub rows: Vec<Var>,
}

impl Stepping {
    /// The values of the stepped variables, and whether there is such a row.
    fn current(&self, graph: &mut Graph) -> (Vec<(Var, Id)>, Id) {
        let position = graph.flatten_vars(&[self.step, self.team]);
        let (grains, which) = (
            graph.points(&self.stepped) / self.grain,
            graph.div_by(position, self.grain),
        );
        let terms = [
            (
                graph.with_constant(IntOp::Min, which, grains - 1),
                self.grain,
            ),
            (graph.mod_by(position, self.grain), 1),
        ];
        let position = graph.linear(&terms, 0);
        (
            unflatten_vars(graph, &self.stepped, position),
            graph.below(which, grains),
        )
    }

    /// Likewise of the variables by which another kernel numbers the rows.
    pub fn row(&self, graph: &mut Graph, vars: &[Var]) -> (Vec<(Var, Id)>, Id) {
        let ((stepped, exists), row) = (self.current(graph), graph.flatten_vars(&self.rows));
        let row = graph.substitute(row, &stepped);
        (unflatten_vars(graph, vars, row), exists)
    }
}

/// The values of `vars` at a row-major `position`, and whether they reach that far.
pub fn row_at(graph: &mut Graph, position: Id, vars: &[Var]) -> (Vec<(Var, Id)>, Id) {
    let exists = graph.below(position, graph.points(vars));
    let row = graph.with_constant(IntOp::Min, position, graph.points(vars) - 1);
    (unflatten_vars(graph, vars, row), exists)
}

/// Whether `id` is a sum of reals in `value` whose terms another kernel could take row by row.
fn can_follow_rows(graph: &Graph, value: Id, id: Id, sum: &Fold) -> bool {
    let nodes = graph.reachable(&[value]);
    // Some results skip their sums, which a team cannot do for single columns.
    let skips = |&at: &Id| {
        let parts = graph.as_skippable(at);
        parts.is_some_and(|[when, then, _]| then == id && !graph.free_vars(when).is_empty())
    };
    // Nor can it take the terms before a reduction of the whole column has ended.
    let waits = |part: Id| graph.as_fold(part).is_some() && !mentions_any(graph, part, &sum.vars());
    sum.op() == Some(ReduceOp::Sum)
        && graph.ty(id) == Type::Real
        && nodes.contains(&id)
        && !nodes.iter().any(skips)
        && !graph.reachable(&sum.body).into_iter().any(waits)
}

/// A stage that works along rows of what a sum reads, seen in the variables of that sum.
struct Host {
    tensor: TensorId,
    own_rows: Vec<Var>,
    /// Whether it has other reasons to be computed by teams.
    has_teams: bool,
    /// Whether its rows are so long that they will be cut into parts.
    is_cut: bool,
    /// Whether it has one result for a row.
    only_reduces: bool,
    rows: Vec<Var>,
    /// The other variables in the order of memory, the fastest last.
    within: Vec<Var>,
    is_abreast: bool,
    element_bytes: i64,
}

impl Fuser<'_> {
    pub(super) fn sum_along_rows(&mut self, mut stage: Stage) {
        let mut sums = own_reductions(&self.program.graph, &stage.vars, &[stage.value]);
        let longest = sums.iter().map(|&(.., terms)| terms).max();
        sums.retain(|&(.., terms)| Some(terms) == longest);
        for (id, fold, terms) in sums.into_iter().rev() {
            let graph = &self.program.graph;
            if !can_follow_rows(graph, stage.value, id, &fold) {
                continue;
            }
            let sum = self.assess(&stage.vars, id, fold, terms);
            for host in self.hosts(&stage, &sum) {
                if self
                    .sum_pieces(&mut stage, &sum, &host)
                    .or_else(|| self.step_through_rows(&mut stage, &sum, &host))
                    .is_some()
                {
                    break;
                }
            }
        }
    }

    /// Stores the sum of each whole row, or of each run within it that is a piece of one result.
    fn sum_pieces(&mut self, stage: &mut Stage, sum: &Longest, host: &Host) -> Option<()> {
        (!self.has_teams(stage.tensor)).then_some(())?;
        let graph = &mut self.program.graph;
        let last_column = host.within.iter().rposition(|var| stage.vars.contains(var));
        let (outer, run) = host.within.split_at(last_column.map_or(0, |at| at + 1));
        let (mut vars, length) = ([&host.rows[..], outer].concat(), graph.points(run));
        let value = if outer.is_empty() {
            (graph.points(&vars) > graph.points(&stage.vars) && length >= *ROW_LENGTHS.start())
                .then_some(())?;
            graph.reduce_all(ReduceOp::Sum, run, sum.fold.body[0])
        } else {
            let piece = gcd(length, WARP * VECTOR_BYTES / host.element_bytes);
            (piece >= SHORTEST_PIECE && host.has_teams && !host.is_abreast).then_some(())?;
            let cut = [length / piece, piece].map(|size| graph.new_var(size));
            let position = graph.flatten_vars(&cut);
            let point = unflatten_vars(graph, run, position);
            let term = graph.substitute(sum.fold.body[0], &point);
            vars.push(cut[0]);
            graph.reduce_all(ReduceOp::Sum, &cut[1..], term)
        };
        let mut parts = self.stored_parts(stage, sum, &vars, value);
        self.inline_rows(&mut parts, &host.rows);
        // Else it is cut as the host is.
        if !host.is_cut {
            self.decisions.entry(parts.tensor).or_default().rows = Some(host.rows.clone());
        }
        Some(())
    }

    /// A new map of `value` over `vars`, which the stage then adds up in place of its sum.
    fn stored_parts(&mut self, stage: &mut Stage, sum: &Longest, vars: &[Var], value: Id) -> Stage {
        let graph = &mut self.program.graph;
        let name = format!("parts of {}", graph.tensor(stage.tensor).name);
        let axes = one_per_axis(vars);
        let tensor = graph.new_map(name, exact_dtype(graph, value), axes.clone(), value);
        let stored = load_at(graph, tensor, vars);
        let vars = Vec::from_iter(vars.iter().copied().filter(|&var| graph.extent(var) != 1));
        let parts = Vec::from_iter(vars.iter().copied().filter(|var| !stage.vars.contains(var)));
        let total = graph.reduce_all(ReduceOp::Sum, &parts, stored);
        self.replace_fold(stage, &sum.fold, &[total]);
        Stage {
            tensor,
            axes,
            vars,
            value,
        }
    }

    fn step_through_rows(&mut self, stage: &mut Stage, sum: &Longest, host: &Host) -> Option<()> {
        let graph = &self.program.graph;
        let is_kept = |var: &Var| stage.vars.contains(var);
        let (kept, stepped): (Vec<Var>, Vec<Var>) = host.rows.iter().copied().partition(is_kept);
        let (mut columns, mut few): (Vec<Var>, Vec<Var>) =
            host.within.iter().copied().partition(is_kept);
        (!columns.is_empty()).then_some(())?;
        // A row may give each column a few terms, as its pieces do. Any more have sums of their own.
        if graph.points(&few) > FEW_TERMS {
            (columns, few) = (host.within.clone(), Vec::new());
        }
        let (length, count) = (graph.points(&columns), graph.points(&stepped));
        let suits = !host.is_cut
            && ROW_LENGTHS.contains(&length)
            && count >= STEPS.0
            && graph.points(&host.rows) >= FEWEST_ROWS
            && (!host.is_abreast || length <= LONGEST_ABREAST)
            && (!sum.along_memory || host.has_teams && !(host.is_abreast && host.only_reduces));
        (suits && (host.is_abreast || !self.is_also_transposed(sum, &stepped))).then_some(())?;

        // Lone sums need few registers for an element, and have no arithmetic to hide their reads behind.
        let elements = HELD_ELEMENTS * if host.has_teams { 1 } else { 4 };
        let held = 1
            << (elements / length)
                .max(if length <= HELD_ELEMENTS { 2 } else { 1 })
                .ilog2();
        let teams = i64::from(self.target.multiprocessors) * held / graph.points(&kept);
        let steps = ceil_div(count, teams.max(1)).clamp(STEPS.0, STEPS.1);
        let is_fastest = host.is_abreast && host.rows.last() == stepped.last();
        let grain = if is_fastest { gcd(count, WARP) } else { 1 };
        let teams = ceil_div(ceil_div(count, steps), grain) * grain;
        let stands_alone = teams == 1
            && stage.vars.len() == kept.len() + columns.len()
            && own_reductions(graph, &stage.vars, &[stage.value]).len() == 1
            && !self.has_teams(stage.tensor);

        let graph = &mut self.program.graph;
        // Sums that step with the same variables become one loop when their kernels are merged.
        let sizes = [teams, ceil_div(count, teams)];
        let [team, step] = *self
            .steppings
            .entry(sizes)
            .or_insert_with(|| sizes.map(|size| graph.new_var(size)));
        let term = graph.reduce_all(ReduceOp::Sum, &few, sum.fold.body[0]);
        let rows = [&[team], &kept[..]].concat();
        let mut terms = match stands_alone {
            true => Stage {
                value: term,
                ..stage.clone()
            },
            false => self.stored_parts(stage, sum, &[&rows[..], &columns].concat(), term),
        };
        self.inline_rows(&mut terms, &host.rows);

        let stepping = Stepping {
            step,
            team,
            stepped,
            grain,
            rows: host.rows.clone(),
        };
        let graph = &mut self.program.graph;
        let (row, exists) = stepping.current(graph);
        let term = graph.substitute(terms.value, &row);
        let term = graph.guarded(exists, term);
        let total = graph.reduce_all(ReduceOp::Sum, &[step], term);
        match stands_alone {
            true => self.replace_fold(stage, &sum.fold, &[total]),
            false => self.redefine(&mut terms, total),
        }
        let decision = self.decisions.entry(terms.tensor).or_default();
        (decision.rows, decision.stepping) = (Some(rows), Some(stepping));
        self.decisions.entry(host.tensor).or_default().rows = Some(host.own_rows.clone());
        Some(())
    }

    /// Whether the sum reads a large tensor both along the rows and across them, an element from each.
    fn is_also_transposed(&self, sum: &Longest, stepped: &[Var]) -> bool {
        let graph = &self.program.graph;
        let loads = Access::loads(graph, self.memory, &[sum.id]);
        let crosses = |load: &Access| stepped.iter().any(|&var| load.stride(graph, var) == 1.0);
        let large = loads.iter().filter(|load| load.bytes == loads[0].bytes);
        large.filter(|load| crosses(load)).any(|turned| {
            (loads.iter()).any(|other| other.tensor == turned.tensor && !crosses(other))
        })
    }

    /// Takes in the stages that a team computes for each of these `rows`.
    fn inline_rows(&mut self, terms: &mut Stage, rows: &[Var]) {
        for producer in self.program.graph.tensors_read(&[terms.value]) {
            let picked = self
                .stage(producer)
                .and_then(|p| self.shared_rows(&p, terms.value));
            if picked.is_some_and(|vars| {
                vars.len() == rows.len() && vars.iter().all(|var| rows.contains(var))
            }) {
                self.inline(terms, producer);
            }
        }
    }

    /// The other stages that work along rows of the largest tensors that `sum` reads.
    fn hosts(&self, stage: &Stage, sum: &Longest) -> Vec<Host> {
        let loads = Access::loads(&self.program.graph, self.memory, &[sum.id]);
        let vars = [stage.vars.clone(), sum.fold.vars()].concat();
        let mut hosts = Vec::new();
        for load in loads.iter().filter(|load| load.bytes == loads[0].bytes) {
            let others = self.readers.get(&load.tensor).into_iter().flatten();
            let is_new = |&&other: &&TensorId| {
                other != stage.tensor && hosts.iter().all(|host: &Host| host.tensor != other)
            };
            let found = Vec::from_iter(
                others
                    .filter(is_new)
                    .filter_map(|&other| self.as_host(other, load, &vars)),
            );
            hosts.extend(found);
        }
        // Beside a host that is cut, only a grand total is sure to need no other pass.
        hosts.retain(|host| {
            !self.comes_before(host, sum) && (!host.is_cut || stage.vars.is_empty())
        });
        hosts.sort_by_key(|host| (!host.has_teams, host.is_cut, host.tensor));
        hosts
    }

    /// Whether the host takes the parts of a statistic that the sum waits for.
    fn comes_before(&self, host: &Host, sum: &Longest) -> bool {
        let graph = &self.program.graph;
        let Some(decision) = self
            .decisions
            .get(&host.tensor)
            .filter(|_| host.only_reduces)
        else {
            return false;
        };
        let mut awaited = graph.tensors_read(&[sum.id]);
        awaited.extend(Vec::from_iter(
            awaited.iter().flat_map(|&read| graph.producers(read)),
        ));
        let mut results = [&host.tensor].into_iter().chain(&decision.on_chip);
        results.any(|result| awaited.contains(result) && !self.ever_on_chip.contains(result))
    }

    /// A variable of the sum belongs to the row's variable within whose span of memory it steps.
    fn as_host(&self, tensor: TensorId, load: &Access, vars: &[Var]) -> Option<Host> {
        let (graph, other) = (&self.program.graph, self.stage(tensor)?);
        let whole_rows = self.rows_of(&other);
        let is_cut = whole_rows.is_none() && self.longest(&other).is_some_and(|sum| sum.parts > 1);
        let own_rows = whole_rows.or(is_cut.then(|| other.vars.clone()));
        let own_rows = own_rows.filter(|_| !self.is_stepping(tensor))?;
        let theirs = Access::loads(graph, self.memory, &[other.value])
            .into_iter()
            .find(|each| each.tensor == load.tensor)?;
        let (mut within, mut rows) = (load.order(graph, vars), Vec::new());
        let fastest = *within.last()?;
        for &row in other.vars.iter().filter(|var| own_rows.contains(var)) {
            let stride = theirs.stride(graph, row);
            let span = stride..stride * graph.extent(row) as f64;
            let parts = Vec::from_iter(
                within.extract_if(.., |var| span.contains(&load.stride(graph, *var))),
            );
            (graph.points(&parts) == graph.extent(row)).then_some(())?;
            rows.extend(parts);
        }
        Some(Host {
            tensor,
            only_reduces: own_rows.len() == other.vars.len(),
            own_rows,
            has_teams: self.has_teams(tensor),
            is_cut,
            is_abreast: rows.contains(&fastest),
            rows,
            within,
            element_bytes: load.element_bytes,
        })
    }
}
