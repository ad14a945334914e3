//! The invariants of a kernel that hold whatever its data. The interpreter checks the rest.

use rustc_hash::FxHashSet;

use super::{Factor, Kernel, MatrixProduct, Statement, flattened};
use crate::ir::{Id, Interval, Node, Type, Var};
use crate::target::{Engine, Matrix, Target, VECTOR_BYTES};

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
            .and_then(|()| scope.body(&self.body))
            .map_err(|why| format!("a kernel is malformed: {why}\n{self}"))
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
            Statement::Increment(place) => place.is_shared(),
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
