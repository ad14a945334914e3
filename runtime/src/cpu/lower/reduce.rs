//! Reductions, as loops that accumulate into a register.

use opforge_codegen::DType;
use opforge_codegen::ir::{Comparison, Id, Node, RealOp, Reduce, ReduceOp, Type, Value, Var};

use super::{Binding, Kind, Lanes, Lowering};
use crate::cpu::code::{Instruction, Shape, Walk};
use crate::cpu::{columns, kernels, lanes};

/// A sum of reals adds this many terms in its own precision, then carries them to an `f64` total.
const BLOCK: i64 = 128;
/// The most values of a reduced variable that are columns at one time.
const WIDEST: usize = 1024;

/// A loop whose body is being lowered.
struct OpenLoop {
    walk: Walk,
    count: Lanes,
    extent: i64,
    body: usize,
}

impl Lowering<'_> {
    pub(super) fn reduce(&mut self, reduce: &Reduce, placement: (usize, Shape)) -> Lanes {
        let (block, shape) = placement;
        let mut over = reduce.over.to_vec();
        let by_columns = columns::of_reduction(self.graph, reduce).filter(|_| !shape.columns);
        if let Some(position) = by_columns {
            over[position..].rotate_left(1);
        }
        let counts: Vec<Lanes> = over.iter().map(|over| self.value(over.1)).collect();
        let outer_bindings = self.bindings.len();
        let mut loops = Vec::new();
        for (at, (&(var, _), count)) in over.iter().zip(counts).enumerate() {
            loops.push(self.open_loop(var, count, by_columns.is_some() && at + 1 == over.len()));
        }

        let lane = self.lane_type(self.graph.ty(reduce.body));
        let identity = self.graph.identity(reduce.op, reduce.body);
        let innermost = loops[loops.len() - 1].body;
        let real_sum = reduce.op == ReduceOp::Sum && self.graph.ty(reduce.body) == Type::Real;
        let long = columns::steps(self.graph, reduce) > BLOCK as f64;
        // A loop runs to the largest count in the tile, so lanes that are done take the identity.
        let mut live = Vec::new();
        for (&(var, _), open) in over.iter().zip(&loops) {
            if open.count.register.shape != Shape::SCALAR {
                let position = self.graph.var(var);
                let sides = [self.value(position), open.count];
                live.push(self.apply(kernels::compare_ints(Comparison::Less), &sides, 1));
            }
        }

        let wide = (real_sum && (long || by_columns.is_some())).then_some(DType::F64);
        let total = self.filled(placement, identity, wide.unwrap_or(lane));
        let mut partial = None;
        if by_columns.is_some() {
            let operand = self.term(reduce.body, live, identity).register;
            self.blocks[innermost].push(Instruction::Fold {
                out: total.register,
                operand,
                kernel: kernels::fold_rows(lane, reduce.op),
            });
        } else {
            partial = wide.map(|_| self.filled(placement, identity, lane));
            let (kernel, operands) = match *self.graph.node(reduce.body) {
                Node::RealOp(RealOp::Mul, a, b) if real_sum && live.is_empty() => (
                    kernels::accumulate_product(lane),
                    vec![self.value(a), self.value(b)],
                ),
                _ => {
                    let term = self.term(reduce.body, live, identity);
                    (kernels::accumulate(lane, reduce.op), vec![term])
                }
            };
            self.apply_into(innermost, partial.unwrap_or(total), kernel, &operands);
            if let Some(partial) = partial {
                self.carry_blocks(innermost, total, partial);
            }
        }

        self.bindings.truncate(outer_bindings);
        self.close_loops(block, loops);
        if let Some(partial) = partial {
            self.apply_into(block, total, kernels::carry(lane), &[partial]);
        }
        wide.map_or(total, |wide| self.decode(wide, total))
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
            let kind = Kind::Axis {
                shape: Shape::COLUMNS,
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
        let (constant, size) = (self.constant(value, dtype), dtype.size());
        let out = self.allocate(placement, size);
        self.apply_into(out.block, out, lanes::broadcast(size), &[constant]);
        out
    }

    /// `body` where all of `live` hold, and `identity` elsewhere.
    fn term(&mut self, body: Id, live: Vec<Lanes>, identity: Value) -> Lanes {
        let (term, lane) = (self.value(body), self.lane_type(self.graph.ty(body)));
        if live.is_empty() {
            return term;
        }
        let operands = [self.all(live), term, self.constant(identity, lane)];
        self.apply(lanes::select(lane.size()), &operands, lane.size())
    }

    /// Moves `partial` into `total` after every [`BLOCK`] runs of `block`.
    fn carry_blocks(&mut self, block: usize, total: Lanes, partial: Lanes) {
        let precision = self.graph.precision();
        let counter = self.filled((total.block, Shape::SCALAR), Value::Int(0), DType::I64);
        let (zero, body) = (self.constant(Value::Real(0.0), precision), self.new_block());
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
