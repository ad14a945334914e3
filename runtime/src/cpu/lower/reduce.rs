//! Folds, as loops that update a register for each component.

use std::sync::Arc;

use opforge_codegen::DType;
use opforge_codegen::ir::{Comparison, Fold, Id, Node, RealOp, ReduceOp, Rule, Type, Value, Var};
use opforge_codegen::transform::scan::Strand;

use super::{Binding, Kind, Lanes, Lowering};
use crate::cpu::code::{Instruction, PER_TILE, Register, Shape, Walk};
use crate::cpu::{columns, kernels, lanes};

/// A sum of reals adds this many terms in its own precision, then carries them to an `f64` total.
const BLOCK: i64 = 128;
/// A loop whose variable has this many more users than another's goes outside it.
const MANY_USERS: usize = 4;
/// The most values of a reduced variable that are columns at one time.
const WIDEST: usize = 1024;

/// A loop whose body is being lowered.
struct OpenLoop {
    walk: Walk,
    count: Lanes,
    extent: i64,
    body: usize,
}

/// The innermost body of a fold's loops.
struct Body {
    block: usize,
    /// Of the fold's result.
    placement: (usize, Shape),
    by_columns: bool,
    /// A loop runs to the largest count in the tile. These fail in the lanes that are done.
    live: Vec<Lanes>,
}

/// The registers that the loops of a fold leave.
enum Totals {
    State(Vec<Lanes>),
    /// A sum in `f64`, and the terms that are not yet carried to it.
    Wide(Lanes, Option<Lanes>),
}

