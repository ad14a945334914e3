//! Cache keys: all that a bound program or a plan depends on, as words.
//!
//! Every list is preceded by its length, so different calls cannot give the same words. Ops and
//! contexts appear by address: each cached value keeps its op alive, and a context is never freed.

use std::sync::Arc;

use opforge_codegen::front::decl::Value;
use opforge_codegen::ir::{Class, Held};
use opforge_codegen::{DType, plan};

use super::bound::Bound;
use super::{Argument, Options, RawCall, cold};
use crate::layout::Layout;
use crate::raw::{RawView, RawViewMut};
use crate::{Device, Result};

/// An output that the caller provides.
pub struct Placement<'a> {
    pub dtype: DType,
    pub layout: &'a Layout,
}

impl<'a> Placement<'a> {
    pub fn of(output: &'a RawViewMut) -> Self {
        Self {
            dtype: output.dtype,
            layout: &output.layout,
        }
    }
}

pub struct Key {
    pub words: Vec<usize>,
    /// How many of the words, from the last, are alignments.
    alignment_len: usize,
    /// If the op has `dynamic`, its program and the layouts of its tensors, which the words stand for.
    pub bound: Option<(Bound, Vec<plan::Layout>)>,
}

/// The key of the call's plan; on a GPU it still needs [`Key::align`].
pub fn for_plan(
    call: &RawCall,
    device: &Device,
    outputs: &[Placement],
    accumulate: bool,
) -> Result<Key> {
    let mut bound = match call.decl.dynamic() {
        [] => None,
        _ => Some(cold::laid_out(call, outputs)?),
    };
    let mut words = match &mut bound {
        Some((bound, _)) => std::mem::take(&mut bound.words),
        None => for_binding(call, &[]),
    };
    let Options {
        tf32,
        choice,
        generic,
        older_arch,
        multiprocessors,
    } = call.options;
    let is_tuned = call.options
        != Options {
            tf32,
            ..Options::default()
        };
    let flags = usize::from(accumulate) | usize::from(tf32) << 1 | usize::from(is_tuned) << 2;
    words.extend([device.context_id(), flags, outputs.len()]);
    if is_tuned {
        words.extend([
            generic.map_or(2, usize::from),
            choice.map_or(0, |choice| choice.saturating_add(1)),
            older_arch.unwrap_or(0) as usize,
            multiprocessors.unwrap_or(0) as usize,
        ]);
    }
    if let Some((_, layouts)) = &bound {
        for layout in layouts {
            words.extend(layout.strides.iter().map(|&stride| stride as usize));
            let multiples = layout.at_launch.iter();
            words.extend(
                multiples.map(|stride| stride.map_or(0, |stride| stride.multiple as usize)),
            );
        }
    } else {
        for input in call.inputs() {
            words.extend(input.layout.strides());
        }
        for output in outputs {
            words.extend([output.dtype as usize, output.layout.shape().len()]);
            words.extend(output.layout.shape());
            words.extend(output.layout.strides());
        }
    }
    Ok(Key {
        words,
        alignment_len: 0,
        bound,
    })
}

impl Key {
    /// Adds the alignments of the inputs, and then of any given outputs.
    pub fn align(&mut self, addresses: &[u64]) {
        self.words
            .extend(addresses.iter().map(|&address| alignment(address)));
        self.alignment_len = addresses.len();
    }

    pub fn alignments(&self) -> &[usize] {
        &self.words[self.words.len() - self.alignment_len..]
    }
}

/// The largest power of two, up to 16, that divides `address`.
pub fn alignment(address: u64) -> usize {
    1 << (address | 16).trailing_zeros()
}

/// The key of a program that holds this much of the call's integers and sizes; with `held` empty,
/// of one that has them all baked in.
pub fn for_binding(call: &RawCall, held: &[Held]) -> Vec<usize> {
    const { assert!(usize::BITS == 64, "opforge needs a 64-bit target") };
    let mut words = Vec::with_capacity(96);
    words.extend([Arc::as_ptr(call.decl).addr(), held.len()]);
    words.extend([call.dtypes.len(), call.args.len(), call.steps.len()]);
    words.extend(
        call.dtypes
            .iter()
            .map(|dtype| dtype.map_or(usize::MAX, |dtype| dtype as usize)),
    );
    for arg in &call.args {
        match arg {
            Argument::Tensor(view) => push_tensor(&mut words, Some(view)),
            Argument::Value(value) => push_value(&mut words, value),
        }
    }
    for step in &call.steps {
        words.extend([step.cotangents.len(), step.inputs.len()]);
        words.extend(&step.inputs);
        for cotangent in &step.cotangents {
            push_tensor(&mut words, cotangent.as_ref());
        }
    }
    words.push((call.saving.as_ref()).map_or(0, |saving| 1 + usize::from(saving.everything)));
    if let Some(saving) = &call.saving {
        words.extend([saving.inputs.len(), saving.given.len()]);
        words.extend(&saving.inputs);
        (saving.given.iter()).for_each(|view| push_tensor(&mut words, Some(view)));
    }
    words.push(call.probe.as_ref().map_or(0, |probe| 1 + probe.name.len()));
    if let Some(probe) = &call.probe {
        words.extend(probe.name.bytes().map(usize::from));
        words.push(probe.dtype.map_or(usize::MAX, |dtype| dtype as usize));
    }
    if held.is_empty() {
        words.extend(call.ints().map(|int| int as usize));
        call.inputs().for_each(|input| words.extend(input.shape()));
    }
    for (&held, number) in held.iter().zip(call.numbers()) {
        words.extend(match held {
            Held::Value => [0, number as usize],
            Held::Nothing => [usize::MAX, 0],
            // The least length tells the class.
            Held::Class(unit) => [unit as usize, Class::of(number / unit).range.low as usize],
        });
    }
    words
}

enum Tag {
    Absent,
    Tensor,
    Int,
    Real,
    Bool,
    Variant,
    Array,
}

fn push_tensor(words: &mut Vec<usize>, view: Option<&RawView>) {
    match view {
        Some(view) => words.extend([
            Tag::Tensor as usize,
            view.dtype as usize,
            view.shape().len(),
        ]),
        None => words.push(Tag::Absent as usize),
    }
}

fn push_value(words: &mut Vec<usize>, value: &Value) {
    match *value {
        Value::None => words.push(Tag::Absent as usize),
        Value::Real(_) => words.push(Tag::Real as usize),
        Value::Int(_) => words.push(Tag::Int as usize),
        Value::Bool(flag) => words.extend([Tag::Bool as usize, flag.into()]),
        Value::Variant(variant) => words.extend([Tag::Variant as usize, variant as usize]),
        Value::Array(ref items) => {
            words.extend([Tag::Array as usize, items.len()]);
            items.iter().for_each(|item| push_value(words, item));
        }
    }
}
