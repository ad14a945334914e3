//! Lowers expressions to instructions, each in the outermost block that has its operands.

mod memory;
mod reduce;

use std::sync::Arc;

use opforge_codegen::DType;
use opforge_codegen::ir::{
    Comparison, Fold, Graph, Id, IntOp, Interval, Linear, Node, Rule, TensorId, Type, Unary, Value,
    Var,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::code::{
    Code, Instruction, Memory, PER_COLUMNS, PER_ROWS, PER_TILE, Register, SETUP, Shape,
};
use super::kernels;
use super::lanes::{self, Kernel};

/// A value's register, and the block that computes it.
#[derive(Clone, Copy)]
pub struct Lanes {
    register: Register,
    block: usize,
}

/// Where a variable takes its values.
#[derive(Clone, Copy)]
struct Binding {
    var: Var,
    block: usize,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    /// One at a time, from a loop: its position, or a component of its state.
    Serial(Register),
    /// The same in all rows of a tile, at this place among their variables.
    Outer(usize),
    /// Along the rows of the tile, at this place among their variables.
    Rows(usize),
    /// Along the columns, `divisor` lanes for each. They have `vars` in all.
    Columns { divisor: i64, vars: usize },
}

/// The operands that must be lowered before an expression can be.
type Missing = Vec<Id>;

pub struct Lowering<'a> {
    graph: &'a mut Graph,
    memories: FxHashMap<TensorId, Memory>,
    /// The expressions that must be computed exactly as the IR defines them.
    exact: FxHashSet<Id>,
    depths: FxHashMap<Id, usize>,
    /// The four blocks of the code, then the bodies of loops.
    blocks: Vec<Vec<Instruction>>,
    /// The innermost last.
    bindings: Vec<Binding>,
    lowered: FxHashMap<(Id, usize), Lanes>,
    /// Likewise the last states of folds.
    folds: FxHashMap<(Arc<Fold>, usize), Vec<Lanes>>,
    /// The elements from which a register was decoded, by its id.
    elements: FxHashMap<usize, (DType, Lanes)>,
    /// The registers that the next step of a walk starts from.
    carried: Vec<usize>,
    registers: usize,
    /// The most columns that a reduction takes at a time.
    reduced_width: usize,
}

pub struct Lowered {
    pub blocks: [Vec<Instruction>; 4],
    /// The most columns that a reduction in them takes at a time.
    pub reduced_width: usize,
}

impl Lowered {
    pub fn placed(self, [height, width]: [usize; 2]) -> Code {
        Code::new(self.blocks, height, width.max(self.reduced_width))
    }
}

/// The outermost block that runs whenever either of two does.
fn join(a: usize, b: usize) -> usize {
    match (a.min(b), a.max(b)) {
        (PER_COLUMNS, PER_ROWS) => PER_TILE,
        (_, inner) => inner,
    }
}

/// The expressions under `roots` in which an error of one bit can change an index or a branch.
pub fn decisive(graph: &Graph, roots: &[Id]) -> Vec<Id> {
    use Unary::{Ceil, Floor, Round, RoundTiesEven};
    let mut jumps = graph.reachable(roots);
    jumps.retain(|&id| match graph.node(id) {
        Node::Compare(..) | Node::ToInt(_) | Node::ToBits(_) => true,
        Node::Unary(op, _) => matches!(op, Floor | Ceil | Round | RoundTiesEven),
        Node::Fold(fold, _) => matches!(fold.rule, Rule::Winner(_)),
        _ => false,
    });
    graph.reachable(&jumps)
}

impl<'a> Lowering<'a> {
    /// Readies the lowering of `roots`, all of which are to be computed exactly if `exact`.
    pub fn new(
        graph: &'a mut Graph,
        memories: FxHashMap<TensorId, Memory>,
        roots: &[Id],
        exact: bool,
    ) -> Self {
        let nodes = graph.reachable(roots);
        let mut depths: FxHashMap<Id, usize> = FxHashMap::default();
        for &id in &nodes {
            let deepest = graph.node(id).operands().iter().map(|id| depths[id]).max();
            depths.insert(id, deepest.map_or(0, |depth| depth + 1));
        }
        let exact = if exact { nodes } else { decisive(graph, roots) };
        Lowering {
            graph,
            memories,
            exact: exact.into_iter().collect(),
            depths,
            blocks: (SETUP..=PER_TILE).map(|_| Vec::new()).collect(),
            bindings: Vec::new(),
            lowered: FxHashMap::default(),
            folds: FxHashMap::default(),
            elements: FxHashMap::default(),
            carried: Vec::new(),
            registers: 0,
            reduced_width: 1,
        }
    }

