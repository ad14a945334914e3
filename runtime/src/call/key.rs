//! Cache keys: all that a bound program or a plan depends on, as words.
//!
//! Every list is preceded by its length, so different calls cannot give the same words. Ops and
//! contexts appear by address: each cached value keeps its op alive, and a context is never freed.

use std::sync::Arc;

use opforge_codegen::DType;
use opforge_codegen::front::decl::Value;

use super::{Argument, RawCall, history};
use crate::Device;
use crate::layout::Layout;
use crate::raw::{RawView, RawViewMut};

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
    /// How many of the words, from the first, describe the binding.
    binding_len: usize,
    /// How many of the words, from the last, are alignments.
    alignment_len: usize,
}

/// The key of the program that the call binds to.
pub fn for_binding(call: &RawCall) -> Key {
    let words = binding_words(call, history::symbolic_ints(call.decl));
    Key {
        binding_len: words.len(),
        alignment_len: 0,
        words,
    }
}

/// The key of the call's plan; on a GPU it still needs [`Key::align`].
pub fn for_plan(call: &RawCall, device: &Device, outputs: &[Placement], accumulate: bool) -> Key {
    let mut key = for_binding(call);
    let options = call.options;
    key.words.extend([
        device.context_id(),
        accumulate.into(),
        options.tf32.into(),
        options.generic.map_or(2, usize::from),
        options.choice.map_or(0, |choice| choice.saturating_add(1)),
        options.older_arch.unwrap_or(0) as usize,
        options.multiprocessors.unwrap_or(0) as usize,
        outputs.len(),
    ]);
    for input in call.inputs() {
        key.words.extend(input.layout.strides());
    }
    for output in outputs {
        push_type(&mut key.words, output.dtype, output.layout);
        key.words.extend(output.layout.strides());
    }
    key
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

    /// The words once it is known that only the integers in `symbolic` stay out of the program.
    pub fn settled(&self, call: &RawCall, symbolic: u64) -> Vec<usize> {
        let mut words = binding_words(call, symbolic);
        words.extend(&self.words[self.binding_len..]);
        words
    }
}

/// The largest power of two, up to 16, that divides `address`.
pub fn alignment(address: u64) -> usize {
    1 << (address | 16).trailing_zeros()
}

fn binding_words(call: &RawCall, mut symbolic: u64) -> Vec<usize> {
    const { assert!(usize::BITS == 64, "opforge needs a 64-bit target") };
    let mut words = Vec::with_capacity(96);
    words.extend([Arc::as_ptr(call.decl).addr(), symbolic as usize]);
    words.extend([call.dtypes.len(), call.args.len(), call.steps.len()]);
    words.extend(
        call.dtypes
            .iter()
            .map(|dtype| dtype.map_or(usize::MAX, |dtype| dtype as usize)),
    );
    for arg in &call.args {
        match arg {
            Argument::Tensor(view) => push_tensor(&mut words, Some(view)),
            Argument::Value(value) => push_value(&mut words, value, &mut symbolic),
        }
    }
    for step in &call.steps {
        words.extend([step.cotangents.len(), step.inputs.len()]);
        words.extend(&step.inputs);
        for cotangent in &step.cotangents {
            push_tensor(&mut words, cotangent.as_ref());
        }
    }
    words
}

enum Tag {
    Absent,
    Tensor,
    Int,
    SymbolicInt,
    Real,
    Bool,
    Variant,
    Array,
}

fn push_tensor(words: &mut Vec<usize>, view: Option<&RawView>) {
    let Some(view) = view else {
        return words.push(Tag::Absent as usize);
    };
    words.push(Tag::Tensor as usize);
    push_type(words, view.dtype, &view.layout);
}

fn push_type(words: &mut Vec<usize>, dtype: DType, layout: &Layout) {
    words.extend([dtype as usize, layout.shape().len()]);
    words.extend(layout.shape());
}

/// Each integer takes one bit of `symbolic`, lowest first.
fn push_value(words: &mut Vec<usize>, value: &Value, symbolic: &mut u64) {
    match *value {
        Value::None => words.push(Tag::Absent as usize),
        Value::Real(_) => words.push(Tag::Real as usize),
        Value::Bool(flag) => words.extend([Tag::Bool as usize, flag.into()]),
        Value::Variant(variant) => words.extend([Tag::Variant as usize, variant as usize]),
        Value::Int(int) => {
            match *symbolic & 1 {
                1 => words.push(Tag::SymbolicInt as usize),
                _ => words.extend([Tag::Int as usize, int as usize]),
            }
            *symbolic >>= 1;
        }
        Value::Array(ref items) => {
            words.extend([Tag::Array as usize, items.len()]);
            for item in items {
                push_value(words, item, symbolic);
            }
        }
    }
}
