//! What a cached program asks of the integers that it takes at launch.

use opforge_codegen::front::decl;
use opforge_codegen::ir::{Graph, Id, Node, Program, Requirement, Value};

use super::{Argument, RawCall};
use crate::Result;

pub struct Requirements(Option<Conditions>);

struct Conditions {
    graph: Graph,
    order: Vec<Id>,
    all: Vec<Requirement>,
}

impl Requirements {
    pub fn new(program: &Program) -> Self {
        let roots: Vec<Id> = program.requirements.iter().map(|each| each.holds).collect();
        let conditions = (!roots.is_empty()).then(|| Conditions {
            order: program.graph.reachable(&roots),
            graph: program.graph.clone(),
            all: program.requirements.clone(),
        });
        Self(conditions)
    }

    pub fn test(&self, call: &RawCall) -> Result<()> {
        let Some(Conditions { graph, order, all }) = &self.0 else {
            return Ok(());
        };
        let ints: Vec<_> = call.ints().collect();
        let values = graph.evaluate(order, |id| match *graph.node(id) {
            Node::IntArg(place) => Value::Int(ints[place as usize]),
            _ => unreachable!("a requirement is on launch-time integers alone"),
        });
        let value = |id| values[order.partition_point(|&earlier| earlier < id)];
        match all.iter().find(|each| !value(each.holds).is_true()) {
            Some(failed) => Err(refuse(call, &failed.message)),
            None => Ok(()),
        }
    }
}

fn refuse(call: &RawCall, message: &str) -> crate::Error {
    let params = call.decl.params().iter().zip(&call.args);
    let dynamic = params.filter(|(param, _)| call.decl.dynamic().contains(&param.name));
    let values = dynamic.filter_map(|(param, arg)| {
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
    call.refuse(format!(
        "{message} ({})",
        values.collect::<Vec<_>>().join(", ")
    ))
}