    /// Lays variables along the rows and the columns of the tile, the last fastest. The first `outer`
    /// of the rows' have one value in each tile.
    pub fn bind_axes(&mut self, rows: &[Var], outer: usize, columns: &[Var]) {
        for (at, &var) in rows.iter().enumerate() {
            let (block, kind) = if at < outer {
                (SETUP, Kind::Outer(at))
            } else {
                (PER_ROWS, Kind::Rows(at))
            };
            self.bindings.push(Binding { var, block, kind });
        }
        for (at, &var) in columns.iter().enumerate() {
            let kind = Kind::Columns {
                divisor: self.graph.points(&columns[at + 1..]),
                vars: columns.len(),
            };
            self.bindings.push(Binding {
                var,
                block: PER_COLUMNS,
                kind,
            });
        }
    }

    pub fn raise_if(&mut self, condition: Id) {
        let condition = self.value(condition).register;
        self.blocks[PER_TILE].push(Instruction::Raise(condition));
    }

    pub fn finish(mut self) -> Lowered {
        let blocks = std::array::from_fn(|block| std::mem::take(&mut self.blocks[block]));
        Lowered {
            blocks,
            reduced_width: self.reduced_width,
        }
    }

    fn binding(&self, var: Var) -> Binding {
        let found = self.bindings.iter().rfind(|binding| binding.var == var);
        *found.expect("a verified program binds its variables")
    }

    /// The block that computes an expression, and its shape.
    fn placement(&self, id: Id) -> (usize, Shape) {
        self.placement_of(self.graph.free_vars(id))
    }

    fn placement_of(&self, vars: &[Var]) -> (usize, Shape) {
        let bindings = vars.iter().map(|&var| self.binding(var));
        bindings.fold((SETUP, Shape::SCALAR), |(block, shape), binding| {
            let block = join(block, binding.block);
            match binding.kind {
                Kind::Serial(register) => (block, shape | register.shape),
                Kind::Outer(_) => (block, shape),
                Kind::Rows(_) => (block, shape | Shape::ROWS),
                Kind::Columns { .. } => (block, shape | Shape::COLUMNS),
            }
        })
    }

    fn shape(&self, id: Id) -> Shape {
        self.placement(id).1
    }

    fn lane_type(&self, ty: Type) -> DType {
        match ty {
            Type::Int => DType::I64,
            Type::Real => self.graph.precision(),
            Type::Bool => DType::U8,
        }
    }

    fn allocate(&mut self, (block, shape): (usize, Shape), size: usize) -> Lanes {
        let id = self.registers;
        self.registers += 1;
        let register = Register { id, shape, size };
        Lanes { register, block }
    }

    /// A new register, which `make` gives an instruction to fill.
    fn emit(
        &mut self,
        placement: (usize, Shape),
        size: usize,
        make: impl FnOnce(Register) -> Instruction,
    ) -> Lanes {
        let out = self.allocate(placement, size);
        self.blocks[out.block].push(make(out.register));
        out
    }

    fn apply(&mut self, kernel: Kernel, operands: &[Lanes], size: usize) -> Lanes {
        let out = self.allocate(placement_after(operands), size);
        self.apply_into(out.block, out, kernel, operands);
        out
    }

    fn apply_into(&mut self, block: usize, out: Lanes, kernel: Kernel, operands: &[Lanes]) {
        self.blocks[block].push(Instruction::Apply {
            out: out.register,
            operands: operands.iter().map(|lanes| lanes.register).collect(),
            kernel,
        });
    }

    fn constant(&mut self, value: Value, dtype: DType) -> Lanes {
        let mut bytes = Vec::new();
        value.encode(dtype, &mut bytes);
        let make = |out| Instruction::Constant(out, bytes);
        self.emit((SETUP, Shape::SCALAR), dtype.size(), make)
    }

