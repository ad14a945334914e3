//! The shapes of an op's results as formulas, for a caller that traces with symbolic sizes.
//!
//! Scalars are evaluated as in any binding. A tensor is only the [`Val::Items`] of its sizes, and
//! nothing is checked: the call is still bound with numbers before it runs.

use super::state::{Binder, Result, Val};
use super::{Arg, Binding, STACK_BYTES};
use crate::DType;
use crate::front::decl::tree::{Axis, Body, Expr, ExprId, FormalType, Statement, TensorSpec};
use crate::front::decl::{Decl, Elem, ParamKind, Value};
use crate::ir::{Graph, Id, IntOp, Interval};

/// No tensor is longer, and the room above keeps sums of sizes exact.
const LARGEST: i64 = 1 << 61;

pub struct Formulas {
    /// Here `IntArg(n)` is the `n`th of the arguments' sizes and integers, counted together.
    pub graph: Graph,
    pub outputs: Vec<(DType, Vec<Id>)>,
}

/// `symbolic` says, for each of the arguments' sizes and integers in order, whether to ignore its
/// value in `binding`. `None` if the shapes need such a value, or the arguments do not fit.
pub fn formulas(decl: &Decl, binding: &Binding, symbolic: &[bool]) -> Option<Formulas> {
    let mut dtypes = binding.dtypes.clone();
    dtypes.resize(decl.type_params().len(), None);
    let mut precision = DType::F32;
    for (param, arg) in decl.params().iter().zip(&binding.args) {
        if let (ParamKind::Tensor(declared), Arg::Tensor(given)) = (&param.kind, arg) {
            if let Elem::Param(place) = declared.elem {
                dtypes[place] = Some(given.dtype);
            }
            if given.dtype == DType::F64 {
                precision = DType::F64;
            }
        }
    }
    let outputs = decl.outputs().into_iter().map(|output| match output.elem {
        Elem::Param(place) => dtypes[place],
        Elem::Fixed(dtype) => Some(dtype),
        Elem::Real => None,
    });
    let outputs: Vec<_> = outputs.collect::<Option<_>>()?;
    if outputs.contains(&DType::F64) {
        precision = DType::F64;
    }
    let mut binder = Binder::new(decl, precision);
    binder.sizes_only = true;
    let mut symbols = symbolic.iter().copied().zip(0..);
    let values = decl.params().iter().zip(&binding.args).map(|(param, arg)| {
        match binder.symbols_of(arg, &mut symbols) {
            value if param.optional => value.into_option(),
            value => value,
        }
    });
    let values = values.collect();
    let args = binder.gather_options(values);
    let shapes = stacker::grow(STACK_BYTES, || binder.result_sizes(args)).ok()?;
    Some(Formulas {
        graph: binder.graph,
        outputs: outputs.into_iter().zip(shapes).collect(),
    })
}

fn tensor_of(sizes: &[Id]) -> Val {
    Val::Items(sizes.iter().copied().map(Val::Scalar).collect())
}

impl<'a> Binder<'a> {
    fn symbols_of(&mut self, arg: &Arg, symbols: &mut dyn Iterator<Item = (bool, u32)>) -> Val {
        let mut int = |binder: &mut Self, value: i64, least: i64| {
            Val::Scalar(match symbols.next() {
                Some((true, place)) => binder.graph.int_arg(place, Interval::new(least, LARGEST)),
                _ => binder.graph.int(value),
            })
        };
        let mut scalar = |binder: &mut Self, value: &Value, least| match *value {
            Value::Int(value) => int(binder, value, least),
            _ => binder.constant(value),
        };
        match arg {
            Arg::Tensor(ty) => {
                let sizes = ty.shape.iter().map(|&size| Value::Int(size as i64));
                Val::Items(sizes.map(|size| scalar(self, &size, 0)).collect())
            }
            Arg::Value(Value::Array(items)) => {
                let items = items.iter().map(|item| scalar(self, item, -LARGEST));
                Val::Items(items.collect())
            }
            Arg::Value(value) => scalar(self, value, -LARGEST),
        }
    }

    fn sizes_in(&self, tensor: Val) -> Result<Vec<Id>> {
        let sizes = self.items(tensor)?;
        sizes.iter().map(|size| self.scalar(size)).collect()
    }

    /// What a call of the running op evaluates to.
    pub fn run_for_sizes(&mut self, args: Vec<Val>) -> Result<Val> {
        Ok(match &self.result_sizes(args)?[..] {
            [only] => tensor_of(only),
            several => Val::Items(several.iter().map(|sizes| tensor_of(sizes)).collect()),
        })
    }

    fn result_sizes(&mut self, args: Vec<Val>) -> Result<Vec<Vec<Id>>> {
        let item = &self.frame.decl.item;
        let Body::Tensors(statements, result, outputs) = &item.body else {
            return self.refuse("this is not an op");
        };
        // No size depends on a type, but a callee's types must be something.
        self.frame.dtypes.fill(Some(DType::F32));
        self.pass(args)?;
        let mut given = Vec::new();
        for formal in &item.formals {
            if let FormalType::Tensor(spec) = &formal.ty {
                match self.local(formal.slot)? {
                    Val::None => {}
                    Val::Some(tensor) => given.push((spec, self.sizes_in((*tensor).clone())?)),
                    tensor => given.push((spec, self.sizes_in(tensor)?)),
                }
            }
        }
        self.name_sizes(&given)?;
        self.attempt(statements);
        self.declared_sizes(*result, outputs)
    }

