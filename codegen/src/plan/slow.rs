//! Saying which stage makes a plan slow, why, and what would help.

use super::arithmetic::{as_products, stepped_by};
use super::explain::{amount, nearest_stride, tensor, time};
use super::forecast::{Forecast, KernelForecast};
use crate::ir::{Fold, Graph, Id, Node, Source, TensorId, Var};
use crate::schedule::product::{Route, Tiles};
use crate::schedule::{Memory, Schedule, Step};
use crate::target::{Engine, LINE_BYTES, Target, WARP};
use crate::transform::contraction::fits;
use crate::transform::is_packed;
use crate::transform::scan::{Scan, Summary};

/// A plan is slow if it takes this many times the least that it could, and this long.
const SLOW_RATIO: f64 = 5.0;
const SLOW_MICROSECONDS: f64 = 100.0;
/// No launch with less than this share of the time is to blame by itself.
const SMALL_SHARE: f64 = 1.0 / 16.0;
/// Touching this many times the cache lines that the data fill is named as a cause.
const WASTED_LINES: f64 = 4.0;
/// A reduction that this many results repeat, with as many terms, is quadratic.
const MANY_REPEATS: i64 = 64;
/// Tiles gain nothing from fewer rows or columns.
const NARROWEST_TILE: i64 = 8;
/// From this many multiply-adds a byte, loops cannot hide them behind the traffic.
const DENSE_ARITHMETIC: f64 = 2.0;
/// A product with fewer rows, columns or terms leaves much of each instruction idle.
const NARROW: i64 = 64;
/// A multiprocessor issues from this many warps at once.
const BUSY_WARPS: i64 = 4;
const MOST_CAUSES: usize = 2;

struct Cause {
    why: String,
    help: String,
}

fn cause(why: impl Into<String>, help: impl Into<String>) -> Option<Cause> {
    let (why, help) = (why.into(), help.into());
    Some(Cause { why, help })
}

/// The slowest launch of a plan.
struct Suspect<'a> {
    graph: &'a Graph,
    memory: &'a Memory,
    target: Target,
    plan: &'a Forecast,
    step: &'a Step,
    own: KernelForecast,
}

pub fn warning(
    graph: &Graph,
    memory: &Memory,
    steps: &[Step],
    plan: &Forecast,
    target: Target,
) -> Option<String> {
    let (total, least) = (plan.microseconds(), plan.least_microseconds);
    if total <= SLOW_MICROSECONDS.max(SLOW_RATIO * least) {
        return None;
    }
    let kernels = plan.kernels.iter().enumerate();
    let (position, &own) = kernels.max_by(|a, b| a.1.microseconds.total_cmp(&b.1.microseconds))?;
    let suspect = Suspect {
        graph,
        memory,
        target,
        plan,
        step: &steps[position],
        own,
    };
    let causes = Some(suspect.causes()).filter(|causes| !causes.is_empty())?;
    let mut text = format!(
        "Slow: about {}, which is {:.0} times the least. Launch {} takes {} to compute {}.",
        time(total),
        total / least,
        position + 1,
        time(own.microseconds),
        suspect.stage(),
    );
    for Cause { why, help } in causes {
        text += &format!("\n   Why: {why}.\n   What would help: {help}.");
    }
    Some(text)
}

