//! The values that a running declaration handles, and the state of the run.

use std::fmt::Display;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::calls::{CallKey, Helper, Remembered};
use super::faults::Fault;
use super::gradients::Named;
use super::lengths::Lengths;
use super::stages::Stage;
use super::tensors::Target;
use crate::DType;
use crate::front::decl::tree::{Expr, ExprId, Slot};
use crate::front::decl::{Decl, Elem};
use crate::ir::{Check, Graph, Id, Node, Requirement, TensorId, Type, Write};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Val {
    /// An integer, real or bool; an enum is its discriminant.
    Scalar(Id),
    /// A tuple, an array, or a group of sizes or indices.
    Items(Rc<[Val]>),
    None,
    Some(Rc<Val>),
    /// The fields of an option struct.
    Options(Rc<[(String, Val)]>),
    Tensor(TensorId, Shape),
    /// A place in [`Binder::helpers`].
    Helper(usize),
    /// What a scatter adds: if, where, and how much.
    Entry(Id, Rc<[Id]>, Id),
}

/// For each axis, the sizes of the parts that it is declared as.
pub(super) type Shape = Rc<[Vec<Id>]>;

/// Why a run ends early.
pub(super) enum Stop {
    Refused(String),
    /// A size is used that nothing has bound so far.
    Unbound(String),
    NeedsF64,
    /// The form for chains would not stay hidden.
    NeedsDeclaredForm,
    /// These launch-time integers must have classes.
    NeedsClasses(Vec<u32>),
    /// These must be baked in.
    NeedsValues(Vec<u32>),
}

pub(super) type Result<T> = std::result::Result<T, Stop>;

/// One running op.
pub(super) struct Frame<'a> {
    pub decl: &'a Decl,
    pub slots: Vec<Option<Val>>,
    pub dtypes: Vec<Option<DType>>,
    pub is_callee: bool,
    /// That of the expression being evaluated, or 0.
    pub line: u32,
}

impl<'a> Frame<'a> {
    pub fn new(decl: &'a Decl, is_callee: bool) -> Self {
        Self {
            decl,
            slots: vec![None; decl.item.locals.len()],
            dtypes: vec![None; decl.item.type_params.len()],
            is_callee,
            line: 0,
        }
    }
}

pub(super) struct Binder<'a> {
    pub graph: Graph,
    pub frame: Frame<'a>,
    /// The conditions of the enclosing `if`s.
    pub path: Vec<Id>,
    /// How often a value has come to depend on `path`.
    pub path_uses: usize,
    /// Faults of the statement being run. Each `if` and loop qualifies those inside it as it ends.
    pub faults: Vec<Fault>,
    pub checks: Vec<Check>,
    pub requirements: Vec<Requirement>,
    pub helpers: Vec<Helper<'a>>,
    pub calls: FxHashMap<CallKey, Remembered>,
    pub writes: Vec<Write>,
    pub stages: Vec<Stage>,
    /// The calls whose gradient another op gives, in order.
    pub named_gradients: Vec<Named<'a>>,
    pub target: Target,
    pub inputs: Vec<TensorId>,
    pub narrow_inputs: Vec<(TensorId, DType)>,
    pub saved: Vec<usize>,
    pub lengths: Lengths,
    /// Whether the program may take the form for chains. If it has, the elements of the smallest
    /// product that must then stay hidden.
    pub may_chain: bool,
    pub hidden_elements: Option<i64>,
    pub steps: usize,
    pub depth: usize,
    /// Whether a tensor is only its sizes, as for [`formulas`](super::formulas()).
    pub sizes_only: bool,
}