    /// A statement that reads a tensor fails, and leaves its names without values. No size can
    /// depend on those.
    fn attempt(&mut self, statements: &'a [Statement]) {
        for statement in statements {
            let Statement::Tensors(names, specs, value) = statement else {
                if !matches!(statement, Statement::Store(..) | Statement::Update(..)) {
                    _ = self.statement(statement);
                }
                continue;
            };
            let shapes = self.declared_sizes(*value, specs).unwrap_or_default();
            for (&slot, sizes) in names.iter().zip(shapes) {
                self.frame.slots[slot] = Some(tensor_of(&sizes));
            }
        }
    }

    /// The shapes of the tensors of `expr`, which is looked at only if `specs` have new names.
    fn declared_sizes(&mut self, expr: ExprId, specs: &'a [TensorSpec]) -> Result<Vec<Vec<Id>>> {
        if let Ok(shapes) = specs.iter().map(|spec| self.sizes_of(spec)).collect() {
            return Ok(shapes);
        }
        let taken = match *self.expr(expr) {
            Expr::Block(ref statements, value) => {
                self.attempt(statements);
                value
            }
            Expr::If(..) | Expr::IfSome(..) | Expr::Match(..) => self.branch_taken(expr)?,
            Expr::Items(ref items) => {
                let each = items.iter().zip(specs.chunks(1));
                let each = each.map(|(&item, spec)| self.declared_sizes(item, spec));
                return Ok(each.collect::<Result<Vec<_>>>()?.concat());
            }
            Expr::Vjp(_, slot, _) => return self.sizes_from(self.local(slot)?, specs),
            Expr::Local(_) | Expr::Call(..) => {
                let made = self.eval(expr)?;
                return self.sizes_from(made, specs);
            }
            _ => return self.refuse("a size is not known"),
        };
        self.deeper(|binder| binder.declared_sizes(taken, specs))
    }

    fn sizes_from(&mut self, made: Val, specs: &'a [TensorSpec]) -> Result<Vec<Vec<Id>>> {
        let made = match specs {
            [_] => vec![made],
            _ => self.items(made)?.to_vec(),
        };
        let shapes = made.into_iter().map(|tensor| self.sizes_in(tensor));
        let shapes: Vec<_> = shapes.collect::<Result<_>>()?;
        self.name_sizes(&specs.iter().zip(shapes.clone()).collect::<Vec<_>>())?;
        Ok(shapes)
    }

    fn sizes_of(&mut self, spec: &TensorSpec) -> Result<Vec<Id>> {
        let mut sizes = Vec::new();
        for axis in &spec.axes {
            match axis {
                Axis::Size(size) => sizes.push(self.product_of([size])?),
                Axis::Product(parts) => sizes.push(self.product_of(parts)?),
                Axis::Group(slot, _) => sizes.extend(self.group(*slot)?),
            }
        }
        Ok(sizes)
    }

    fn product_of<'e>(&mut self, parts: impl IntoIterator<Item = &'e ExprId>) -> Result<Id> {
        parts.into_iter().try_fold(self.graph.int(1), |all, &part| {
            let part = self.eval(part)?;
            Ok(self.graph.mul(all, self.scalar(&part)?))
        })
    }

    /// Gives the new names in declared shapes the sizes that they meet.
    fn name_sizes(&mut self, given: &[(&'a TensorSpec, Vec<Id>)]) -> Result<()> {
        let mut open = Vec::new();
        for (spec, sizes) in given {
            let mut at = 0;
            for (entry, axis) in spec.axes.iter().enumerate() {
                let end = match *axis {
                    Axis::Group(_, Some(end)) => match self.size(end)? {
                        end @ 0.. => end as usize,
                        end => sizes.len().wrapping_add_signed(end as isize),
                    },
                    Axis::Group(slot, None) if self.local(slot).is_err() => {
                        let later = spec.axes[entry + 1..].iter();
                        let later = later.map(|axis| self.known_len(axis));
                        sizes.len().wrapping_sub(later.sum())
                    }
                    _ => at + self.known_len(axis),
                };
                let Some(met) = sizes.get(std::mem::replace(&mut at, end)..end) else {
                    return self.mistyped("of the rank declared");
                };
                match axis {
                    Axis::Group(slot, _) => self.set_group(*slot, met.iter().copied()),
                    Axis::Size(size) => self.name_part(std::slice::from_ref(size), met[0]),
                    Axis::Product(parts) => open.push((parts, met[0])),
                }
            }
            if at != sizes.len() {
                return self.mistyped("of the rank declared");
            }
        }
        // A product may need a name that a later one gives.
        for (parts, whole) in open.repeat(open.len()) {
            self.name_part(parts, whole);
        }
        Ok(())
    }

    fn name_part(&mut self, parts: &[ExprId], whole: Id) {
        let mut new = (parts.iter()).filter_map(|part| Some((part, self.new_name(*part)?)));
        if let Some((new, slot)) = new.next()
            && let Ok(others) = self.product_of(parts.iter().filter(|&part| part != new))
        {
            let size = self.graph.int_op(IntOp::Div, whole, others);
            self.frame.slots[slot] = Some(Val::Scalar(size));
        }
    }
}