impl Suspect<'_> {
    fn stage(&self) -> String {
        let written = self.step.kernel.tensors().into_iter().filter(|own| own.1);
        let names: Vec<TensorId> = written.map(|(id, _)| id).collect();
        self.list(&names).unwrap_or("checks on the data".into())
    }

    fn list(&self, tensors: &[TensorId]) -> Option<String> {
        let names: Vec<String> = tensors.iter().map(|&id| tensor(self.graph, id)).collect();
        (!names.is_empty()).then(|| names.join(" and "))
    }

    /// The most telling first. There is none if the op's own operations account for the time.
    fn causes(&self) -> Vec<Cause> {
        // A symptom is named only if no cause of it is found.
        let (particular, symptom) = match &self.step.schedule {
            Schedule::Loops(group, _) => {
                let values = group.values();
                (
                    self.repeated_terms(&values).or(self.untiled(&values)),
                    (self.scattered_accesses(&values)).or(self.many_instructions()),
                )
            }
            Schedule::Tiles(tiles) => (
                self.off_tensor_cores(tiles),
                self.gathered_factor(tiles).or(self.idle_tiles(tiles)),
            ),
            Schedule::Chain(_) => (None, None),
            Schedule::Scan(scanning) => (self.steps_in_order(&scanning.scan), None),
            Schedule::Sort(_) => (
                cause(
                    "a sort takes several passes, be it for `argsort` or because data decides \
                     where values are added",
                    "fewer places of the order; indices that follow from the sizes, or ranges of \
                     rows given by offsets",
                ),
                None,
            ),
        };
        let causes = [
            self.many_launches(),
            particular,
            self.large_intermediate(),
            self.few_threads(),
        ];
        let mut causes: Vec<Cause> = causes.into_iter().flatten().take(MOST_CAUSES).collect();
        let is_fair = self.plan.microseconds() <= SLOW_RATIO * self.plan.fair_microseconds;
        causes.extend(symptom.filter(|_| causes.is_empty() && !is_fair));
        causes
    }

    fn many_launches(&self) -> Option<Cause> {
        let count = self.plan.kernels.len();
        (self.own.microseconds < SMALL_SHARE * self.plan.microseconds()).then_some(())?;
        cause(
            format!("no launch is long, but there are {count}, each a pass through memory"),
            "fewer stages that read an earlier one at other places, or reduce it",
        )
    }

    fn large_intermediate(&self) -> Option<Cause> {
        let is_stored = |&id: &TensorId| {
            let source = &self.graph.tensor(id).source;
            !self.memory.is_output(id) && !matches!(source, Source::Input(_))
        };
        let touched = self.step.kernel.tensors().into_iter().map(|(id, _)| id);
        let largest =
            (touched.filter(is_stored)).max_by_key(|&id| self.graph.tensor(id).bytes())?;
        let bytes = self.graph.tensor(largest).bytes() as f64;
        (bytes > self.plan.floor_bytes as f64).then_some(())?;
        cause(
            format!(
                "the intermediate {} is stored, and its {} outweigh the op's own {}",
                tensor(self.graph, largest),
                amount(bytes),
                amount(self.plan.floor_bytes as f64),
            ),
            "naming it with a narrower element type, or an order of the stages that keeps it small",
        )
    }

    fn few_threads(&self) -> Option<Cause> {
        let (blocks, threads) = self.step.kernel.geometry();
        let multiprocessors = i64::from(self.target.multiprocessors);
        let used = blocks.min(blocks.saturating_mul(threads) / (BUSY_WARPS * WARP));
        (2 * used < multiprocessors).then_some(())?;
        cause(
            format!(
                "it has too little parallelism: {blocks} × {threads} threads for \
                 {multiprocessors} multiprocessors"
            ),
            "more independent results in one call, or a long loop cut into parts that a second \
             stage combines",
        )
    }

    fn steps_in_order(&self, scan: &Scan) -> Option<Cause> {
        let (mut graph, folds) = (self.graph.clone(), scan.folds(self.graph));
        let is_serial = folds
            .iter()
            .any(|fold| Summary::of(&mut graph, fold).is_none());
        self.few_threads().filter(|_| is_serial)?;
        cause(
            "the state of a fold does not enter its step affinely, so one thread takes a whole row",
            "more rows in one call, or a step of the form `a * state + b`",
        )
    }

    fn folds(&self, values: &[Id]) -> impl Iterator<Item = (Id, &Fold)> {
        let nodes = self.graph.reachable(values).into_iter();
        nodes.filter_map(|id| Some((id, &**self.graph.as_fold(id)?)))
    }

    /// A reduction in which an index only picks among the same terms.
    fn repeated_terms(&self, values: &[Id]) -> Option<Cause> {
        let graph = self.graph;
        self.folds(values).find_map(|(id, fold)| {
            let (stepping, mut picking) = (stepped_by(graph, fold), graph.free_vars(id).to_vec());
            picking.retain(|var| !stepping.contains(var));
            let (times, terms) = (graph.points(&picking), graph.points(&fold.vars()));
            (times.min(terms) >= MANY_REPEATS).then_some(())?;
            let conditions = fold.body.iter().filter_map(|&id| match *graph.node(id) {
                Node::Select(condition, ..) => Some(condition),
                _ => None,
            });
            let mut counts = fold.over.iter().map(|over| over.1);
            if !counts.all(|count| graph.is_known_at_launch(count)) {
                return None;
            }
            if conditions
                .into_iter()
                .any(|id| !graph.is_known_at_launch(id))
            {
                return cause(
                    format!("each of {times} results searches the same terms for its own"),
                    "`scatter_sum`, which visits each term once",
                );
            }
            cause(
                format!(
                    "a running `{}` is quadratic: each of {times} results starts again on the \
                     same terms",
                    fold.name()
                ),
                "a range that has one fixed end, and no other condition on the result's index",
            )
        })
    }

    /// A large sum of products that runs in loops.
    fn untiled(&self, values: &[Id]) -> Option<Cause> {
        let graph = self.graph;
        (self.own.arithmetic.multiply_adds >= DENSE_ARITHMETIC * self.own.bytes).then_some(())?;
        let products = self.folds(values).filter_map(|(id, fold)| {
            let factors = as_products(graph, fold)?;
            let size = graph.points(graph.free_vars(id)) as f64 * graph.points(&fold.vars()) as f64;
            Some((size, id, fold, factors))
        });
        let (_, id, fold, [a, b]) = products.max_by(|a, b| a.0.total_cmp(&b.0))?;
        let alone = |own: Id, other: Id| {
            let is_own = |var: &Var| graph.mentions(own, *var) && !graph.mentions(other, *var);
            graph.points(&Vec::from_iter(
                graph.free_vars(id).iter().copied().filter(is_own),
            ))
        };
        let breadth = alone(a, b).min(alone(b, a));
        let has_company = |&value: &Id| {
            let folds: Vec<Id> = self.folds(&[value]).map(|(id, _)| id).collect();
            folds.len() > 1 && folds.contains(&id)
        };
        let (because, help) = if (fold.over.iter()).any(|over| !graph.is_known_at_launch(over.1)) {
            (
                "data decides its length",
                "a range that follows from the sizes, with an `if` on one factor",
            )
        } else if breadth < NARROWEST_TILE {
            (
                "the indices of the result that only one factor has take too few values to fill a tile",
                "more results that share each factor, such as larger groups of channels; or one \
                 stage for each axis of a window that is separable",
            )
        } else if values.iter().any(has_company) {
            (
                "it shares its stage with another reduction",
                "naming the product as a tensor of its own, with `let`",
            )
        } else {
            (
                "its factors or its conditions do not part into rows and columns that tiles gain from",
                "two plain reads as factors, with no condition on the indices of both",
            )
        };
        let place = match self.plan.matrix.engine {
            Engine::Scalar => "runs in loops, not as a matrix product",
            _ => "runs in loops, off the tensor cores",
        };
        cause(format!("a sum of products {place}, as {because}"), help)
    }

    fn scattered_accesses(&self, values: &[Id]) -> Option<Cause> {
        let (graph, rating) = (self.graph, &self.step.rating);
        let lines = rating.warps * (rating.lines_read + rating.lines_written);
        let times = lines * LINE_BYTES as f64 / self.own.bytes;
        (times >= WASTED_LINES).then_some(())?;
        let reads = graph.reachable(values).into_iter();
        let gathered = reads.filter_map(|id| match graph.node(id) {
            Node::Load(tensor, index) if !graph.tensors_read(index).is_empty() => Some(*tensor),
            _ => None,
        });
        let waste = format!("warps touch cache lines of {times:.0} times the bytes that it needs");
        if let Some(id) = gathered.max_by_key(|&id| graph.tensor(id).bytes()) {
            return cause(
                format!(
                    "{} is gathered by indices from data, and {waste}",
                    tensor(graph, id)
                ),
                "a layout in which each index picks a whole contiguous row",
            );
        }
        let mut sparse: Vec<TensorId> = self.step.kernel.tensors().iter().map(|t| t.0).collect();
        sparse.retain(|&id| nearest_stride(graph, self.memory, id) > Some(1));
        match self.list(&sparse) {
            Some(names) => cause(
                format!("accesses are not coalesced: no axis of {names} has stride 1, and {waste}"),
                "a contiguous copy of that tensor, if it is used more than once",
            ),
            None => cause(
                format!("accesses are not coalesced, or are repeated: {waste}"),
                "layouts in which the same index runs fastest in every large tensor",
            ),
        }
    }

    fn many_instructions(&self) -> Option<Cause> {
        let rating = &self.step.rating;
        let each = rating.instructions * rating.warps * WARP as f64 / self.own.bytes;
        let spills = match rating.spilled > 0.0 {
            true => ", and has more values than registers",
            false => "",
        };
        cause(
            format!("it issues {each:.0} instructions for each byte that it moves{spills}"),
            "simpler index math, with fewer divisions and conditions; or smaller windows, one axis \
             at a time",
        )
    }

    fn off_tensor_cores(&self, tiles: &Tiles) -> Option<Cause> {
        let (graph, best) = (self.graph, self.plan.matrix);
        let is_scalar = |engine| engine == Engine::Scalar;
        (is_scalar(tiles.blocking.tile.matrix.engine) && !is_scalar(best.engine)).then_some(())?;
        let mut factors = tiles.product.factors.to_vec();
        factors.retain(|&id| !fits(graph, id, best.element));
        let element = best.element;
        let read = self.list(&graph.tensors_read(&factors));
        cause(
            format!(
                "its product is off the tensor cores, as a factor from {} is not exact in {element}",
                read.unwrap_or("the indices".into())
            ),
            format!(
                "giving that factor as {element}, or naming it as a tensor of {element} with \
                 `let`; or `allow_tf32`"
            ),
        )
    }

    fn gathered_factor(&self, tiles: &Tiles) -> Option<Cause> {
        let operands = tiles.blocking.operands.iter().zip(&tiles.factors);
        let mut slow =
            operands.filter(|(it, _)| matches!(it.route, Route::Gathered | Route::Computed));
        let factors = slow.next()?.1;
        let read = self.list(&self.graph.tensors_read(factors))?;
        if is_packed(self.graph, factors[0]) && self.plan.matrix.element.size() > 2 {
            return cause(
                format!(
                    "a factor is decoded from {read} one element at a time, as the other is not of 16 bits"
                ),
                "`f16` or `bf16` as the type of the other factor",
            );
        }
        cause(
            format!("a factor is gathered from {read} one element at a time, for every tile"),
            "a plain read as that factor, in a layout with a summed axis contiguous and a multiple \
             of 8, such as channels-last",
        )
    }

    fn idle_tiles(&self, tiles: &Tiles) -> Option<Cause> {
        let product = &tiles.product;
        let sizes = [&product.outer[0], &product.outer[1], &product.summed];
        let [rows, columns, terms] = sizes.map(|vars| self.graph.points(vars));
        let shape = format!("{rows} × {columns} results of {terms} terms");
        match rows.min(columns).min(terms) < NARROW {
            true => cause(
                format!("its product is narrow, with {shape}, so tiles share little"),
                format!("at least {NARROW} of each, as with more channels or larger groups"),
            ),
            false => cause(
                format!("its product, with {shape}, fills its tiles poorly or ends too soon"),
                format!("channels-last layouts, with channels that are a multiple of {NARROW}"),
            ),
        }
    }
}
