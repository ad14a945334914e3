//! Ends a kernel's threads, blocks and loops at the launch's lengths.
//!
//! A kernel is lowered for the longest lengths of its class, with a guard on each write and term.
//! Work is skipped where the lengths alone make all of its guards fail, so no result changes.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Id, IntOp, Node, RealOp, Var};
use crate::kernel::{Accumulator, Kernel, Statement, flattened};

/// Work under more distinct conditions than this is not worth a test.
const MOST_CONDITIONS: usize = 4;

pub fn shorten(kernel: &mut Kernel) {
    let Kernel {
        graph,
        block,
        thread,
        body,
        ..
    } = kernel;
    let is_region = |statement: &Statement| matches!(statement, Statement::Region { .. });
    // The regions of a kernel of lone threads each end by themselves.
    if !body.iter().any(is_region) {
        let guards = guards(body, false);
        if let Some(needed) = needed(graph, &guards, &|var| var == *block) {
            let (blocks, var) = (
                graph.int(graph.extent(*block)),
                graph.new_var(graph.extent(*block)),
            );
            *body = vec![Statement::Region {
                var,
                value: graph.var(*block),
                limit: graph.guarded(needed, blocks),
                body: std::mem::take(body),
            }];
        }
    }
    let scope = Scope {
        thread: *thread,
        vars: vec![*block, *thread],
        computed: FxHashSet::default(),
    };
    scope.shorten(graph, body);
}

#[derive(Clone)]
struct Scope {
    thread: Var,
    vars: Vec<Var>,
    computed: FxHashSet<Id>,
}

impl Scope {
    fn shorten(mut self, g: &mut Graph, statements: &mut Vec<Statement>) {
        for mut statement in std::mem::take(statements) {
            if matches!(statement, Statement::Let(id) if self.computed.contains(&id)) {
                continue;
            }
            if let Statement::Loop { var, .. } | Statement::Region { var, .. } = statement {
                let end = self.end(g, &statement);
                compute(g, end, &mut self.computed, statements);
                if let Statement::Loop { count, body, .. }
                | Statement::Region {
                    limit: count, body, ..
                } = &mut statement
                {
                    *count = end;
                    let mut inner = self.clone();
                    inner.vars.push(var);
                    inner.shorten(g, body);
                }
            }
            self.computed.extend(statement.defines());
            statements.push(statement);
        }
    }

    /// The count of a loop, or the limit of a region, cut to what the lengths leave.
    fn end(&self, g: &mut Graph, statement: &Statement) -> Id {
        let inner = flattened(statement.body());
        let together = inner.iter().any(|each| each.is_collective());
        let in_scope = |var: Var| self.vars.contains(&var) && !(together && var == self.thread);
        match *statement {
            Statement::Region {
                var,
                value,
                limit,
                ref body,
            } => match needed(g, &guards(body, false), &|other| other == var) {
                Some(needed) => {
                    let needed = g.substitute(needed, &[(var, value)]);
                    g.guarded(needed, limit)
                }
                None => limit,
            },
            Statement::Loop {
                var,
                count,
                ref accumulators,
                ref body,
                ..
            } => {
                let mut conditions = guards(body, true);
                let sums = inner.iter().flat_map(|each| match each {
                    Statement::Loop { accumulators, .. } => &accumulators[..],
                    _ => &[],
                });
                let sums = sums.map(|sum| (sum.result, *sum)).collect();
                for sum in accumulators {
                    if changes(g, &sums, sum.next, sum.current, &mut conditions).is_none() {
                        return count;
                    }
                }
                let weakest = weakest(g, &conditions, &|other| other == var || in_scope(other));
                let limits = weakest.and_then(|weakest| {
                    let limit = |condition: Id| g.limit(condition, var, &in_scope);
                    weakest.into_iter().map(limit).collect::<Option<Vec<Id>>>()
                });
                let most = limits
                    .into_iter()
                    .flatten()
                    .reduce(|a, b| g.int_op(IntOp::Max, a, b));
                most.map_or(count, |most| g.int_op(IntOp::Min, count, most))
            }
            _ => unreachable!("only loops and regions end"),
        }
    }
}

/// Appends the statements that give `root`, short of those whose values are `computed`.
pub(super) fn compute(
    g: &Graph,
    root: Id,
    computed: &mut FxHashSet<Id>,
    statements: &mut Vec<Statement>,
) {
    let mut missing = Vec::new();
    let mut pending = vec![root];
    while let Some(id) = pending.pop() {
        let operands = g.node(id).operands();
        if !operands.is_empty() && computed.insert(id) {
            missing.push(id);
            pending.extend(operands);
        }
    }
    missing.sort_unstable();
    statements.extend(missing.into_iter().map(Statement::Let));
}

/// The guards of what the statements do that can be seen after them.
fn guards(statements: &[Statement], in_shared_memory: bool) -> Vec<Id> {
    let guard = |statement: &Statement| match *statement {
        Statement::Write(place, _) if in_shared_memory || !place.is_shared() => Some(place.guard),
        Statement::Fault { when, .. } => Some(when),
        _ => None,
    };
    flattened(statements)
        .into_iter()
        .filter_map(guard)
        .collect()
}

/// A condition on the variables that `keep` accepts, without which no guard holds.
fn needed(g: &mut Graph, guards: &[Id], keep: &dyn Fn(Var) -> bool) -> Option<Id> {
    let weakest = weakest(g, guards, keep).filter(|weakest| !weakest.is_empty())?;
    Some(g.any(weakest))
}

/// What each condition asks of the lengths, without those that ask more than another does.
fn weakest(g: &mut Graph, conditions: &[Id], keep: &dyn Fn(Var) -> bool) -> Option<Vec<Id>> {
    let mut weakest: Vec<Id> = Vec::new();
    for &condition in conditions {
        let implied = g.implied_by_lengths(condition, keep);
        let mut follows = |weak: Id, strong: Id| {
            let open = g.given(weak, strong);
            g.as_bool(open) == Some(true)
        };
        if !weakest.iter().any(|&other| follows(other, implied)) {
            weakest.retain(|&other| !follows(implied, other));
            weakest.push(implied);
        }
        if g.as_bool(implied) == Some(true) {
            return None;
        }
    }
    (weakest.len() <= MOST_CONDITIONS).then_some(weakest)
}

/// Adds conditions of which one holds wherever `next` differs from `current`, if it has that form.
fn changes(
    g: &Graph,
    inner_sums: &FxHashMap<Id, Accumulator>,
    mut next: Id,
    current: Id,
    conditions: &mut Vec<Id>,
) -> Option<()> {
    while next != current {
        let (condition, before) = match *g.node(next) {
            Node::Select(condition, _, before) => (condition, before),
            Node::RealOp(op, a, b) => {
                let identity = match op {
                    RealOp::Add => 0.0,
                    RealOp::Max => f64::NEG_INFINITY,
                    RealOp::Min => f64::INFINITY,
                    _ => return None,
                };
                [(b, a), (a, b)]
                    .into_iter()
                    .find_map(|(term, before)| match *g.node(term) {
                        Node::Select(condition, _, idle) if g.as_real(idle) == Some(identity) => {
                            Some((condition, before))
                        }
                        _ => None,
                    })?
            }
            _ => {
                let inner = inner_sums.get(&next)?;
                changes(g, inner_sums, inner.next, inner.current, conditions)?;
                next = inner.initial;
                continue;
            }
        };
        conditions.push(condition);
        next = before;
    }
    Some(())
}