impl<'a> Binder<'a> {
    pub fn new(decl: &'a Decl, precision: DType) -> Self {
        Self {
            graph: Graph::new(precision),
            frame: Frame::new(decl, false),
            path: Vec::new(),
            path_uses: 0,
            faults: Vec::new(),
            checks: Vec::new(),
            requirements: Vec::new(),
            helpers: Vec::new(),
            calls: FxHashMap::default(),
            writes: Vec::new(),
            stages: Vec::new(),
            named_gradients: Vec::new(),
            target: Target::default(),
            inputs: Vec::new(),
            narrow_inputs: Vec::new(),
            saved: Vec::new(),
            lengths: Lengths::default(),
            may_chain: false,
            hidden_elements: None,
            steps: 0,
            depth: 0,
            sizes_only: false,
        }
    }

    pub fn expr(&self, id: ExprId) -> &'a Expr {
        &self.frame.decl.item.exprs[id]
    }

    pub fn name(&self, slot: Slot) -> &'a str {
        &self.frame.decl.item.locals[slot]
    }

    pub fn local(&self, slot: Slot) -> Result<Val> {
        self.frame.slots[slot].clone().ok_or_else(|| {
            let name = self.name(slot);
            Stop::Unbound(self.located(format!("no argument gives the size `{name}`")))
        })
    }

    /// The message, with the callee that it is about.
    pub fn located(&self, message: impl Display) -> String {
        match self.frame.is_callee {
            true => format!("in `{}`: {message}", self.frame.decl.name()),
            false => message.to_string(),
        }
    }

    pub fn refuse<T>(&self, message: impl Display) -> Result<T> {
        Err(Stop::Refused(self.located(message)))
    }

    /// For what the checker could not see, since it depends on another item's signature.
    pub fn mistyped<T>(&self, wanted: &str) -> Result<T> {
        self.refuse(format!(
            "a value from another op or an option is not {wanted}"
        ))
    }

    pub fn scalar(&self, value: &Val) -> Result<Id> {
        match value {
            Val::Scalar(id) => Ok(*id),
            _ => self.mistyped("a scalar"),
        }
    }

    pub fn of_type(&self, id: Id, ty: Type) -> Result<Id> {
        match ty {
            _ if self.graph.ty(id) == ty => Ok(id),
            Type::Int => self.mistyped("an integer"),
            Type::Real => self.mistyped("a real"),
            Type::Bool => self.mistyped("a bool"),
        }
    }

    /// As [`Self::of_type`], but the literal `0` stands for an `Element` of any type.
    pub fn as_element(&mut self, id: Id, ty: Type) -> Result<Id> {
        match self.graph.as_int(id) {
            Some(0) if ty == Type::Real => Ok(self.graph.zero(ty)),
            _ => self.of_type(id, ty),
        }
    }

    pub fn items(&self, value: Val) -> Result<Rc<[Val]>> {
        match value {
            Val::Items(items) => Ok(items),
            _ => self.mistyped("an array"),
        }
    }

    pub fn group(&self, slot: Slot) -> Result<Vec<Id>> {
        let items = self.items(self.local(slot)?)?;
        items.iter().map(|item| self.scalar(item)).collect()
    }

    pub fn set_group(&mut self, slot: Slot, ids: impl IntoIterator<Item = Id>) {
        self.frame.slots[slot] = Some(Val::Items(ids.into_iter().map(Val::Scalar).collect()));
    }

    pub fn tensor(&self, slot: Slot) -> Result<(TensorId, Shape)> {
        match self.local(slot)? {
            Val::Tensor(id, shape) => Ok((id, shape)),
            _ => self.mistyped("a tensor"),
        }
    }

    /// `None` for a type parameter that nothing has settled yet.
    pub fn known_dtype(&self, elem: Elem) -> Option<DType> {
        match elem {
            Elem::Param(place) => self.frame.dtypes[place],
            Elem::Fixed(dtype) => Some(dtype),
            Elem::Real => Some(self.graph.precision()),
        }
    }

    pub fn dtype(&self, elem: Elem) -> Result<DType> {
        match (self.known_dtype(elem), elem) {
            (Some(DType::F64), _) if self.graph.precision() != DType::F64 => Err(Stop::NeedsF64),
            (Some(dtype), _) => Ok(dtype),
            (None, Elem::Param(place)) => {
                let name = &self.frame.decl.item.type_params[place].name;
                self.refuse(format!(
                    "no input settles the type `{name}`, so the call must name it"
                ))
            }
            (None, _) => unreachable!("only a parameter can be unknown"),
        }
    }

    /// The launch-time integers in `id`, unless it also depends on a tensor or a real argument.
    pub fn launch_ints(&self, id: Id) -> Option<Vec<u32>> {
        if !self.graph.reads_data(id) {
            return Some(Vec::new());
        }
        let mut ints = Vec::new();
        for part in self.graph.reachable(&[id]) {
            match *self.graph.node(part) {
                Node::IntArg(position) => ints.push(position),
                Node::Load(..) | Node::RealArg(_) => return None,
                _ => {}
            }
        }
        Some(ints)
    }

    /// Asks for the values of the launch-time integers in `id`, if they are all that it lacks.
    pub fn bake(&self, id: Id) -> Result<()> {
        match self.launch_ints(id) {
            Some(ints) if !ints.is_empty() => Err(Stop::NeedsValues(ints)),
            _ => Ok(()),
        }
    }

    pub fn unsettled<T>(&self, id: Id, what: &str) -> Result<T> {
        self.bake(id)?;
        self.refuse(format!(
            "{what} may depend only on sizes and on integer, bool and enum arguments"
        ))
    }

    /// The known values of the names in some expressions, as " (H = 4, pad = [1, 0])".
    pub fn numbers(&self, exprs: &[ExprId]) -> String {
        const MOST: usize = 8;
        let mut shown: Vec<String> = Vec::new();
        let mut pending: Vec<ExprId> = exprs.iter().rev().copied().collect();
        for _ in 0..MOST * 8 {
            let named = match pending.pop().map(|id| self.expr(id)) {
                None => break,
                Some(&Expr::Local(slot)) => {
                    Some(self.name(slot)).zip(self.frame.slots[slot].as_ref())
                }
                Some(Expr::Field(options, name)) => match *self.expr(*options) {
                    Expr::Local(slot) => {
                        let options = self.frame.slots[slot].as_ref();
                        Some(name.as_str()).zip(options.and_then(|options| options.field(name)))
                    }
                    _ => None,
                },
                Some(Expr::Apply(_, args) | Expr::Call(_, _, args) | Expr::CallHelper(_, args)) => {
                    pending.extend(args.iter().rev());
                    None
                }
                Some(&Expr::Item(items, _)) => {
                    pending.push(items);
                    None
                }
                Some(_) => None,
            };
            if let Some((name, value)) = named
                && let Some(value) = self.show(value)
                && !shown.contains(&format!("{name} = {value}"))
                && shown.len() < MOST
            {
                shown.push(format!("{name} = {value}"));
            }
        }
        match shown.is_empty() {
            true => String::new(),
            false => format!(" ({})", shown.join(", ")),
        }
    }

    pub fn show(&self, value: &Val) -> Option<String> {
        let int = |value: &Val| match *value {
            Val::Scalar(id) => self.graph.as_int(id),
            _ => None,
        };
        match value {
            Val::Items(items) => {
                let ints: Option<Vec<_>> = items.iter().map(int).collect();
                Some(format!("{:?}", ints?))
            }
            Val::Some(inner) => self.show(inner),
            _ => Some(int(value)?.to_string()),
        }
    }
}

impl Val {
    pub fn field(&self, name: &str) -> Option<&Val> {
        let Val::Options(fields) = self else {
            return None;
        };
        let field = fields.iter().find(|(field, _)| field == name);
        field.map(|(_, value)| value)
    }

    /// The value as an `Option` parameter takes it.
    pub fn into_option(self) -> Val {
        match self {
            Val::None | Val::Some(_) => self,
            present => Val::Some(Rc::new(present)),
        }
    }
}
