//! Tensor expressions, and reading and scattering their elements.

use super::cut::Terms;
use super::shapes::{Declared, product};
use super::state::{Binder, Result, Shape, Val};
use crate::DType;
use crate::front::decl::tree::{AxisParam, Expr, ExprId, Index, Loop, Slot, Statement, TensorSpec};
use crate::ir::{Comparison, Id, Length, Source, TensorId, Type, Var};
use crate::transform::{self, Entries};

/// The declared type of a tensor to be made, and its name.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub spec: &'a TensorSpec,
    /// `None` for a result of the op.
    pub name: Option<&'a str>,
}

impl Wanted<'_> {
    fn what(&self) -> String {
        self.name
            .map_or("the result".to_owned(), |name| format!("`{name}`"))
    }
}

/// The tensor whose entries are being evaluated.
#[derive(Clone, Default)]
pub(super) struct Target {
    pub shape: Shape,
    /// The parts in which it holds its axes.
    pub stored: Vec<Vec<Length>>,
    pub what: String,
}

/// One index or part of an index, the size that it must stay within, and its axis.
type Coordinate = (Id, Id, usize);

impl<'a> Binder<'a> {
    pub fn top_level(&mut self, statements: &'a [Statement]) -> Result<()> {
        statements.iter().try_for_each(|statement| {
            self.statement(statement)?;
            self.flush_faults()
        })
    }

    pub fn name_tensors(
        &mut self,
        names: &[Slot],
        specs: &'a [TensorSpec],
        value: ExprId,
    ) -> Result<()> {
        let wanted = names.iter().zip(specs).map(|(&slot, spec)| Wanted {
            spec,
            name: Some(self.name(slot)),
        });
        let wanted: Vec<_> = wanted.collect();
        for (&slot, (tensor, shape)) in names.iter().zip(self.declared_tensors(value, &wanted)?) {
            self.frame.slots[slot] = Some(Val::Tensor(tensor, shape));
            self.isolate(slot);
            self.note_stage(slot, tensor);
        }
        Ok(())
    }

    /// If a `vjp` differentiates by this name, gives it a tensor of its own, so that no other way
    /// to the same elements counts as a use of it.
    pub fn isolate(&mut self, slot: Slot) {
        let mut exprs = self.frame.decl.item.exprs.iter();
        if exprs.any(|expr| matches!(*expr, Expr::Vjp(_, by, _) if by == slot))
            && let Some(Val::Tensor(tensor, _)) = &mut self.frame.slots[slot]
        {
            let dtype = self.graph.tensor(*tensor).dtype;
            *tensor = transform::convert(&mut self.graph, *tensor, dtype);
        }
    }

