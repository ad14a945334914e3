//! Straight-line pieces of a kernel whose loops a template supplies.

use super::{Lowering, order};
use crate::DType;
use crate::ir::{Graph, Id, TensorId, Var};
use crate::kernel::{Space, Statement};
use crate::schedule::Memory;
use crate::schedule::group::Group;

/// Expressions with no reduction, of variables and externals that the template defines.
#[derive(Default)]
pub struct Fragment {
    /// Each with its name in the template.
    pub vars: Vec<(Var, &'static str)>,
    /// Each with its C expression.
    pub inputs: Vec<(Id, String)>,
    /// What the template uses afterwards.
    pub results: Vec<Id>,
    /// Gives the results as their encodings in this type.
    pub encoding: Option<DType>,
    pub body: Vec<Statement>,
}

/// Values for consecutive elements of a tensor.
pub struct Stores<'a> {
    pub tensor: TensorId,
    pub offset: Id,
    pub guard: Id,
    pub values: &'a [Id],
}

impl Fragment {
    /// Fills in the statements that compute the results and perform `stores`.
    pub fn lowered(mut self, g: &mut Graph, memory: &Memory, stores: Option<Stores>) -> Fragment {
        let group = Group {
            rows: Vec::new(),
            serial: None,
            by_teams: false,
            sinks: Vec::new(),
            on_chip: Vec::new(),
        };
        let mut lowering = Lowering::new(g, memory, &group, 1);
        for &(var, _) in &self.vars {
            lowering.bindings.insert(var, g.var(var));
        }
        self.results = lowering.values(g, &self.results);
        let mut roots = self.results.clone();
        if let Some(stores) = stores {
            let (first, guard) = (
                lowering.value(g, stores.offset),
                lowering.value(g, stores.guard),
            );
            for (lane, value) in (0..).zip(lowering.values(g, stores.values)) {
                let address = g.offset(first, lane);
                let place = Lowering::place(g, Space::Global(stores.tensor), address, guard);
                roots.extend(lowering.store(g, stores.tensor, place, value));
            }
        }
        let given = self.inputs.iter().map(|&(id, _)| id).collect();
        self.body = order::statements(&lowering, g, &roots, given);
        self
    }
}
