//! A call's bound program, which all calls in one class of lengths share, and the call's own numbers.

use std::collections::BTreeSet;
use std::sync::Arc;

use opforge_codegen::front::bind::{self, Arg, BindError, Binding, TensorType, Vjp};
use opforge_codegen::front::decl::{self, Decl};
use opforge_codegen::ir::{Formulas, Held, Program, Source, TensorId};
use opforge_codegen::{DType, plan, transform};

use super::history::History;
use super::{Argument, RawCall, cold, key};
use crate::cache::MemoryCache;
use crate::layout::Layout;
use crate::raw::RawView;
use crate::threads::on_large_stack;
use crate::{Error, Result, counters};

static SUMMARIES: MemoryCache<Vec<usize>, Summary> = MemoryCache::new(4096);

/// What binding alone tells.
pub struct Summary {
    /// Keeps the address in the key from being reused.
    _decl: Arc<Decl>,
    /// For each output, the places among the call's tensors that its gradient can reach.
    pub gradient_sources: Vec<BTreeSet<usize>>,
    pub(super) program: Program,
    /// The program's inputs, by position.
    inputs: Vec<TensorId>,
    /// Each requirement, and then each axis of each output.
    formulas: Formulas,
}

/// A program, with the numbers of one call that meets its requirements.
pub struct Bound {
    pub summary: Arc<Summary>,
    /// The key of the program.
    pub words: Vec<usize>,
    /// What the program takes at launch: the integers of [`Binding::ints`], and after
    /// [`Bound::lay_out`] the strides of the inputs and outputs.
    pub ints: Vec<i64>,
    /// Contiguous.
    pub outputs: Vec<(DType, Arc<Layout>)>,
}

impl Summary {
    /// The places among the results of the values that the gradient is to be given, in order.
    pub fn saved(&self) -> &[usize] {
        &self.program.saved
    }

    fn new(call: &RawCall, bound: Result<Program, BindError>) -> Result<Self> {
        counters::BINDINGS.add(1);
        let mut program = bound.map_err(|error| Error::call(&error.op, error.message))?;
        let graph = &mut program.graph;
        let mut roots: Vec<_> = program.requirements.iter().map(|each| each.holds).collect();
        for &output in &program.outputs {
            let axes = 0..graph.tensor(output).shape.len();
            roots.extend(axes.map(|axis| graph.size(output, axis)));
        }
        let is_input = |&id: &TensorId| matches!(graph.tensor(id).source, Source::Input(_));
        Ok(Summary {
            _decl: Arc::clone(call.decl),
            gradient_sources: (program.outputs.iter())
                .map(|&output| match program.has_named_gradients {
                    true => (0..call.inputs().count()).collect(),
                    false => transform::gradient_sources(graph, output),
                })
                .collect(),
            inputs: graph.tensor_ids().filter(is_input).collect(),
            formulas: Formulas::new(graph, &roots),
            program,
        })
    }
}

impl Bound {
    pub fn of(call: &RawCall) -> Result<Self> {
        let ints: Vec<i64> = call.numbers().collect();
        let (mut words, mut summary) = of_class(call, &ints)?;
        let mut values = summary.formulas.evaluate(&summary.program.graph, &ints);
        let mut requirements = summary.program.requirements.iter().zip(&values);
        if let Some((broken, _)) = requirements.find(|&(_, &holds)| holds == 0) {
            if broken.is_fault {
                return Err(refusal(call, &summary.program, &ints, &broken.message));
            }
            words = key::for_binding(call, &[]);
            summary = SUMMARIES.get_or_build(words.clone(), || {
                Summary::new(call, bind::bind_baked(call.decl, &call.binding()))
            })?;
            values = summary.formulas.evaluate(&summary.program.graph, &ints);
        }
        let program = &summary.program;
        let mut sizes = values[program.requirements.len()..]
            .iter()
            .map(|&size| size as usize);
        let outputs = program.outputs.iter().map(|&output| {
            let tensor = program.graph.tensor(output);
            let shape: Vec<usize> = sizes.by_ref().take(tensor.shape.len()).collect();
            match Layout::contiguous(&shape) {
                Ok(layout) => Ok((tensor.dtype, Arc::new(layout))),
                Err(error) => Err(call.refuse(error)),
            }
        });
        Ok(Bound {
            outputs: outputs.collect::<Result<_>>()?,
            summary,
            words,
            ints,
        })
    }