    /// The tensors of `expr`, checked against their declared shapes and held in their declared types.
    pub fn declared_tensors(
        &mut self,
        expr: ExprId,
        wanted: &[Wanted<'a>],
    ) -> Result<Vec<(TensorId, Shape)>> {
        let made = self.tensors(expr, wanted)?;
        let mut declared = Vec::new();
        for (mut tensor, one) in made.into_iter().zip(wanted) {
            let (found, dtype) = (self.graph.tensor(tensor).dtype, self.dtype(one.spec.elem)?);
            let class = |dtype: DType| (dtype.is_float(), dtype == DType::Bool);
            if class(found) != class(dtype) {
                return self.refuse(format!(
                    "{} is {found}, but is declared {dtype}",
                    one.what()
                ));
            }
            if found != dtype {
                tensor = transform::convert(&mut self.graph, tensor, dtype);
            }
            declared.push(Declared {
                tensor,
                spec: one.spec,
                what: one.what(),
            });
        }
        let shapes = self.match_shapes(&declared)?;
        Ok(declared.iter().map(|one| one.tensor).zip(shapes).collect())
    }

    fn tensors(&mut self, expr: ExprId, wanted: &[Wanted<'a>]) -> Result<Vec<TensorId>> {
        self.frame.line = self.frame.decl.item.lines[expr];
        let taken = match *self.expr(expr) {
            Expr::Block(ref statements, value) => self.top_level(statements).map(|()| value)?,
            Expr::If(..) | Expr::IfSome(..) | Expr::Match(..) => self.branch_taken(expr)?,
            Expr::Items(ref items) => {
                let each = items.iter().zip(wanted.chunks(1));
                let each = each.map(|(&item, one)| Ok(self.tensors(item, one)?[0]));
                return each.collect();
            }
            Expr::Map(ref params, value) => return Ok(vec![self.map(params, value, wanted[0])?]),
            Expr::Scatter(ref loops, entry) => {
                return Ok(vec![self.scatter(loops, entry, wanted[0])?]);
            }
            Expr::Vjp(of, by, cotangent) => return Ok(vec![self.vjp(of, by, cotangent)?]),
            Expr::Local(slot) => return Ok(vec![self.tensor(slot)?.0]),
            Expr::Call(link, ref types, ref args) => {
                let hints: Vec<_> = wanted
                    .iter()
                    .map(|one| self.known_dtype(one.spec.elem))
                    .collect();
                let results = match self.call(link, types, args, &hints)? {
                    Val::Items(items) => items.to_vec(),
                    single => vec![single],
                };
                let tensors = results.iter().map(|result| match *result {
                    Val::Tensor(tensor, _) if results.len() == wanted.len() => Ok(tensor),
                    _ => self.mistyped("the tensors declared"),
                });
                return tensors.collect();
            }
            _ => unreachable!("the checker allows no other tensor expression"),
        };
        self.deeper(|binder| binder.tensors(taken, wanted))
    }

    /// The branch that a choice between tensors takes.
    pub fn branch_taken(&mut self, choice: ExprId) -> Result<ExprId> {
        Ok(match *self.expr(choice) {
            Expr::If(condition, then, otherwise) => {
                let condition = self.typed(condition, Type::Bool)?;
                if self.decide(condition)? {
                    then
                } else {
                    otherwise
                }
            }
            Expr::IfSome(option, ref pattern, then, otherwise) => {
                if self.open_option(option, pattern)? {
                    then
                } else {
                    otherwise
                }
            }
            Expr::Match(on, ref arms) => {
                let on = self.eval(on)?;
                let mut place = 0;
                while place + 1 < arms.len() {
                    let chosen = self.chooses(self.scalar(&on)?, &arms[place])?;
                    if self.decide(chosen)? {
                        break;
                    }
                    place += 1;
                }
                arms[place].value
            }
            _ => unreachable!("this is no choice"),
        })
    }

    fn decide(&self, condition: Id) -> Result<bool> {
        let known = self.graph.as_bool(condition);
        known.map_or_else(|| self.unsettled(condition, "a choice between tensors"), Ok)
    }

    fn map(&mut self, params: &[AxisParam], value: ExprId, wanted: Wanted<'a>) -> Result<TensorId> {
        let dtype = self.dtype(wanted.spec.elem)?;
        let (shape, spans) = self.shape_of(wanted.spec, &wanted.what())?;
        let is_group = |param: &AxisParam| matches!(param, AxisParam::Group(_));
        let groups = params.iter().filter(|param| is_group(param)).count();
        let mut axes: Vec<Vec<Var>> = Vec::new();
        for (place, param) in params.iter().enumerate() {
            match *param {
                AxisParam::Whole(slot) => {
                    let size = self.graph.product(&shape[axes.len()]);
                    let var = self.new_index(size);
                    self.frame.slots[slot] = Some(Val::Scalar(self.graph.var(var)));
                    axes.push(vec![var]);
                }
                AxisParam::Split(ref slots, ref sizes) => {
                    let sizes = self.split_sizes(sizes, Some(&shape[axes.len()]))?;
                    let vars: Vec<_> = sizes.iter().map(|&size| self.new_index(size)).collect();
                    for (&slot, &var) in slots.iter().zip(&vars) {
                        self.frame.slots[slot] = Some(Val::Scalar(self.graph.var(var)));
                    }
                    axes.push(vars);
                }
                AxisParam::Group(slot) => {
                    // Several groups line up with the declared ones; a lone one takes what is left.
                    let len = if groups == 1 {
                        shape.len() + 1 - params.len()
                    } else {
                        spans[place]
                    };
                    let mut indices = Vec::new();
                    for parts in &shape[axes.len()..][..len] {
                        let size = self.graph.product(parts);
                        let var = self.new_index(size);
                        indices.push(self.graph.var(var));
                        axes.push(vec![var]);
                    }
                    self.set_group(slot, indices);
                }
            }
        }
        let has_elements = self.graph.bool(self.graph.points(&axes.concat()) > 0);
        let value = self.under(has_elements, |binder| binder.typed(value, Type::of(dtype)))?;
        self.flush_faults()?;
        let name = wanted.name.unwrap_or(self.frame.decl.name());
        let counts = |axis: &Vec<Var>| axis.iter().map(|&var| self.count_of(var)).collect();
        let sizes: Vec<Vec<Id>> = axes.iter().map(counts).collect();
        let mut value = transform::expose_groups(&mut self.graph, &mut axes, &sizes, value);
        let has_lengths = |&id: &Id| self.graph.has_lengths(id);
        if !sizes.iter().flatten().any(has_lengths) && !has_lengths(&value) {
            value = transform::separate_windows(&mut self.graph, &axes.concat(), value);
        }
        let map = self.graph.new_map(name, dtype, axes, value);
        Ok(self.with_lengths(map, &sizes))
    }

    fn with_lengths(&mut self, tensor: TensorId, shape: &[Vec<Id>]) -> TensorId {
        for (axis, parts) in shape.iter().enumerate() {
            let parts: Vec<_> = parts.iter().map(|&part| self.graph.length(part)).collect();
            self.graph.set_parts(tensor, axis, &parts);
        }
        tensor
    }

    fn scatter(&mut self, loops: &[Loop], entry: ExprId, wanted: Wanted<'a>) -> Result<TensorId> {
        let dtype = self.dtype(wanted.spec.elem)?;
        let declared = self.shape_of(wanted.spec, &wanted.what())?.0;
        let lengths = |parts: &Vec<Id>| parts.iter().map(|&part| self.graph.length(part)).collect();
        self.target = Target {
            stored: declared.iter().map(lengths).collect(),
            shape: declared.clone(),
            what: "a scatter's result".into(),
        };
        let shape = Vec::from_iter(
            declared
                .iter()
                .map(|parts| product(&self.capacities(parts))),
        );
        let entries = self.entries(loops, entry, Type::of(dtype), true)?;
        let sums = |value: Id| {
            let Entries {
                over, guard, index, ..
            } = entries.clone();
            Source::Scatter {
                over,
                guard,
                index,
                value,
            }
        };
        if !dtype.is_float() && !shape.contains(&0) {
            let vars: Vec<Var> = shape.iter().map(|&size| self.graph.new_var(size)).collect();
            let target: Vec<Id> = vars.iter().map(|&var| self.graph.var(var)).collect();
            self.check_sum(
                entries.value,
                self.graph.points(&entries.over),
                |graph, limb| {
                    let limbs = graph.new_tensor("limbs", DType::I64, shape.clone(), sums(limb));
                    graph.load(limbs, &target)
                },
            );
            self.flush_faults()?;
        }
        let name = wanted.name.unwrap_or(self.frame.decl.name());
        let scatter = self
            .graph
            .new_tensor(name, dtype, shape, sums(entries.value));
        Ok(self.with_lengths(scatter, &declared))
    }

    /// The entries for [`Binder::target`], whose values are of type `ty`.
    pub fn entries(
        &mut self,
        loops: &[Loop],
        entry: ExprId,
        ty: Type,
        are_added: bool,
    ) -> Result<Entries> {
        let mut nest = self.open_loops(loops)?;
        let mut parts = match self.eval(entry)? {
            Val::Entry(guard, index, value) => {
                [&[guard, self.as_element(value, ty)?], &index[..]].concat()
            }
            _ => {
                let nothing = [self.graph.bool(false), self.graph.zero(ty)];
                [
                    &nothing[..],
                    &vec![self.graph.int(0); self.target.shape.len()],
                ]
                .concat()
            }
        };
        let terms = if are_added {
            Terms::Scattered
        } else {
            Terms::Ordered
        };
        self.close_loops(&mut nest, &mut parts, terms);
        self.flush_faults()?;
        let mut conditions = vec![parts[0]];
        for &(var, count) in &nest.over {
            let index = self.graph.var(var);
            conditions.push(self.graph.compare(Comparison::Less, index, count));
        }
        Ok(Entries {
            over: nest.over.iter().map(|&(var, _)| var).collect(),
            guard: self.graph.all(conditions),
            index: parts[2..].to_vec(),
            value: parts[1],
        })
    }

    pub fn entry(&mut self, index: &[Index], value: ExprId) -> Result<Val> {
        let Target {
            shape,
            stored,
            what,
        } = self.target.clone();
        let (index, coordinates) = self.locate(&shape, &stored, index, &what)?;
        let guard = self.require_inside(&coordinates, &what);
        let value = self.eval(value)?;
        Ok(Val::Entry(guard, index.into(), self.scalar(&value)?))
    }

    /// Bakes the lengths of two tensors in, unless both hold them alike.
    pub fn require_same_lengths(&self, a: TensorId, b: TensorId) -> Result<()> {
        let [a, b] = [a, b].map(|id| &self.graph.tensor(id).lengths);
        let mut parts = a.iter().chain(b).flatten().filter(|_| a != b);
        parts.try_for_each(|part| self.bake(part.value))
    }

    fn vjp(&mut self, of: Slot, by: Slot, cotangent: Slot) -> Result<TensorId> {
        let ids = [
            self.tensor(of)?.0,
            self.tensor(by)?.0,
            self.tensor(cotangent)?.0,
        ];
        let [result, input, given] = ids.map(|id| self.graph.tensor(id));
        self.require_same_lengths(ids[0], ids[2])?;
        if result.shape != given.shape {
            let (cotangent, of) = (self.name(cotangent), self.name(of));
            return self.refuse(format!(
                "the cotangent `{cotangent}` has shape {:?}, but `{of}` has {:?}",
                given.shape, result.shape
            ));
        }
        if [result, input, given]
            .iter()
            .any(|tensor| !tensor.dtype.is_float())
        {
            return self.refuse("`vjp` takes tensors of floats");
        }
        Ok(self.gradients(vec![(ids[0], ids[2])], &[ids[1]])?[0])
    }

    pub fn read(&mut self, slot: Slot, index: &[Index], outside: Option<ExprId>) -> Result<Id> {
        let (tensor, shape) = self.tensor(slot)?;
        let what = format!("`{}`", self.name(slot));
        let stored = self.graph.tensor(tensor).lengths.clone();
        let (index, coordinates) = self.locate(&shape, &stored, index, &what)?;
        let element = self.graph.load(tensor, &index);
        let Some(outside) = outside else {
            // A load is 0 outside its tensor, and the value of a fault is of no further interest.
            self.require_inside(&coordinates, &what);
            return Ok(element);
        };
        let outside = self.typed(outside, self.graph.ty(element))?;
        let each = coordinates
            .iter()
            .map(|&(at, size, _)| self.graph.in_length(at, size));
        let each: Vec<_> = each.collect();
        let inside = self.graph.all(each);
        Ok(self.graph.select(inside, element, outside))
    }

    /// Raises one fault for each coordinate, and returns the condition that none occurs.
    fn require_inside(&mut self, coordinates: &[Coordinate], what: &str) -> Id {
        let confine = |&(at, size, axis): &Coordinate| {
            self.confine(at, size, || format!("axis {axis} of {what}"))
        };
        let conditions = Vec::from_iter(coordinates.iter().map(confine));
        self.graph.all(conditions)
    }

    /// One index for each axis, and the coordinates that make them up. `stored` has the parts in
    /// which the tensor holds its axes, which need not be those declared for it here.
    fn locate(
        &mut self,
        shape: &Shape,
        stored: &[Vec<Length>],
        entries: &[Index],
        what: &str,
    ) -> Result<(Vec<Id>, Vec<Coordinate>)> {
        let mut given: Vec<Vec<Id>> = Vec::new();
        for entry in entries {
            match entry {
                Index::Whole(index) => given.push(vec![self.typed(*index, Type::Int)?]),
                Index::Parts(parts) => {
                    let parts = parts.iter().map(|&part| self.typed(part, Type::Int));
                    given.push(parts.collect::<Result<_>>()?);
                }
                Index::Group(slot) => {
                    given.extend(self.group(*slot)?.into_iter().map(|at| vec![at]))
                }
            }
        }
        if given.len() != shape.len() {
            let (rank, count) = (shape.len(), given.len());
            return self.refuse(format!(
                "{what} has rank {rank}, but is given {count} indices"
            ));
        }
        let (mut index, mut coordinates) = (Vec::new(), Vec::new());
        for (axis, (parts, sizes)) in given.iter().zip(shape.iter()).enumerate() {
            let stored = stored.get(axis).map_or(&[][..], Vec::as_slice);
            if let [whole] = parts[..] {
                let size = self.graph.product(sizes);
                coordinates.push((whole, size, axis));
                index.push(self.graph.index_of(stored, parts, &[size]));
            } else if parts.len() == sizes.len() {
                coordinates.extend(parts.iter().zip(sizes).map(|(&at, &size)| (at, size, axis)));
                index.push(self.graph.index_of(stored, parts, sizes));
            } else {
                let count = parts.len();
                return self.refuse(format!("axis {axis} of {what} is not a product of {count}"));
            }
        }
        Ok((index, coordinates))
    }
}
