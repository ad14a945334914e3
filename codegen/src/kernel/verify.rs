//! The invariants of a kernel that hold whatever its data. The interpreter checks the rest.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::{Bulk, Factor, Kernel, MatrixProduct, Space, Statement, flattened};
use crate::DType;
use crate::ir::{Id, Interval, Node, Type, Var};
use crate::target::{Engine, Matrix, REGISTERS, Target, VECTOR_BYTES};

type Verdict = Result<(), &'static str>;

fn require(holds: bool, otherwise: &'static str) -> Verdict {
    holds.then_some(()).ok_or(otherwise)
}

impl Kernel {
    /// Describes the first broken invariant, if any.
    pub fn verify(&self, target: Target) -> Result<(), String> {
        let mut scope = Scope {
            kernel: self,
            target,
            vars: vec![self.block, self.thread],
            values: self.constants.iter().map(|&(id, _)| id).collect(),
            own: FxHashSet::default(),
        };
        let fits = self.shared_bytes() <= target.shared_bytes.into();
        require(fits, "it has too much shared memory")
            .and(require(
                !self.diverges(),
                "some threads could miss a meeting",
            ))
            .and(require(
                self.blocks() % self.peers == 0 && self.cluster.min(self.peers) == 1,
                "its blocks do not make whole clusters",
            ))
            .and_then(|()| self.verify_roles(&self.body, 0..self.threads()))
            .and_then(|()| scope.body(&self.body))
            .map_err(|why| format!("a kernel is malformed: {why}\n{self}"))
    }

    /// `body` is that of the kernel or of a role, which has `threads`.
    fn verify_roles(&self, body: &[Statement], mut threads: Range<i64>) -> Verdict {
        let (opening, roles) = body.split_at(body.iter().take_while(|s| !s.is_role()).count());
        let is_hidden = flattened(opening).into_iter().any(Statement::is_role);
        require(!is_hidden, "a role is within a loop or a region")?;
        let mut in_use = self.threads() * self.registers_at_start();
        for role in roles {
            let Statement::Role {
                threads: own,
                registers,
                body,
            } = role
            else {
                return Err("a statement follows a role");
            };
            let is_free = threads.start <= own.start && own.end <= threads.end;
            require(is_free, "a role's threads are another's")?;
            threads.start = own.end;
            let meets = |each: &Statement| matches!(each, Statement::Barrier);
            let meets = flattened(body).into_iter().any(meets);
            require(!meets, "a role waits for the whole block")?;
            if let Some(registers) = registers {
                let group = Engine::Wgmma.team();
                let is_whole = own.start % group == 0 && own.end % group == 0;
                require(is_whole, "a part of four warps changes its registers")?;
                in_use += (own.end - own.start) * (registers - self.registers_at_start());
            }
            self.verify_roles(body, own.clone())?;
        }
        require(in_use <= REGISTERS, "roles wait for registers for ever")
    }

    /// Whether some threads could miss a collective statement, by leaving a loop early or staying
    /// out of a region.
    pub fn diverges(&self) -> bool {
        flattened(&self.body).into_iter().any(|statement| {
            let deciding = match *statement {
                Statement::Loop { count, .. } => [count; 2],
                Statement::Region { value, limit, .. } => [value, limit],
                _ => return false,
            };
            deciding
                .iter()
                .any(|&id| self.graph.mentions(id, self.thread))
                && (flattened(statement.body()).into_iter()).any(Statement::is_collective)
        })
    }

    /// Whether the blocks of a cluster would fill an array more than once, which their signals cannot count.
    pub fn repeats_exchanges(&self) -> bool {
        let mut within = self.body.iter().flat_map(|each| flattened(each.body()));
        self.cluster > 1 && within.any(|each| matches!(each, Statement::Barrier))
    }
}

struct Scope<'a> {
    kernel: &'a Kernel,
    target: Target,
    vars: Vec<Var>,
    values: FxHashSet<Id>,
    /// The values that this body defines itself, and so may overwrite.
    own: FxHashSet<Id>,
}