    pub fn program(&self) -> &Program {
        &self.summary.program
    }

    /// How a plan is to see the inputs and then the outputs, which are contiguous unless `given`.
    pub fn lay_out(&mut self, call: &RawCall, given: &[&Layout]) -> Vec<plan::Layout> {
        let Summary {
            program, inputs, ..
        } = &*self.summary;
        let allocated = self.outputs.iter().filter(|_| given.is_empty());
        let layouts = (call.inputs().map(|input| &*input.layout))
            .chain(given.iter().copied())
            .chain(allocated.map(|(_, layout)| &**layout));
        let tensors = inputs.iter().chain(&program.outputs);
        let described = tensors.zip(layouts).map(|(&tensor, layout)| {
            let (first, strides) = (self.ints.len() as u32, layout.strides());
            self.ints
                .extend(strides.iter().map(|&stride| stride as i64));
            plan::Layout::of_class(&program.graph, tensor, [layout.shape(), strides], first)
        });
        described.collect()
    }
}

/// The program for the call's class, and its key. Which numbers make up that key is known only once
/// the call is bound, so each way in which the op's programs have held their numbers is tried.
fn of_class(call: &RawCall, ints: &[i64]) -> Result<(Vec<usize>, Arc<Summary>)> {
    let find = |held: &[Held]| {
        let words = key::for_binding(call, held);
        SUMMARIES.get(&words).map(|summary| (words, summary))
    };
    let history = History::of(call.decl)?;
    if let Some(found) = history.find(ints.len(), find) {
        return Ok(found);
    }
    let summary = Summary::new(call, bind::bind(call.decl, &call.binding()))?;
    history.note_held(&summary.program.dynamic.held);
    let words = key::for_binding(call, &summary.program.dynamic.held);
    Ok((
        words.clone(),
        SUMMARIES.get_or_build(words, || Ok(summary))?,
    ))
}

/// What the op would say without `dynamic`, or else `message` with the numbers.
fn refusal(call: &RawCall, program: &Program, ints: &[i64], message: &str) -> Error {
    let baked = Summary::new(call, bind::bind_baked(call.decl, &call.binding()));
    let op = call.decl.name();
    if let Err(error) = baked.and_then(|baked| on_large_stack(|| cold::prepare(op, baked.program)))
    {
        return error;
    }
    let params = call.decl.params().iter().zip(&call.args);
    let dynamic = params.filter(|(param, _)| call.decl.dynamic().contains(&param.name));
    let arguments = dynamic.filter_map(|(param, arg)| {
        let Argument::Value(value) = arg else {
            return None;
        };
        let ints = value.scalars().iter().filter_map(|scalar| match scalar {
            decl::Value::Int(int) => Some(int.to_string()),
            _ => None,
        });
        Some(format!(
            "{} = {}",
            param.name,
            ints.collect::<Vec<_>>().join(",")
        ))
    });
    let is_size = |name: &String| call.decl.params().iter().all(|param| param.name != *name);
    let sizes = program
        .dynamic
        .lengths
        .iter()
        .filter(|(name, _)| is_size(name));
    let sizes = sizes.map(|(name, id)| format!("{name} = {}", program.graph.at_launch(*id, ints)));
    let numbers: Vec<String> = arguments.chain(sizes).collect();
    call.refuse(format!("{message} ({})", numbers.join(", ")))
}

impl RawCall<'_> {
    pub fn binding(&self) -> Binding {
        let ty = |view: &RawView| TensorType {
            dtype: view.dtype,
            shape: view.shape().to_vec(),
        };
        let args = self.args.iter().map(|arg| match arg {
            Argument::Tensor(view) => Arg::Tensor(ty(view)),
            Argument::Value(value) => Arg::Value(value.clone()),
        });
        let vjps = self.steps.iter().map(|step| Vjp {
            cotangents: step
                .cotangents
                .iter()
                .map(|view| view.as_ref().map(ty))
                .collect(),
            inputs: step.inputs.clone(),
        });
        Binding {
            dtypes: self.dtypes.clone(),
            args: args.collect(),
            vjps: vjps.collect(),
            saving: self.saving.as_ref().map(|saving| bind::Saving {
                inputs: saving.inputs.clone(),
                everything: saving.everything,
                given: saving.given.iter().map(ty).collect(),
            }),
            probe: self.probe.clone(),
        }
    }
}