impl Lowering<'_> {
    /// Lowers a fold once for all of its components.
    pub(super) fn last_state(&mut self, fold: Arc<Fold>, placement: (usize, Shape)) -> Vec<Lanes> {
        let key = (fold, placement.0);
        if let Some(state) = self.folds.get(&key) {
            return state.clone();
        }
        let state = self.fold(&key.0, placement);
        self.folds.insert(key, state.clone());
        state
    }

    fn fold(&mut self, fold: &Fold, placement: (usize, Shape)) -> Vec<Lanes> {
        let (block, shape) = placement;
        let mut over = fold.over.to_vec();
        let by_columns = columns::of_reduction(self.graph, fold).filter(|_| !shape.columns);
        if let Some(position) = by_columns {
            over[position..].rotate_left(1);
        } else if fold.op() == Some(ReduceOp::Sum) {
            // What only the outer loops decide is computed less often.
            let nodes = self.graph.reachable(&fold.body);
            let users = |var: Var| {
                nodes
                    .iter()
                    .filter(|&&id| self.graph.mentions(id, var))
                    .count()
            };
            let least = over.iter().map(|over| users(over.0)).min().unwrap_or(0);
            over.sort_by_cached_key(|over| users(over.0) <= least + MANY_USERS);
        }
        let counts: Vec<Lanes> = over.iter().map(|over| self.value(over.1)).collect();
        let first = fold.op().is_none().then(|| self.graph.first_state(fold));
        let first = self.values(&first.unwrap_or_default());
        let outer_bindings = self.bindings.len();
        let mut loops = Vec::new();
        for (at, (&(var, _), count)) in over.iter().zip(counts).enumerate() {
            loops.push(self.open_loop(var, count, by_columns.is_some() && at + 1 == over.len()));
        }
        let mut live = Vec::new();
        for (&(var, _), open) in over.iter().zip(&loops) {
            if open.count.register.shape != Shape::SCALAR {
                let position = self.graph.var(var);
                let sides = [self.value(position), open.count];
                live.push(self.apply(kernels::compare_ints(Comparison::Less), &sides, 1));
            }
        }

        let body = Body {
            block: loops[loops.len() - 1].body,
            placement,
            by_columns: by_columns.is_some(),
            live,
        };
        // The state is set before the loops, and varies within them.
        let copy = |from: Lanes| Lanes {
            block: body.block,
            ..self.copied(placement, from)
        };
        let state: Vec<Lanes> = first.into_iter().map(copy).collect();
        let (totals, waiting) = match &fold.rule {
            &Rule::Plain(op) => self.accumulate(fold, op, body),
            &Rule::Winner(op) => (self.contest(fold, op, state, body), None),
            Rule::Written(written) => {
                for (var, lanes) in self.graph.state_at(&written.state, &state) {
                    let (block, kind) = (body.block, Kind::Serial(lanes.register));
                    self.bindings.push(Binding { var, block, kind });
                }
                let next = self.values(&fold.body);
                (self.update(state, next, body), None)
            }
        };
        self.bindings.truncate(outer_bindings);
        self.close_loops(block, loops);
        self.blocks[block].extend(waiting.map(Instruction::Settle));
        match totals {
            Totals::State(state) => state,
            Totals::Wide(total, partial) => {
                if let Some(partial) = partial {
                    let carry = kernels::carry(self.graph.precision());
                    self.apply_into(block, total, carry, &[partial]);
                }
                vec![self.decode(DType::F64, total)]
            }
        }
    }

    /// Loops with these counts, in which `value` is added to the target's element at `position`.
    pub fn add(&mut self, over: &[(Var, Id)], dtype: DType, position: Id, mut value: Id) {
        let mut loops = Vec::new();
        for &(var, count) in over {
            let (lanes, at) = (self.value(count), self.graph.var(var));
            if lanes.register.shape != Shape::SCALAR {
                let is_live = self.graph.compare(Comparison::Less, at, count);
                value = self.graph.guarded(is_live, value);
            }
            loops.push(self.open_loop(var, lanes, false));
        }
        self.add_in(
            loops.last().map_or(PER_TILE, |open| open.body),
            dtype,
            position,
            value,
        );
        self.close_loops(PER_TILE, loops);
    }

    /// A loop over `step` that carries the `strands`. `visit` sees their states before each step.
    pub fn walk(&mut self, step: Var, strands: &[Strand], visit: impl FnOnce(&mut Self)) {
        let count = self.constant(Value::Int(self.graph.extent(step)), DType::I64);
        let first = Vec::from_iter(strands.iter().map(|strand| self.values(&strand.first)));
        let open = self.open_loop(step, count, false);
        let (position, mut state) = (self.binding(step), Vec::new());
        for (strand, first) in strands.iter().zip(first) {
            self.bindings.push(Binding {
                var: strand.step(),
                ..position
            });
            let parts = strand.first.iter().chain(&strand.next);
            let mut rows = Vec::from_iter(parts.flat_map(|&id| self.graph.free_vars(id)).copied());
            rows.retain(|&var| {
                strand
                    .state
                    .iter()
                    .all(|&own| !self.graph.mentions(own, var))
            });
            let shape = self.placement_of(&rows).1;
            for (var, from) in self.graph.state_at(&strand.state, &first) {
                let lanes = Lanes {
                    block: open.body,
                    ..self.copied((PER_TILE, shape), from)
                };
                let (block, kind) = (open.body, Kind::Serial(lanes.register));
                self.bindings.push(Binding { var, block, kind });
                state.push(lanes);
            }
        }
        let next = Vec::from_iter(strands.iter().flat_map(|strand| self.values(&strand.next)));
        self.carried = next.iter().map(|lanes| lanes.register.id).collect();
        visit(self);
        let body = Body {
            block: open.body,
            placement: (PER_TILE, Shape::FULL),
            by_columns: false,
            live: Vec::new(),
        };
        self.update(state, next, body);
        self.close_loops(PER_TILE, vec![open]);
    }

    /// The step of a plain sum or extremum, which is one kernel that works in place. Also gives
    /// the register for which taps may be waiting after the loops.
    fn accumulate(&mut self, fold: &Fold, op: ReduceOp, body: Body) -> (Totals, Option<Register>) {
        let (term, placement) = (fold.body[0], body.placement);
        let lane = self.lane_type(self.graph.ty(term));
        let identity = self.graph.identity(op, term);
        let real_sum = op == ReduceOp::Sum && self.graph.ty(term) == Type::Real;
        let wide = real_sum && (body.by_columns || columns::steps(self.graph, fold) > BLOCK as f64);
        let total = self.filled(placement, identity, if wide { DType::F64 } else { lane });
        let partial = (wide && !body.by_columns).then(|| self.filled(placement, identity, lane));
        let mut waiting = None;
        let factors = match *self.graph.node(term) {
            Node::RealOp(RealOp::Mul, a, b) if real_sum && body.live.is_empty() => Some([a, b]),
            _ => None,
        };
        if body.by_columns {
            let (kernel, operands) =
                match factors.filter(|both| both.iter().all(|&id| self.shape(id).columns)) {
                    Some(both) => (kernels::dot_rows(lane), self.values(&both)),
                    None => (
                        kernels::fold_rows(lane, op),
                        vec![self.term(term, body.live, identity)],
                    ),
                };
            self.blocks[body.block].push(Instruction::Fold {
                out: total.register,
                operands: operands.iter().map(|lanes| lanes.register).collect(),
                kernel,
            });
        } else if let Some([weight, run]) = factors.and_then(|both| self.as_tap(both, placement.1))
        {
            let [weight, run] = [weight, run].map(|id| self.value(id).register);
            let (sum, kernel) = (
                partial.unwrap_or(total).register,
                kernels::accumulate_product(lane),
            );
            self.blocks[body.block].push(Instruction::Tap {
                sum,
                weight,
                run,
                kernel,
            });
            waiting = Some(sum);
        } else {
            let (kernel, operands) = match factors {
                Some(both) => (kernels::accumulate_product(lane), self.values(&both)),
                None => {
                    let term = self.term(term, body.live, identity);
                    (kernels::accumulate(lane, op), vec![term])
                }
            };
            self.apply_into(body.block, partial.unwrap_or(total), kernel, &operands);
        }
        if let Some(partial) = partial {
            self.carry_blocks(body.block, total, partial, waiting);
        }
        match wide {
            true => (Totals::Wide(total, partial), waiting),
            false => (Totals::State(vec![total]), waiting),
        }
    }

    /// The factors as a scalar, and a read that has the sum's shape.
    fn as_tap(&self, [a, b]: [Id; 2], shape: Shape) -> Option<[Id; 2]> {
        let is_tap = |&[weight, run]: &[Id; 2]| {
            self.shape(weight) == Shape::SCALAR
                && self.shape(run) == shape
                && matches!(self.graph.node(run), Node::Load(..))
        };
        [[a, b], [b, a]]
            .into_iter()
            .find(is_tap)
            .filter(|_| shape.columns && self.graph.precision() == DType::F32)
    }

    /// The step of a winner, by one term or by the winner among the columns of each row.
    fn contest(&mut self, fold: &Fold, op: ReduceOp, best: Vec<Lanes>, mut body: Body) -> Totals {
        let lane = self.lane_type(self.graph.ty(fold.body[0]));
        let mut term = self.values(&fold.body);
        if body.by_columns {
            let (idle, live) = (self.graph.identities(fold), std::mem::take(&mut body.live));
            let values = self.masked(term[0], live.clone(), idle[0], lane);
            let extremum = self.along_rows(values, op, idle[0], lane, body.block);
            let standing = self.apply(kernels::standing(lane, op), &[term[0], extremum], 1);
            // None beats the extremum, so each standing is the condition that the term has it.
            let live = [live, vec![standing]].concat();
            let places = self.masked(term[1], live, idle[1], DType::I64);
            let place = self.along_rows(places, ReduceOp::Min, idle[1], DType::I64, body.block);
            term = vec![extremum, place];
        }
        let standing = self.apply(kernels::standing(lane, op), &[term[0], best[0]], 1);
        let is_before = self.apply(
            kernels::compare_ints(Comparison::Less),
            &[term[1], best[1]],
            1,
        );
        (body.live).push(self.apply(kernels::wins(), &[standing, is_before], 1));
        self.update(best, term, body)
    }

    /// The extremum of each row of `terms`.
    fn along_rows(
        &mut self,
        terms: Lanes,
        op: ReduceOp,
        identity: Value,
        lane: DType,
        block: usize,
    ) -> Lanes {
        let mut shape = terms.register.shape;
        shape.columns = false;
        let out = self.filled((block, shape), identity, lane);
        self.blocks[block].push(Instruction::Fold {
            out: out.register,
            operands: vec![terms.register],
            kernel: kernels::fold_rows(lane, op),
        });
        out
    }

    /// Gives the live lanes of all components their next values, at once.
    fn update(&mut self, state: Vec<Lanes>, next: Vec<Lanes>, body: Body) -> Totals {
        let live = (!body.live.is_empty()).then(|| self.all(body.live));
        // A component may be updated before another that takes its value, or that it makes live.
        let mut apart =
            |lanes: Lanes| match state.iter().any(|own| own.register.id == lanes.register.id) {
                true => self.copied((body.block, lanes.register.shape), lanes),
                false => lanes,
            };
        let (live, next) = (
            live.map(&mut apart),
            Vec::from_iter(next.into_iter().map(apart)),
        );
        for (&own, next) in state.iter().zip(next) {
            let size = own.register.size;
            match live {
                Some(live) => {
                    self.apply_into(body.block, own, lanes::overwrite(size), &[live, next])
                }
                None => self.apply_into(body.block, own, lanes::broadcast(size), &[next]),
            }
        }
        let (block, _) = body.placement;
        Totals::State(state.iter().map(|&own| Lanes { block, ..own }).collect())
    }

    fn values(&mut self, ids: &[Id]) -> Vec<Lanes> {
        ids.iter().map(|&id| self.value(id)).collect()
    }

    fn new_block(&mut self) -> usize {
        self.blocks.push(Vec::new());
        self.blocks.len() - 1
    }

    fn open_loop(&mut self, var: Var, count: Lanes, by_columns: bool) -> OpenLoop {
        let (body, extent) = (self.new_block(), self.graph.extent(var));
        let (walk, kind) = if by_columns {
            let width = WIDEST.min(extent as usize);
            self.reduced_width = self.reduced_width.max(width);
            let kind = Kind::Columns {
                divisor: 1,
                vars: 1,
            };
            (Walk::Columns(width), kind)
        } else {
            let position = self.allocate((body, Shape::SCALAR), 8).register;
            (Walk::Serial(position), Kind::Serial(position))
        };
        self.bindings.push(Binding {
            var,
            block: body,
            kind,
        });
        OpenLoop {
            walk,
            count,
            extent,
            body,
        }
    }

    /// Puts each loop in the body of the one before it, and the first in `block`.
    fn close_loops(&mut self, block: usize, mut loops: Vec<OpenLoop>) {
        while let Some(open) = loops.pop() {
            let instruction = Instruction::Loop {
                walk: open.walk,
                count: open.count.register,
                extent: open.extent,
                body: std::mem::take(&mut self.blocks[open.body]),
            };
            self.blocks[loops.last().map_or(block, |outer| outer.body)].push(instruction);
        }
    }

    /// A new register with `value` in every lane.
    fn filled(&mut self, placement: (usize, Shape), value: Value, dtype: DType) -> Lanes {
        let constant = self.constant(value, dtype);
        self.copied(placement, constant)
    }

    pub(super) fn copied(&mut self, placement: (usize, Shape), from: Lanes) -> Lanes {
        let out = self.allocate(placement, from.register.size);
        self.apply_into(
            out.block,
            out,
            lanes::broadcast(from.register.size),
            &[from],
        );
        out
    }

    /// `body` where all of `live` hold, and `identity` elsewhere.
    fn term(&mut self, body: Id, live: Vec<Lanes>, identity: Value) -> Lanes {
        let (term, lane) = (self.value(body), self.lane_type(self.graph.ty(body)));
        self.masked(term, live, identity, lane)
    }

    fn masked(&mut self, term: Lanes, live: Vec<Lanes>, identity: Value, lane: DType) -> Lanes {
        if live.is_empty() {
            return term;
        }
        let operands = [self.all(live), term, self.constant(identity, lane)];
        self.apply(lanes::select(lane.size()), &operands, lane.size())
    }

    /// Moves `partial` into `total` after every [`BLOCK`] runs of `block`.
    fn carry_blocks(
        &mut self,
        block: usize,
        total: Lanes,
        partial: Lanes,
        waiting: Option<Register>,
    ) {
        let precision = self.graph.precision();
        let counter = self.filled((total.block, Shape::SCALAR), Value::Int(0), DType::I64);
        let (zero, body) = (self.constant(Value::Real(0.0), precision), self.new_block());
        self.blocks[body].extend(waiting.map(Instruction::Settle));
        self.apply_into(body, total, kernels::carry(precision), &[partial]);
        self.apply_into(body, partial, lanes::broadcast(precision.size()), &[zero]);
        let body = std::mem::take(&mut self.blocks[body]);
        self.blocks[block].push(Instruction::Every {
            counter: counter.register,
            period: BLOCK,
            body,
        });
    }
}
