//! The outside of a call: its arguments going in, and the results coming out.

use std::rc::Rc;

use super::state::{Binder, Result, Stop, Val};
use super::{Arg, Binding, TensorType};
use crate::DType;
use crate::front::decl::tree::FormalType;
use crate::front::decl::{Elem, MAX_RANK, Param, ParamKind, ScalarType, Value};
use crate::ir::{Comparison, Held, Interval, Program, Source, TensorId, Write};

/// The largest `usize` passed at launch. The room above it lets sums of indices stay exact.
const MAX_LAUNCH_USIZE: i64 = 1 << 61;

/// The positions of the next integer and real.
#[derive(Default)]
struct Numbering {
    ints: u32,
    reals: u32,
}

impl Binder<'_> {
    pub fn run(&mut self, binding: &Binding) -> Result<Vec<TensorId>> {
        let mut results = self.forward(binding).map_err(|stop| match stop {
            // A zero divisor, say, explains whatever its result went on to break.
            Stop::Refused(_) => self.certain_fault().unwrap_or(stop),
            restart => restart,
        })?;
        if let Some(name) = self.frame.decl.first_mutable()
            && !(binding.vjps.is_empty() && binding.saving.is_none())
        {
            return self.refuse(format!("`{name}` is `&mut`, so this op has no gradient"));
        }
        if let Some(probe) = &binding.probe {
            if !(binding.vjps.is_empty() && binding.saving.is_none()) {
                return self.refuse("only the op's own call gives a stage");
            }
            results = vec![self.probe(probe)?];
        }
        let written = Vec::from_iter(self.writes.iter().flat_map(Write::roots));
        let needed = [results.clone(), self.graph.tensors_read(&written)].concat();
        self.settle_form(&needed, binding)?;
        if let Some(saving) = &binding.saving {
            return self.with_saved_values(&results, saving, &binding.vjps);
        }
        for step in &binding.vjps {
            results = self.differentiate(&results, step)?;
        }
        Ok(results)
    }

    pub fn finish(self, outputs: Vec<TensorId>) -> Program {
        Program {
            graph: self.graph,
            outputs,
            checks: self.checks,
            writes: self.writes,
            has_named_gradients: !self.named_gradients.is_empty(),
            requirements: self.requirements,
            dynamic: self.lengths.dynamic,
            narrow_inputs: self.narrow_inputs,
            saved: self.saved,
            is_chained: self.hidden_elements.is_some(),
        }
    }

    fn forward(&mut self, binding: &Binding) -> Result<Vec<TensorId>> {
        let args = self.take_arguments(binding)?;
        let results = self.run_tensor_op(args, &[])?;
        Ok(results.into_iter().map(|(id, _)| id).collect())
    }

    /// One value for each parameter as written.
    pub fn take_arguments(&mut self, binding: &Binding) -> Result<Vec<Val>> {
        self.lengths.dynamic.held = vec![Held::Value; binding.int_args().count()];
        let decl = self.frame.decl;
        if !decl.is_tensor_op() {
            return self.refuse("this gives no tensor, so only another op can use it");
        }
        let (params, types) = (decl.params(), decl.type_params());
        if binding.args.len() != params.len() || binding.dtypes.len() > types.len() {
            return self.refuse(format!(
                "takes {} arguments and {} types, not {} and {}",
                params.len(),
                types.len(),
                binding.args.len(),
                binding.dtypes.len()
            ));
        }
        for (place, dtype) in binding.dtypes.iter().enumerate() {
            if let Some(dtype) = *dtype {
                self.settle_type(Elem::Param(place), dtype, "the type given")?;
            }
        }
        let mut numbering = Numbering::default();
        let given = params.iter().zip(&binding.args);
        let values = given.map(|(param, arg)| self.argument(param, arg, &mut numbering));
        let values = values.collect::<Result<_>>()?;
        self.lengths.are_arriving = true;
        Ok(self.gather_options(values))
    }

    /// From one value for each of `Decl::params` to one for each parameter as written.
    pub fn gather_options(&self, values: Vec<Val>) -> Vec<Val> {
        let (decl, mut values) = (self.frame.decl, values.into_iter());
        let formals = decl.item.formals.iter();
        let args = formals.filter_map(|formal| match formal.ty {
            FormalType::Options(link) => {
                let names = decl.links[link]
                    .params()
                    .iter()
                    .map(|field| field.name.clone());
                Some(Val::Options(names.zip(&mut values).collect()))
            }
            _ => values.next(),
        });
        args.collect()
    }

    fn argument(&mut self, param: &Param, arg: &Arg, numbering: &mut Numbering) -> Result<Val> {
        let name = &param.name;
        let value = match (&param.kind, arg) {
            (_, Arg::Value(Value::None)) if param.optional => return Ok(Val::None),
            (_, Arg::Value(Value::None)) => return self.refuse(format!("`{name}` is missing")),
            (ParamKind::Tensor(_), Arg::Tensor(ty)) => {
                let id = self.input(name, ty)?;
                Val::Tensor(id, self.plain_shape(id).into())
            }
            (ParamKind::Tensor(_), _) => return self.refuse(format!("`{name}` must be a tensor")),
            (&ParamKind::Scalar { ty, array_len, .. }, Arg::Value(value)) => {
                match (array_len, value) {
                    (Some(len), Value::Array(items)) if items.len() == len => {
                        let items = items
                            .iter()
                            .map(|item| self.scalar_arg(name, ty, item, numbering));
                        Val::Items(items.collect::<Result<Rc<_>>>()?)
                    }
                    (Some(len), _) => {
                        let found = value.scalars().len();
                        return self.refuse(format!("`{name}` must have {len} items, not {found}"));
                    }
                    (None, _) => self.scalar_arg(name, ty, value, numbering)?,
                }
            }
            (_, Arg::Tensor(_)) => return self.refuse(format!("`{name}` is not a tensor")),
        };
        Ok(if param.optional {
            value.into_option()
        } else {
            value
        })
    }

    fn scalar_arg(
        &mut self,
        name: &str,
        ty: ScalarType,
        value: &Value,
        numbering: &mut Numbering,
    ) -> Result<Val> {
        let next = |counter: &mut u32| std::mem::replace(counter, *counter + 1);
        Ok(Val::Scalar(match (ty, value) {
            (ScalarType::Usize | ScalarType::Int(_), &Value::Int(int)) => {
                let position = next(&mut numbering.ints);
                let at_launch = self.is_at_launch(name, position);
                let range = match ty {
                    ScalarType::Int(dtype) => Interval::of(dtype),
                    _ if at_launch => Interval::new(0, MAX_LAUNCH_USIZE),
                    _ => Interval::new(0, i64::MAX),
                };
                let rule = format!("`{name}` must lie within {}..={}", range.low, range.high);
                if !range.contains(int) {
                    return match ty {
                        ScalarType::Usize => self.refuse(format!("{rule}, not {}", int as u64)),
                        _ => self.refuse(format!("{rule}, not {int}")),
                    };
                }
                if at_launch {
                    self.lengths.dynamic.held[position as usize] = Held::Nothing;
                    let given = match self.lengths.needs.classes.contains(&position) {
                        true => self.classed(name, position, int, 1),
                        false => self.graph.int_arg(position, Interval::FULL),
                    };
                    let held = self.graph.clamp(given, range.low, range.high);
                    let holds = self.graph.compare(Comparison::Equal, given, held);
                    let bad = self.graph.not(holds);
                    self.fault(bad, |_| rule);
                    held
                } else {
                    self.graph.int(int)
                }
            }
            (ScalarType::F32 | ScalarType::F64, Value::Real(_)) => {
                let real = self.graph.real_arg(next(&mut numbering.reals));
                match ty {
                    ScalarType::F32 => self.graph.round(DType::F32, real),
                    _ => real,
                }
            }
            (ScalarType::Bool, &Value::Bool(flag)) => self.graph.bool(flag),
            (ScalarType::Enum(_), &Value::Variant(discriminant)) => self.graph.int(discriminant),
            _ => return self.refuse(format!("`{name}` cannot be {value:?}")),
        }))
    }

    pub fn input(&mut self, name: &str, ty: &TensorType) -> Result<TensorId> {
        let dtype = self.dtype(Elem::Fixed(ty.dtype))?;
        let rank = ty.shape.len();
        if rank > MAX_RANK {
            return self.refuse(format!(
                "`{name}` has rank {rank}, but the limit is {MAX_RANK}"
            ));
        }
        let sizes = ty
            .shape
            .iter()
            .map(|&size| i64::try_from(size).unwrap_or(i64::MAX));
        let sizes: Vec<_> = sizes.collect();
        self.require_addressable(&format!("`{name}`"), &sizes)?;
        let source = Source::Input(self.inputs.len());
        let (input, held) = (
            self.graph.new_tensor(name, dtype, sizes, source),
            &mut self.lengths.dynamic.held,
        );
        self.lengths.first_axes.insert(input, held.len() as u32);
        held.resize(held.len() + rank, Held::Value);
        self.inputs.push(input);
        Ok(input)
    }
}