    /// Lowers an expression, with a stack of its own so that depth costs none of the thread's.
    fn value(&mut self, root: Id) -> Lanes {
        let mut pending = vec![root];
        while let Some(&id) = pending.last() {
            let key = (id, self.placement(id).0);
            if self.lowered.contains_key(&key) {
                pending.pop();
                continue;
            }
            match self.lower(id) {
                Ok(lanes) => {
                    self.lowered.insert(key, lanes);
                }
                Err(mut missing) => {
                    // The deepest goes first, so that few values wait in registers meanwhile.
                    missing.sort_by_key(|id| self.depths.get(id));
                    pending.extend(missing);
                }
            }
        }
        self.lowered[&(root, self.placement(root).0)]
    }

    fn ready(&self, ids: &[Id]) -> Result<Vec<Lanes>, Missing> {
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for &id in ids {
            match self.lowered.get(&(id, self.placement(id).0)) {
                Some(&lanes) => found.push(lanes),
                None => missing.push(id),
            }
        }
        if missing.is_empty() {
            Ok(found)
        } else {
            Err(missing)
        }
    }

    /// Emits the instructions of one node, or nothing if an operand is missing.
    fn lower(&mut self, id: Id) -> Result<Lanes, Missing> {
        let precision = self.graph.precision();
        let lane = self.lane_type(self.graph.ty(id));
        let (node, size, placement) =
            (self.graph.node(id).clone(), lane.size(), self.placement(id));
        if let Some(value) = self.graph.as_constant(id) {
            return Ok(self.constant(value, lane));
        }
        let kernel = match node {
            Node::Var(var) | Node::State(var) => return Ok(self.variable(var)),
            Node::IntArg(at) => {
                return Ok(self.emit(placement, size, |out| Instruction::IntArg(out, at as usize)));
            }
            Node::RealArg(at) => {
                return Ok(self.emit(placement, size, |out| {
                    Instruction::RealArg(out, at as usize)
                }));
            }
            Node::Linear(sum) => return self.linear(&sum),
            Node::All(parts) => {
                let parts = self.ready(&parts)?;
                return Ok(self.all(parts));
            }
            Node::AtLeast(x, bound) => return self.compare(Comparison::LessOrEqual, bound, x),
            Node::Equals(x, value) => return self.compare(Comparison::Equal, value, x),
            Node::Load(tensor, index) => return self.load(tensor, index[0]),
            Node::Fold(fold, component) => return Ok(self.last_state(fold, placement)[component]),
            Node::Wrap(dtype, x) | Node::Round(dtype, x) => {
                let elements = self.encode(dtype, self.ready(&[x])?[0]);
                return Ok(self.decode(dtype, elements));
            }
            Node::FromBits(dtype, x) => {
                let bits = self.ready(&[x])?[0];
                let elements = self.convert(kernels::truncate(dtype.size()), bits, dtype.size());
                return Ok(self.decode(dtype, elements));
            }
            Node::Select(condition, then, otherwise) => {
                match self.guarded_load(condition, then, otherwise)? {
                    Some(lanes) => return Ok(lanes),
                    None => lanes::select(size),
                }
            }
            Node::IntOp(op, x, _) => {
                let by_constant = self.graph.as_by_constant(op, id);
                let division = by_constant.filter(|_| matches!(op, IntOp::Div | IntOp::Mod));
                let range = self.graph.range(x);
                match division.and_then(|(_, by)| kernels::int_by_constant(op, by, range)) {
                    Some(kernel) => return Ok(self.apply(kernel, &self.ready(&[x])?, size)),
                    None => kernels::int_binary(op),
                }
            }
            Node::ToInt(_) => kernels::to_int(precision),
            Node::ToBits(_) => kernels::to_bits(precision),
            Node::ToReal(_) => kernels::to_real(precision),
            Node::Unary(op, _) => kernels::real_unary(precision, op, self.exact.contains(&id)),
            Node::RealOp(op, ..) => kernels::real_binary(precision, op),
            Node::MulAdd(..) => kernels::mul_add(precision),
            Node::Compare(comparison, a, _) => match self.graph.ty(a) {
                Type::Real => kernels::compare_reals(precision, comparison),
                _ => kernels::compare_ints(comparison),
            },
            Node::Overflows(op, ..) => kernels::overflows(op),
            Node::Not(_) => kernels::not(),
            Node::Int(_) | Node::Real(_) | Node::Bool(_) | Node::External(_) => {
                unreachable!("constants are done, and a program has no external values")
            }
        };
        let operands = self.ready(&node.operands())?;
        Ok(self.apply(kernel, &operands, size))
    }

