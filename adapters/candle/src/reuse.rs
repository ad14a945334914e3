//! A variable that many calls use, such as the weight of a recurrent step.
//!
//! A variable's gradient is tracked, so that it can be differentiated again. But candle's sum of
//! tracked terms keeps every term and every partial sum alive. So only the first use is the
//! variable's child. The others are children of one stand-in, to which they give untracked terms,
//! and the stand-in gives the variable their sum, joined to the formulas of them all.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, ThreadId};

use candle_core::{Result, Tensor, TensorId};
use opforge::__private::codegen::DType;

use crate::autograd::Formula;
use crate::{chain, storage};

/// The variables that live results were made from.
static IN_USE: LazyLock<Mutex<HashMap<TensorId, Weak<Variable>>>> = LazyLock::new(Mutex::default);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Variable {
    id: TensorId,
    /// How many uses there have been, and from the second on the stand-in.
    uses: Mutex<(usize, Option<Tensor>)>,
    terms: Arc<Terms>,
}

impl Drop for Variable {
    fn drop(&mut self) {
        let mut in_use = lock(&IN_USE);
        if in_use
            .get(&self.id)
            .is_some_and(|known| known.strong_count() == 0)
        {
            in_use.remove(&self.id);
        }
    }
}

/// What each thread's backward pass has given the stand-in so far, by the number of the use.
type Terms = Mutex<HashMap<ThreadId, BTreeMap<usize, Term>>>;

struct Term {
    /// Weak, as the formula's history may hold the stand-in.
    formula: Weak<Formula>,
    place: usize,
    cotangent: Tensor,
}

/// One result's use of a variable.
pub struct Use {
    variable: Arc<Variable>,
    number: usize,
    stand_in: Option<Tensor>,
}

impl Use {
    pub fn begin(tensor: &Tensor) -> Result<Self> {
        let mut in_use = lock(&IN_USE);
        let known = in_use.entry(tensor.id()).or_default();
        let variable = known.upgrade().unwrap_or_else(|| {
            Arc::new(Variable {
                id: tensor.id(),
                uses: Mutex::default(),
                terms: Arc::default(),
            })
        });
        *known = Arc::downgrade(&variable);
        drop(in_use);

        let mut uses = lock(&variable.uses);
        if uses.0 == 1 {
            uses.1 = Some(new_stand_in(tensor, Arc::clone(&variable.terms))?);
        }
        let (number, stand_in) = uses.clone();
        uses.0 += 1;
        drop(uses);
        Ok(Self {
            variable,
            number,
            stand_in,
        })
    }

    /// The result's parent, if that is not the variable itself. Its elements are arbitrary.
    pub fn stand_in(&self) -> Option<&Tensor> {
        self.stand_in.as_ref()
    }

    /// Tells the stand-in what this use's term is made of.
    pub fn note_gradient(&self, formula: &Arc<Formula>, place: usize, cotangent: &Tensor) {
        if self.stand_in.is_some() {
            let term = Term {
                formula: Arc::downgrade(formula),
                place,
                cotangent: cotangent.clone(),
            };
            let mut terms = lock(&self.variable.terms);
            terms
                .entry(thread::current().id())
                .or_default()
                .insert(self.number, term);
        }
    }
}

fn new_stand_in(variable: &Tensor, terms: Arc<Terms>) -> Result<Tensor> {
    let dtype = DType::from_name(variable.dtype().as_str()).expect("an op has taken this tensor");
    let unread = storage::allocate(variable.device(), dtype, variable.dims())?;
    let value = (unread, variable.shape().clone());
    chain::attach(value, std::slice::from_ref(variable), move |sum| {
        let terms = lock(&terms).remove(&thread::current().id());
        let formulas = (terms.unwrap_or_default().into_values()).filter_map(|term| {
            Some(
                term.formula
                    .upgrade()?
                    .derivative(term.place, &term.cotangent),
            )
        });
        Ok(vec![joined(sum, formulas.collect())?])
    })
}

/// A tracked copy of `sum`, which candle has just added up from the values of `formulas`.
fn joined(sum: &Tensor, formulas: Vec<Formula>) -> Result<Tensor> {
    if formulas.is_empty() {
        return Ok(sum.clone());
    }
    let (storage, layout) = sum.storage_and_layout();
    let value = (storage.try_clone(layout)?, sum.shape().clone());
    let parents: Vec<_> = formulas
        .iter()
        .flat_map(Formula::parents)
        .cloned()
        .collect();
    chain::attach(value, &parents, move |cotangent| {
        let gradients = formulas
            .iter()
            .map(|each| each.gradients(cotangent, &|_| true));
        Ok(gradients.collect::<Result<Vec<_>>>()?.concat())
    })
}
