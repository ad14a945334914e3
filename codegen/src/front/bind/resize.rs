//! The arguments that a call would have with other values for some of its dynamic names.

use super::state::{Binder, Result, Stop, Val};
use super::{Arg, BindError, Binding, STACK_BYTES};
use crate::DType;
use crate::front::decl::tree::FormalType;
use crate::front::decl::{Decl, Value};

/// The arguments of `binding`, with each named size or integer replaced, and every shape that
/// follows from it.
pub fn resized(
    decl: &Decl,
    binding: &Binding,
    lengths: &[(&str, i64)],
) -> std::result::Result<Vec<Arg>, BindError> {
    let mut binder = Binder::new(decl, DType::F64);
    binder.lengths.needs.all_values = true;
    let args = stacker::grow(STACK_BYTES, || binder.resize(binding, lengths));
    args.map_err(|stop| BindError {
        op: decl.name().to_owned(),
        message: match stop {
            Stop::Refused(message) | Stop::Unbound(message) => message,
            _ => unreachable!("every number is baked in, and the precision is the widest"),
        },
    })
}

impl Binder<'_> {
    fn resize(&mut self, binding: &Binding, lengths: &[(&str, i64)]) -> Result<Vec<Arg>> {
        let (decl, given) = (self.frame.decl, self.take_arguments(binding)?);
        self.enter(given, &[], &[])?;
        let (mut changed, sizes) = (binding.clone(), decl.item.formals.len());
        for &(name, length) in lengths {
            let value = Val::Scalar(self.graph.int(length));
            let param = decl.params().iter().position(|param| param.name == name);
            let size = (sizes..decl.item.locals.len()).find(|&slot| self.name(slot) == name);
            match (param.map(|at| &mut changed.args[at]), size) {
                (Some(Arg::Value(given @ Value::Int(_))), _) => *given = Value::Int(length),
                (None, Some(slot)) if matches!(self.local(slot)?, Val::Scalar(_)) => {
                    self.frame.slots[slot] = Some(value);
                }
                _ => return self.refuse(format!("`{name}` is not one size or one integer")),
            }
        }
        let given = self.take_arguments(&changed)?;
        self.pass(given)?;
        let specs = decl
            .item
            .formals
            .iter()
            .filter_map(|formal| match &formal.ty {
                FormalType::Tensor(spec) => Some((&formal.name, spec)),
                _ => None,
            });
        for (name, spec) in specs {
            let mut args = decl.params().iter().zip(&mut changed.args);
            if let Some((_, Arg::Tensor(ty))) =
                args.rfind(|(param, _)| param.name == *name && !param.is_field)
            {
                let shape = self.shape_of(spec, &format!("`{name}`"))?.0;
                let size = |parts: &Vec<_>| self.capacities(parts).iter().product::<i64>() as usize;
                ty.shape = shape.iter().map(size).collect();
            }
        }
        Ok(changed.args)
    }
}
