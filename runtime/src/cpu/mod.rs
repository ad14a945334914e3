//! Runs prepared programs on the CPU.
//!
//! Each map is a stage, which is computed a tile of rows at a time by an interpreter whose every
//! instruction is a vectorised loop. A value has lanes only along the axes of the tile that it
//! varies on, so most index math is done once for a row or once for a column.

mod allocate;
mod buffer;
mod chain;
mod code;
mod columns;
mod entries;
mod flatten;
mod float;
mod kernels;
mod lanes;
mod launch;
mod lower;
mod machine;
mod moves;
mod pad;
mod pieces;
mod plan;
mod product;
mod registers;
mod scan;
mod share;
mod sort;
mod split;
mod stage;
mod taps;
#[cfg(test)]
mod tests;
mod transpose;

use opforge_codegen::ir::{Program, TensorId};
use opforge_codegen::plan::Layout;

use buffer::Buffer;
use machine::Arguments;
use plan::{Place, Plan, Step};

/// How the caller's tensors lie in memory, and what to do with the results.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// That of an input that is not read is ignored, and so is every alignment.
    pub inputs: Vec<Layout>,
    /// None may overlap itself.
    pub outputs: Vec<Layout>,
    /// Add the results to what the outputs hold.
    pub accumulate: bool,
}

/// Why a run gave no valid result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The program's check at this position failed, with this report.
    Fault(usize, i64),
    /// A temporary of this many bytes could not be allocated.
    OutOfMemory(usize),
}

/// A program compiled for one [`Request`].
pub struct Executable {
    plan: Plan,
}

impl Executable {
    /// Compiles a program that `transform::prepare` gave. Its requirements are the caller's to test.
    ///
    /// # Panics
    /// If an output may overlap itself.
    pub fn new(program: &Program, request: &Request) -> Executable {
        Executable {
            plan: Plan::new(program, request),
        }
    }

    /// The positions of the inputs that it writes.
    pub fn targets(&self) -> &[usize] {
        &self.plan.targets
    }

    /// Runs the program. The [targets](Self::targets) follow the outputs, and are not read from
    /// among the inputs. Each slice starts at its tensor's first element, is aligned for its
    /// dtype, and reaches at least to its last element. An input that is not read may be empty.
    pub fn run(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        ints: &[i64],
        reals: &[f64],
    ) -> Result<(), Failure> {
        self.run_marked(inputs, outputs, (ints, reals), &mut || ())
    }

    /// What each step computes.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.plan.labels.iter().map(String::as_str)
    }

    /// As [`run`](Self::run). `mark` is called before the first step, and after each.
    pub fn run_marked(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        (ints, reals): (&[i64], &[f64]),
        mark: &mut dyn FnMut(),
    ) -> Result<(), Failure> {
        mark();
        let plan = &self.plan;
        let mut temporaries: Vec<Option<Buffer>> = plan.temporaries.iter().map(|_| None).collect();
        let mut fault = Ok(());
        for (step, dead) in &plan.steps {
            // A tensor leaves its list while it is written, so that the others can be read.
            let (mut written, mut output) = (None, None);
            let target = match step.target() {
                Some(Place::Temporary(at)) => {
                    let fresh = || Buffer::new(plan.temporaries[at]);
                    let buffer = temporaries[at].take().map_or_else(fresh, Ok)?;
                    written.insert((at, buffer)).1.bytes_mut()
                }
                Some(Place::Output(at)) => {
                    &mut *output.insert((at, std::mem::take(&mut outputs[at]))).1
                }
                _ => &mut [],
            };
            let memory_of = |tensor: &TensorId| match plan.places[tensor] {
                Place::Input(at) => inputs[at],
                Place::Table(at) => bytemuck::cast_slice(&plan.tables[at]),
                Place::Temporary(at) => temporaries[at].as_ref().map_or(&[][..], Buffer::bytes),
                Place::Output(at) => &*outputs[at],
            };
            let tensors: &Vec<&[u8]> = &step.reads().iter().map(memory_of).collect();
            match run_step(
                step,
                Arguments {
                    tensors,
                    ints,
                    reals,
                },
                target,
            ) {
                // The entries that have no fault are written all the same, as on a GPU.
                Err(met @ Failure::Fault(..)) if !plan.targets.is_empty() => {
                    fault = fault.and(Err(met))
                }
                outcome => outcome?,
            }
            if let Some((at, bytes)) = output {
                outputs[at] = bytes;
            }
            if let Some((at, buffer)) = written {
                temporaries[at] = Some(buffer);
            }
            dead.iter().for_each(|&at| temporaries[at] = None);
            mark();
        }
        fault
    }
}

fn run_step(step: &Step, arguments: Arguments, target: &mut [u8]) -> Result<(), Failure> {
    match step {
        Step::Map(stage, _) => stage.run(arguments, target).map(drop),
        Step::Product(product, _) => product.run(arguments, target),
        Step::Chain(blocks, _) => blocks.run(arguments, target),
        Step::Sort(sort, _) => sort.run(arguments.tensors[0], target),
        Step::LastPlaces(..) => {
            sort::last_places(arguments.tensors[0], target);
            Ok(())
        }
        Step::Entries(entries, _) => {
            entries.run(arguments.tensors, target);
            Ok(())
        }
        Step::Check(stage, position) => match stage.run(arguments, target)? {
            Some(report) => Err(Failure::Fault(*position, report)),
            None => Ok(()),
        },
    }
}