    fn variable(&mut self, var: Var) -> Lanes {
        let Binding { block, kind, .. } = self.binding(var);
        let extent = self.graph.extent(var) as usize;
        match kind {
            Kind::Serial(register) => Lanes { register, block },
            Kind::Outer(place) => self.emit((block, Shape::SCALAR), 8, |out| {
                Instruction::RowCoordinate(out, place)
            }),
            Kind::Rows(place) => self.emit((block, Shape::ROWS), 8, |out| {
                Instruction::RowCoordinate(out, place)
            }),
            Kind::Columns { divisor, .. } => {
                self.emit((block, Shape::COLUMNS), 8, |out| Instruction::Coordinate {
                    out,
                    divisor: divisor as usize,
                    extent,
                })
            }
        }
    }

    /// Adds the terms that vary least first, so that the partial sums are small and hoisted.
    fn linear(&mut self, sum: &Linear) -> Result<Lanes, Missing> {
        let (terms, coefficients): (Vec<Id>, Vec<i64>) = sum.terms.iter().copied().unzip();
        let mut terms: Vec<_> = self.ready(&terms)?.into_iter().zip(coefficients).collect();
        terms.sort_by_key(|(term, _)| (term.block, term.register.shape));
        let mut total = match (sum.constant, terms[0]) {
            (0, (_, 1)) => terms.remove(0).0,
            _ => self.constant(Value::Int(sum.constant), DType::I64),
        };
        for (term, coefficient) in terms {
            total = self.apply(kernels::add_multiple(coefficient), &[total, term], 8);
        }
        Ok(total)
    }

    fn all(&mut self, mut parts: Vec<Lanes>) -> Lanes {
        parts.sort_by_key(|part| (part.register.shape, part.block));
        let both = |so_far, &part| self.apply(kernels::and(), &[so_far, part], 1);
        parts[1..].iter().fold(parts[0], both)
    }

    /// The terms of `x` that do not vary along the columns, with its constant, and those that do.
    fn split_by_columns(&mut self, x: Id) -> (Id, Id) {
        let sum = self.graph.as_linear(x);
        let varies = |term: &&(Id, i64)| self.shape(term.0).columns;
        let (columns, rest): (Vec<_>, Vec<_>) = sum.terms.iter().partition(varies);
        let rest = self.graph.linear(&rest, sum.constant);
        (rest, self.graph.linear(&columns, 0))
    }

    /// Compares a constant with `x`, as `k - rest` with `columns`: no sum fills the whole tile.
    fn compare(&mut self, comparison: Comparison, k: i64, x: Id) -> Result<Lanes, Missing> {
        let modest = Interval::new(i64::MIN / 4, i64::MAX / 4);
        let (rest, columns) = self.split_by_columns(x);
        let exact = [rest, columns].map(|part| self.graph.range(part).within(modest));
        let sides = if exact == [true; 2] && modest.contains(k) && self.shape(x).columns {
            [self.graph.linear(&[(rest, -1)], k), columns]
        } else {
            [self.graph.int(k), x]
        };
        let sides = self.ready(&sides)?;
        Ok(self.apply(kernels::compare_ints(comparison), &sides, 1))
    }

    fn convert(&mut self, kernel: Option<Kernel>, from: Lanes, size: usize) -> Lanes {
        kernel.map_or(from, |kernel| self.apply(kernel, &[from], size))
    }

    fn decode(&mut self, dtype: DType, elements: Lanes) -> Lanes {
        let kernel = kernels::decode(self.graph.precision(), dtype);
        let lanes = self.convert(kernel, elements, self.lane_type(Type::of(dtype)).size());
        if dtype.size() < lanes.register.size {
            self.elements.insert(lanes.register.id, (dtype, elements));
        }
        lanes
    }

    fn encode(&mut self, dtype: DType, lanes: Lanes) -> Lanes {
        match self.elements.get(&lanes.register.id) {
            Some(&(held, elements)) if held == dtype => elements,
            _ => {
                let kernel = kernels::encode(self.graph.precision(), dtype);
                self.convert(kernel, lanes, dtype.size())
            }
        }
    }
}

/// The block and the shape of a value computed from `operands`.
fn placement_after(operands: &[Lanes]) -> (usize, Shape) {
    let widen =
        |(block, shape), lanes: &Lanes| (join(block, lanes.block), shape | lanes.register.shape);
    operands.iter().fold((SETUP, Shape::SCALAR), widen)
}