impl<'a> Scope<'a> {
    fn inner(&self, var: Var) -> Scope<'a> {
        Scope {
            vars: [&self.vars[..], &[var]].concat(),
            values: self.values.clone(),
            own: FxHashSet::default(),
            ..*self
        }
    }

    fn define(&mut self, ids: impl IntoIterator<Item = Id>) {
        for id in ids {
            self.values.insert(id);
            self.own.insert(id);
        }
    }

    fn sees(&self, ids: impl IntoIterator<Item = Id>) -> Verdict {
        let visible = |id: Id| match self.kernel.graph.node(id) {
            Node::Var(var) => self.vars.contains(var),
            Node::Int(_) | Node::Real(_) | Node::Bool(_) => true,
            Node::IntArg(_) | Node::RealArg(_) => true,
            _ => self.values.contains(&id),
        };
        require(ids.into_iter().all(visible), "a value is out of scope")
    }

    fn body(&mut self, statements: &[Statement]) -> Verdict {
        statements.iter().try_for_each(|each| self.statement(each))
    }

    fn statement(&mut self, statement: &Statement) -> Verdict {
        let graph = &self.kernel.graph;
        match statement {
            Statement::Loop {
                var,
                count,
                accumulators,
                body,
                ..
            } => {
                self.sees(accumulators.iter().map(|sum| sum.initial).chain([*count]))?;
                let mut inner = self.inner(*var);
                inner.define(accumulators.iter().map(|sum| sum.current));
                inner.body(body)?;
                inner.sees(accumulators.iter().map(|sum| sum.next))?;
            }
            Statement::Region {
                var, limit, body, ..
            } => {
                self.sees(statement.uses(graph))?;
                let allowed = Interval::new(0, graph.extent(*var));
                require(graph.range(*limit).within(allowed), "a limit is too wide")?;
                self.inner(*var).body(body)?;
            }
            Statement::Role { body, .. } => self.inner(self.kernel.thread).body(body)?,
            Statement::Multiply(matrix, products) => {
                return (products.iter()).try_for_each(|product| self.multiply(*matrix, product));
            }
            _ => self.sees(statement.uses(graph))?,
        }
        require(self.is_well_formed(statement), "a statement is ill-typed")?;
        self.define(statement.defines());
        Ok(())
    }

    fn multiply(&mut self, matrix: Matrix, product: &MatrixProduct) -> Verdict {
        require(self.target.has(matrix), "the target lacks an instruction")?;
        for (side, factor) in product.factors.iter().enumerate() {
            self.sees(factor.uses())?;
            let fits = match factor {
                Factor::Registers(values) => {
                    values.len() as i64 == matrix.factor(side).len()
                        && (matrix.engine, side) != (Engine::Wgmma, 1)
                }
                Factor::Shared { start, panel } => {
                    matrix.engine == Engine::Wgmma
                        && start.is_shared()
                        && self.kernel.dtype(start.space) == matrix.element
                        && (panel.is_none() || matrix.element.size() == 2)
                }
            };
            require(fits, "a factor does not fit its instruction")?;
        }
        let counts = [product.sums.len(), product.results.len()];
        let wanted = matrix.sums().len() as usize;
        require(counts == [wanted; 2], "sums do not fit their instruction")?;
        for &sum in &product.sums {
            self.sees([sum])?;
            if let Node::External(_) = self.kernel.graph.node(sum) {
                require(self.own.remove(&sum), "an outer sum is overwritten")?;
                self.values.remove(&sum);
            }
        }
        self.define(product.results.iter().copied());
        Ok(())
    }

    fn is_well_formed_bulk(&self, bulk: &Bulk) -> bool {
        let (kernel, mut places) = (self.kernel, bulk.places());
        if let Some(corner) = bulk.corner() {
            let (window, tile) = (&corner.window, places.remove(0));
            let dtype = kernel.dtype(Space::Global(window.tensor));
            let is_aligned = |elements: i64| elements * dtype.size() as i64 % VECTOR_BYTES == 0;
            let [first, others @ ..] = &window.dimensions[..] else {
                return false;
            };
            let fits = tile.is_shared()
                && kernel.dtype(tile.space) == dtype
                && first.stride == 1
                && (1..5).contains(&others.len())
                && others.iter().all(|other| is_aligned(other.stride))
                && is_aligned(window.start)
                && (1..=256).contains(&window.lines)
                && corner.at.len() == window.dimensions.len();
            if !fits {
                return false;
            }
        }
        self.target.copies_boxes()
            && (places.iter()).all(|at| at.is_shared() && kernel.dtype(at.space) == DType::I64)
    }

    fn is_well_formed(&self, statement: &Statement) -> bool {
        let kernel = self.kernel;
        let graph = &kernel.graph;
        let is_vector = |space, len: usize| {
            len.is_power_of_two() && len * kernel.dtype(space).size() <= VECTOR_BYTES as usize
        };
        let are_elements = |space, ids: &[Id]| {
            (ids.iter()).all(|&id| graph.ty(id) == Type::of(kernel.dtype(space)))
        };
        match *statement {
            Statement::Let(id) => !matches!(
                graph.node(id),
                Node::Load(..) | Node::Fold(..) | Node::State(_) | Node::External(_)
            ),
            Statement::Read(place, ref elements) => {
                is_vector(place.space, elements.len())
                    && are_elements(place.space, &statement.defines())
            }
            Statement::Write(place, ref values) => {
                is_vector(place.space, values.len()) && are_elements(place.space, values)
            }
            Statement::Prefetch(place) => !place.is_shared(),
            Statement::Increment(place) => place.is_shared(),
            Statement::Raise(place, _) => {
                !place.is_shared() && kernel.dtype(place.space) == DType::I32
            }
            Statement::Post(place, _) | Statement::Collect(place, _) => {
                !place.is_shared() && kernel.dtype(place.space) == DType::I64
            }
            Statement::Bulk(ref bulk) => self.is_well_formed_bulk(bulk),
            Statement::Copy { to, from, len, .. } => {
                let dtype = kernel.dtype(from.space);
                self.target.copies_asynchronously()
                    && (to.is_shared(), from.is_shared()) == (true, false)
                    && kernel.dtype(to.space) == dtype
                    && is_vector(to.space, len as usize)
                    && len as usize * dtype.size() >= 4
            }
            Statement::ReadMatrices {
                row,
                transposed,
                ref elements,
            } => {
                let size = kernel.dtype(row.space).size();
                row.is_shared() && elements.len() * size == 16 && (!transposed || size == 2)
            }
            Statement::Vote { condition, .. }
            | Statement::Fault {
                when: condition, ..
            } => graph.ty(condition) == Type::Bool,
            Statement::Loop {
                ref accumulators, ..
            } => accumulators.iter().all(|sum| {
                [sum.initial, sum.next, sum.result].map(|id| graph.ty(id))
                    == [graph.ty(sum.current); 3]
            }),
            _ => true,
        }
    }
}
