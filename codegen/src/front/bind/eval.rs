//! Statements, and the expressions that give values.

use std::rc::Rc;

use super::calls::Helper;
use super::state::{Binder, Result, Val};
use crate::front::decl::tree::{Arm, Builtin, Expr, ExprId, Pattern, Slot, Statement};
use crate::ir::{Comparison, Id, Node, Type, work};

pub(super) const MAX_DEPTH: usize = 8192;
const MAX_STEPS: usize = 1 << 20;

impl<'a> Binder<'a> {
    /// Runs `work` one level deeper. Inlining can multiply an op's size, so both are bounded.
    pub fn deeper<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        self.steps += 1;
        if self.steps > MAX_STEPS || work::is_exhausted() || self.depth >= MAX_DEPTH {
            return self.refuse(format!(
                "with its helpers and calls inlined, the op is past the limit of {MAX_STEPS} \
                 expressions or {MAX_DEPTH} levels of nesting"
            ));
        }
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }

    pub fn eval(&mut self, expr: ExprId) -> Result<Val> {
        self.at_line_of(expr, |binder| {
            binder.deeper(|binder| binder.eval_here(expr))
        })
    }

    fn at_line_of<R>(&mut self, expr: ExprId, work: impl FnOnce(&mut Self) -> R) -> R {
        let outer = std::mem::replace(&mut self.frame.line, self.frame.decl.item.lines[expr]);
        let result = work(self);
        self.frame.line = outer;
        result
    }

    pub fn eval_all(&mut self, exprs: &[ExprId]) -> Result<Vec<Val>> {
        exprs.iter().map(|&expr| self.eval(expr)).collect()
    }

    pub fn typed(&mut self, expr: ExprId, ty: Type) -> Result<Id> {
        let value = self.eval(expr)?;
        self.as_element(self.scalar(&value)?, ty)
    }

    fn eval_here(&mut self, expr: ExprId) -> Result<Val> {
        Ok(match *self.expr(expr) {
            Expr::Int(value) => Val::Scalar(self.graph.int(value)),
            Expr::Real(value) => Val::Scalar(self.graph.real(value)),
            Expr::Bool(value) => Val::Scalar(self.graph.bool(value)),
            Expr::Variant(of, place) => {
                let variant = &self.frame.decl.item.enums[of].variants[place];
                Val::Scalar(self.graph.int(variant.discriminant))
            }
            Expr::Local(slot) => self.local(slot)?,
            Expr::Apply(builtin, ref args) => self.apply(builtin, args)?,
            Expr::Items(ref items) => Val::Items(self.eval_all(items)?.into()),
            Expr::Item(items, place) => self.item(items, place)?,
            Expr::Field(options, ref name) => match self.eval(options)?.field(name) {
                Some(value) => value.clone(),
                None => return self.mistyped("an option struct"),
            },
            Expr::Options(link, ref required) => self.new_options(link, required)?,
            Expr::Set(link, options, ref name, value) => {
                self.set_option(link, options, name, value)?
            }
            Expr::Some(value) => Val::Some(Rc::new(self.eval(value)?)),
            Expr::None => Val::None,
            Expr::If(condition, then, otherwise) => {
                let condition = self.typed(condition, Type::Bool)?;
                self.branch(condition, |b| b.eval(then), |b| b.eval(otherwise))?
            }
            Expr::IfSome(option, ref pattern, then, otherwise) => {
                let taken = if self.open_option(option, pattern)? {
                    then
                } else {
                    otherwise
                };
                self.eval(taken)?
            }
            Expr::Match(on, ref arms) => {
                let on = self.eval(on)?;
                self.arms(self.scalar(&on)?, arms)?
            }
            Expr::Block(ref statements, value) => {
                statements
                    .iter()
                    .try_for_each(|each| self.statement(each))?;
                self.eval(value)?
            }
            Expr::Position(group) => Val::Scalar(self.position(group)?),
            Expr::Split(index, ref sizes) => self.split(index, sizes)?,
            Expr::Read(tensor, ref index, outside) => {
                Val::Scalar(self.read(tensor, index, outside)?)
            }
            Expr::Reduce(reduction, ref loops, body) => {
                Val::Scalar(self.reduce(reduction, loops, body)?)
            }
            Expr::Fold(ref range, is_reversed, first, ref state, next) => {
                self.fold(range, is_reversed, first, (state, next))?
            }
            Expr::Sort(ref loops, key, rank, is_descending) => {
                Val::Scalar(self.sort(loops, key, rank, is_descending)?)
            }
            Expr::CallHelper(helper, ref args) => self.call_helper(helper, args)?,
            Expr::Call(link, ref types, ref args) => self.call(link, types, args, &[])?,
            Expr::Entry(ref index, value) => self.entry(index, value)?,
            Expr::Map(..) | Expr::Scatter(..) | Expr::Vjp(..) => {
                unreachable!("the checker allows these only where a tensor is declared")
            }
        })
    }

    pub fn statement(&mut self, statement: &'a Statement) -> Result<()> {
        match *statement {
            Statement::Let(ref pattern, value) => {
                let value = self.eval(value)?;
                self.assign(pattern, value)?;
            }
            Statement::Tensors(ref names, ref specs, value) => {
                self.name_tensors(names, specs, value)?
            }
            Statement::Store(slot, ref spec, value) => self.store(slot, spec, value)?,
            Statement::Update(slot, ref loops, entry, adds) => {
                self.update(slot, loops, entry, adds)?
            }
            Statement::Helper(slot, ref params, body) => {
                self.frame.slots[slot] = Some(Val::Helper(self.helpers.len()));
                self.helpers.push(Helper::new(params, body));
            }
            Statement::Assert(condition, ref message) => {
                let holds = self.typed(condition, Type::Bool)?;
                let bad = self.graph.not(holds);
                let message = |binder: &Self| format!("{message}{}", binder.numbers(&[condition]));
                self.at_line_of(condition, |binder| binder.fault(bad, message));
            }
        }
        Ok(())
    }

    pub fn assign(&mut self, pattern: &Pattern, value: Val) -> Result<()> {
        match pattern {
            Pattern::Name(slot) => self.frame.slots[*slot] = Some(value),
            Pattern::Items(patterns) => {
                let items = self.items(value)?;
                if items.len() != patterns.len() {
                    return self.mistyped(&format!("an array of {}", patterns.len()));
                }
                for (pattern, item) in patterns.iter().zip(items.iter()) {
                    self.assign(pattern, item.clone())?;
                }
            }
        }
        Ok(())
    }

    /// Whether the option is present; if so, `pattern` takes its content.
    pub fn open_option(&mut self, option: ExprId, pattern: &Pattern) -> Result<bool> {
        match self.eval(option)? {
            Val::None => Ok(false),
            Val::Some(value) => self.assign(pattern, (*value).clone()).map(|()| true),
            _ => self.mistyped("an `Option`"),
        }
    }

    fn apply(&mut self, builtin: Builtin, args: &[ExprId]) -> Result<Val> {
        let first = self.eval(args[0])?;
        match (builtin, first) {
            (Builtin::IsSome, option) => Ok(Val::Scalar(self.graph.bool(option != Val::None))),
            (Builtin::UnwrapOr, Val::Some(value)) => Ok((*value).clone()),
            (Builtin::UnwrapOr, _) => self.eval(args[1]),
            (Builtin::And | Builtin::Or, first) => {
                let first = self.of_type(self.scalar(&first)?, Type::Bool)?;
                let is_or = builtin == Builtin::Or;
                let undecided = if is_or { self.graph.not(first) } else { first };
                if self.graph.as_bool(undecided) == Some(false) {
                    return Ok(Val::Scalar(first));
                }
                let second = self.under(undecided, |binder| binder.typed(args[1], Type::Bool))?;
                Ok(Val::Scalar(match is_or {
                    true => self.graph.or(first, second),
                    false => self.graph.and(first, second),
                }))
            }
            (_, first) => {
                let mut ids = vec![self.scalar(&first)?];
                for value in self.eval_all(&args[1..])? {
                    ids.push(self.scalar(&value)?);
                }
                self.builtin(builtin, &ids, args).map(Val::Scalar)
            }
        }
    }

    fn branch(
        &mut self,
        condition: Id,
        then: impl FnOnce(&mut Self) -> Result<Val>,
        otherwise: impl FnOnce(&mut Self) -> Result<Val>,
    ) -> Result<Val> {
        match self.graph.as_bool(condition) {
            Some(true) => then(self),
            Some(false) => otherwise(self),
            None => {
                let failed = self.graph.not(condition);
                let (then, otherwise) =
                    (self.under(condition, then)?, self.under(failed, otherwise)?);
                self.select(condition, &then, &otherwise)
            }
        }
    }

    /// Whether `on` chooses `arm`.
    pub fn chooses(&mut self, on: Id, arm: &Arm) -> Result<Id> {
        let mut hits = Vec::new();
        for &choice in &arm.choices {
            let choice = self.typed(choice, self.graph.ty(on))?;
            hits.push(self.builtin(Builtin::Eq, &[on, choice], &[])?);
        }
        Ok(self.graph.any(hits))
    }

    /// The arms cover every value, so the last needs no test.
    fn arms(&mut self, on: Id, arms: &[Arm]) -> Result<Val> {
        let (arm, rest) = arms.split_first().expect("the checker requires an arm");
        if rest.is_empty() {
            return self.eval(arm.value);
        }
        let chosen = self.chooses(on, arm)?;
        self.deeper(|binder| binder.branch(chosen, |b| b.eval(arm.value), |b| b.arms(on, rest)))
    }

    pub fn select_scalar(&mut self, condition: Id, then: Id, otherwise: Id) -> Result<Id> {
        let typical = if self.graph.as_int(then).is_some() {
            otherwise
        } else {
            then
        };
        let ty = self.graph.ty(typical);
        let (then, otherwise) = (self.as_element(then, ty)?, self.as_element(otherwise, ty)?);
        Ok(self.graph.select(condition, then, otherwise))
    }

    fn select(&mut self, condition: Id, then: &Val, otherwise: &Val) -> Result<Val> {
        Ok(match (then, otherwise) {
            (&Val::Scalar(a), &Val::Scalar(b)) => Val::Scalar(self.select_scalar(condition, a, b)?),
            (Val::Items(a), Val::Items(b)) if a.len() == b.len() => {
                let pairs = a.iter().zip(b.iter());
                let items =
                    pairs.map(|(a, b)| self.deeper(|binder| binder.select(condition, a, b)));
                Val::Items(items.collect::<Result<_>>()?)
            }
            (Val::Some(a), Val::Some(b)) => Val::Some(Rc::new(self.select(condition, a, b)?)),
            (Val::Entry(guard, index, value), Val::None) => {
                Val::Entry(self.graph.and(condition, *guard), index.clone(), *value)
            }
            (Val::None, Val::Entry(..)) => {
                let failed = self.graph.not(condition);
                self.select(failed, otherwise, then)?
            }
            (Val::Entry(guard_a, index_a, a), Val::Entry(guard_b, index_b, b)) => {
                let index = index_a.iter().zip(index_b.iter());
                let index = index
                    .map(|(&a, &b)| self.graph.select(condition, a, b))
                    .collect();
                let guard = self.graph.select(condition, *guard_a, *guard_b);
                Val::Entry(guard, index, self.select_scalar(condition, *a, *b)?)
            }
            _ if then == otherwise => then.clone(),
            _ => return self.unsettled(condition, "a choice between tensors or options"),
        })
    }

    fn item(&mut self, items: ExprId, place: ExprId) -> Result<Val> {
        let items = self.eval(items)?;
        let (items, at) = (self.items(items)?, self.typed(place, Type::Int)?);
        let Some((last, leading)) = items.split_last() else {
            return self.refuse("an empty array has no items");
        };
        let inside = self.graph.in_range(at, items.len() as i64);
        let bad = self.graph.not(inside);
        self.fault(bad, |b| {
            format!(
                "an array of {} has no such item{}",
                items.len(),
                b.numbers(&[place])
            )
        });
        if let Some(at) = self.graph.as_int(at) {
            return Ok(items.get(at as usize).unwrap_or(last).clone());
        }
        let mut leading = leading.iter().enumerate().rev();
        leading.try_fold(last.clone(), |later, (place, item)| {
            let place = self.graph.int(place as i64);
            let here = self.graph.compare(Comparison::Equal, at, place);
            self.select(here, item, &later)
        })
    }

    fn position(&mut self, group: Slot) -> Result<Id> {
        let (mut indices, mut sizes) = (Vec::new(), Vec::new());
        // The index of an axis of one element is no variable, and counts for nothing.
        for at in self.group(group)? {
            if let Node::Var(var) = *self.graph.node(at) {
                indices.push(at);
                sizes.push(self.count_of(var));
            }
        }
        Ok(self.graph.flatten_by(&indices, &sizes))
    }

    fn split(&mut self, index: ExprId, sizes: &[Option<ExprId>]) -> Result<Val> {
        let at = self.typed(index, Type::Int)?;
        // The first part's size takes no part in the arithmetic.
        let whole = match *self.graph.node(at) {
            _ if sizes[1..].iter().all(Option::is_some) => None,
            Node::Var(var) => Some([self.count_of(var)]),
            // An axis of at most one element.
            Node::Int(0) => {
                let zeros = vec![Val::Scalar(at); sizes.len()];
                return Ok(Val::Items(zeros.into()));
            }
            _ => return self.refuse("`split` can infer a later size only for an axis's own index"),
        };
        let sizes = self.split_sizes(sizes, whole.as_ref().map(|whole| &whole[..]))?;
        let parts = self.capacities(&sizes);
        let by_zero = self.graph.bool(parts[1..].contains(&0));
        self.fault(by_zero, |_| {
            format!("an index cannot be split into {parts:?}")
        });
        let indices = self.graph.unflatten_by(at, &sizes);
        Ok(Val::Items(indices.into_iter().map(Val::Scalar).collect()))
    }
}
