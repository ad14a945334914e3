//! The calls that stand for whole ranges of lengths, so that all their plans can be made ahead.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use opforge_codegen::front::bind::{self, Arg};
use opforge_codegen::ir::ALIGNMENT;
use rustc_hash::FxHashSet;

use super::bound::Bound;
use super::{Argument, RawCall, key};
use crate::layout::Layout;
use crate::raw::RawView;
use crate::{Error, Result, threads};

/// The most combinations of lengths that are bound. Far fewer get plans of their own.
const MOST_SAMPLES: usize = 1 << 14;
/// An op may refuse some lengths of a class, so up to this many are tried.
const TRIES: usize = 8;
const LONGEST: usize = 1 << 40;

/// The lengths in `range` that have one plan, as lists from the longest down. They have the same
/// class, and the same alignment, on which the strides of a contiguous tensor depend.
fn samples(range: &RangeInclusive<usize>) -> Vec<Vec<usize>> {
    let alignment = |length: usize| (length | ALIGNMENT as usize).trailing_zeros();
    let (mut lists, mut high) = (Vec::new(), *range.end());
    while high >= *range.start() {
        let low = match high {
            0 | 1 => high,
            _ => high.next_power_of_two() / 2 + 1,
        };
        let band = (low.max(*range.start())..=high)
            .rev()
            .take(2 * TRIES * ALIGNMENT as usize);
        for bits in 0..=alignment(0) {
            let alike = band.clone().filter(|&length| alignment(length) == bits);
            lists.push(Vec::from_iter(alike.take(TRIES)));
        }
        let Some(next) = low.checked_sub(1) else {
            break;
        };
        high = next;
    }
    lists.retain(|list| !list.is_empty());
    lists
}

/// `view` with another shape. It can be planned for, and must never be read.
fn stretch(view: &mut RawView, shape: &[usize]) -> Result<()> {
    let dense = Layout::contiguous(shape)?;
    let is_dense = view.layout.strides() == Layout::contiguous(view.shape())?.strides();
    let strides = if is_dense {
        dense.strides()
    } else {
        view.layout.strides()
    };
    let most = isize::MAX as usize / view.dtype.size();
    view.layout = Cow::Owned(Layout::within(shape, strides, view.layout.offset(), most)?);
    Ok(())
}

impl RawCall<'_> {
    /// [Compiles](Self::compile) for all lengths in the ranges.
    pub fn compile_for(&self, lengths: &[(&str, RangeInclusive<usize>)]) -> Result<()> {
        let (addresses, calls) = (self.addresses_at_rest()?, self.for_lengths(lengths)?);
        threads::map(&calls, |call| call.ready_at(&addresses).map(drop)).map(drop)
    }

    /// One call for each plan that the ranges need. They can be planned for, and must never be run.
    pub fn for_lengths(&self, lengths: &[(&str, RangeInclusive<usize>)]) -> Result<Vec<Self>> {
        for (name, range) in lengths {
            if !self.decl.dynamic().iter().any(|dynamic| dynamic == name) {
                return Err(self.refuse(format!(
                    "each value of `{name}` has a plan of its own; declare the op `#[op(dynamic({name}))]`"
                )));
            } else if range.is_empty() || *range.end() > LONGEST {
                return Err(self.refuse(format!(
                    "the lengths of `{name}` are {range:?}, which is empty or ends past 2^40"
                )));
            }
        }
        let samples = Vec::from_iter(lengths.iter().map(|(_, range)| samples(range)));
        let count = samples.iter().map(Vec::len).fold(1, usize::saturating_mul);
        if count > MOST_SAMPLES {
            return Err(self.refuse(format!(
                "the ranges make {count} combinations of lengths, but the limit is {MOST_SAMPLES}"
            )));
        }
        let (mut calls, mut keys, mut refusal) = (Vec::new(), FxHashSet::default(), None);
        for combination in 0..count {
            let attempt = |nth: usize| {
                let mut rest = combination;
                let chosen = lengths.iter().zip(&samples).map(|((name, _), lists)| {
                    let list = &lists[rest % lists.len()];
                    rest /= lists.len();
                    (*name, list[nth.min(list.len() - 1)] as i64)
                });
                let call = self.resized(&Vec::from_iter(chosen))?;
                let key = key::for_plan(&call, call.device(&[])?, &[], false)?;
                Ok((call, key.words))
            };
            let mut keep_first = |error: Error| _ = refusal.get_or_insert(error);
            let accepted = (0..TRIES).find_map(|nth| attempt(nth).map_err(&mut keep_first).ok());
            calls.extend(accepted.and_then(|(call, key)| keys.insert(key).then_some(call)));
        }
        let longest = calls
            .first()
            .ok_or_else(|| refusal.expect("a sample was tried"))?;
        let bound = Bound::of(longest)?;
        let baked = &bound.program().dynamic.baked;
        match lengths.iter().find(|(name, _)| baked.iter().any(|baked| baked == name)) {
            Some((name, _)) => Err(self.refuse(format!(
                "each value of `{name}` has a plan of its own, as it chooses between tensors or divides a size"
            ))),
            None => Ok(calls),
        }
    }

    fn resized(&self, lengths: &[(&str, i64)]) -> Result<Self> {
        let args = bind::resized(self.decl, &self.binding(), lengths);
        let args = args.map_err(|error| self.refuse(error.message))?;
        let mut call = self.clone();
        for (given, arg) in call.args.iter_mut().zip(args) {
            match (given, arg) {
                (Argument::Tensor(view), Arg::Tensor(ty)) => stretch(view, &ty.shape)?,
                (given, Arg::Value(value)) => *given = Argument::Value(value),
                (Argument::Value(_), Arg::Tensor(_)) => {
                    unreachable!("only shapes and values change")
                }
            }
        }
        // Cotangents and saved values have the shapes of the results before them.
        let steps = std::mem::take(&mut call.steps);
        let mut saved = call
            .saving
            .as_mut()
            .map(|saving| std::mem::take(&mut saving.given));
        for mut step in steps {
            let results = call.output_types()?;
            for (cotangent, result) in step.cotangents.iter_mut().zip(&results) {
                cotangent
                    .iter_mut()
                    .try_for_each(|view| stretch(view, &result.shape))?;
            }
            let summary = call.summary()?;
            if let Some((saving, mut given)) = call.saving.as_mut().zip(saved.take()) {
                for (view, &place) in given.iter_mut().zip(summary.saved()) {
                    stretch(view, &results[place].shape)?;
                }
                saving.given = given;
            }
            call.steps.push(step);
        }
        Ok(call)
    }
}
