//! The store of interned expressions, variables and tensors.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::store::{Entry, Store};
use super::work;
use super::{Id, Interval, Length, Node, Source, Tensor, TensorId, Type, Value, Var};
use crate::DType;

#[derive(Clone, Debug)]
pub struct Graph {
    precision: DType,
    store: Store,
    tensors: Arc<Vec<Tensor>>,
    no_vars: Arc<[Var]>,
}

impl Hash for Graph {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (
            self.precision,
            self.node_count(),
            self.var_count(),
            &self.tensors,
        )
            .hash(hasher);
        self.ids().for_each(|id| self.store.entry(id).hash(hasher));
        (0..self.var_count()).for_each(|var| self.extent(Var(var as u32)).hash(hasher));
    }
}

impl Graph {
    /// An empty graph whose reals are `precision`, `f32` or `f64`.
    pub fn new(precision: DType) -> Graph {
        Graph {
            precision,
            store: Store::default(),
            tensors: Arc::default(),
            no_vars: Arc::new([]),
        }
    }

    /// Lets copies of the graph share all that it holds so far, which makes them cheap.
    pub fn share(&mut self) {
        self.store.share();
    }

    pub fn precision(&self) -> DType {
        self.precision
    }

    pub fn node_count(&self) -> usize {
        self.store.node_count()
    }

    pub fn ids(&self) -> impl Iterator<Item = Id> + use<> {
        (0..self.store.node_count() as u32).map(Id)
    }

    pub fn node(&self, id: Id) -> &Node {
        &self.store.entry(id).node
    }

    pub fn ty(&self, id: Id) -> Type {
        self.store.entry(id).ty
    }

    /// Holds every value of an integer expression while its variables are within their extents.
    pub fn range(&self, id: Id) -> Interval {
        self.store.entry(id).range
    }

    /// The variables that the expression mentions and does not bind, sorted.
    pub fn free_vars(&self, id: Id) -> &[Var] {
        &self.store.entry(id).free
    }

    pub fn mentions(&self, id: Id, var: Var) -> bool {
        self.free_vars(id).binary_search(&var).is_ok()
    }

    /// Whether the value depends on a tensor or a launch argument, and not on its variables alone.
    pub fn reads_data(&self, id: Id) -> bool {
        let entry = self.store.entry(id);
        entry.is_unforeseen || entry.has_lengths
    }

    /// Whether the value depends on no more than its variables and the launch's lengths.
    pub fn is_known_at_launch(&self, id: Id) -> bool {
        !self.store.entry(id).is_unforeseen
    }

    pub fn has_lengths(&self, id: Id) -> bool {
        self.store.entry(id).has_lengths
    }

    /// The expressions under `roots`, each once, operands first.
    pub fn reachable(&self, roots: &[Id]) -> Vec<Id> {
        let mut seen: FxHashSet<Id> = roots.iter().copied().collect();
        let mut found: Vec<Id> = seen.iter().copied().collect();
        let mut next = 0;
        while let Some(&id) = found.get(next) {
            self.node(id).for_each_operand(|operand| {
                if seen.insert(operand) {
                    found.push(operand);
                }
            });
            next += 1;
        }
        work::spend(found.len());
        found.sort_unstable();
        found
    }

    /// The node as given, with no simplification. An integer with one possible value is that value.
    pub(super) fn intern(&mut self, node: Node, ty: Type, range: Interval) -> Id {
        work::spend(1);
        if let Some(id) = self.store.find(&node) {
            return id;
        }
        if ty == Type::Int
            && range.low == range.high
            && !matches!(node, Node::Int(_) | Node::State(_))
        {
            return self.int(range.low);
        }
        let mut is_unforeseen = matches!(
            node,
            Node::Load(..)
                | Node::State(_)
                | Node::IntArg(_)
                | Node::RealArg(_)
                | Node::External(_)
        );
        let mut has_lengths = false;
        node.for_each_operand(|operand| {
            let entry = self.store.entry(operand);
            is_unforeseen |= entry.is_unforeseen;
            has_lengths |= entry.has_lengths;
        });
        self.store.push(Entry {
            free: self.gather_free_vars(&node),
            node,
            ty,
            range,
            is_unforeseen,
            has_lengths,
        })
    }

    pub(super) fn intern_real(&mut self, node: Node) -> Id {
        self.intern(node, Type::Real, Interval::FULL)
    }

    pub(super) fn intern_bool(&mut self, node: Node) -> Id {
        self.intern(node, Type::Bool, Interval::new(0, 1))
    }

    fn gather_free_vars(&self, node: &Node) -> Arc<[Var]> {
        if let Node::Var(var) | Node::State(var) = node {
            return Arc::new([*var]);
        }
        let mut free = self.no_vars.clone();
        node.for_each_operand(|operand| {
            let more = &self.store.entry(operand).free;
            if free.iter().all(|var| more.contains(var)) {
                free = more.clone();
            } else if !more.iter().all(|var| free.contains(var)) {
                let mut both = [&free[..], &more[..]].concat();
                both.sort_unstable();
                both.dedup();
                free = both.into();
            }
        });
        if let Node::Fold(fold, _) = node {
            let unbound = |var: &Var| self.bound_vars(fold).all(|bound| bound != *var);
            return free.iter().copied().filter(unbound).collect();
        }
        free
    }

    pub fn int(&mut self, value: i64) -> Id {
        self.intern(Node::Int(value), Type::Int, Interval::point(value))
    }

    pub fn real(&mut self, value: f64) -> Id {
        self.intern_real(Node::Real(self.precision.round(value).to_bits()))
    }

    pub fn bool(&mut self, value: bool) -> Id {
        self.intern_bool(Node::Bool(value))
    }

    pub fn constant(&mut self, value: Value) -> Id {
        match value {
            Value::Int(value) => self.int(value),
            Value::Real(value) => self.real(value),
            Value::Bool(value) => self.bool(value),
        }
    }

    pub fn zero(&mut self, ty: Type) -> Id {
        self.constant(Value::zero(ty))
    }

    pub fn as_constant(&self, id: Id) -> Option<Value> {
        match *self.node(id) {
            Node::Int(value) => Some(Value::Int(value)),
            Node::Real(bits) => Some(Value::Real(f64::from_bits(bits))),
            Node::Bool(value) => Some(Value::Bool(value)),
            _ => None,
        }
    }

    pub fn as_int(&self, id: Id) -> Option<i64> {
        match *self.node(id) {
            Node::Int(value) => Some(value),
            _ => None,
        }
    }

    pub fn as_real(&self, id: Id) -> Option<f64> {
        match *self.node(id) {
            Node::Real(bits) => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    pub fn as_bool(&self, id: Id) -> Option<bool> {
        match *self.node(id) {
            Node::Bool(value) => Some(value),
            _ => None,
        }
    }

    /// Whether this is the constant 0 or +0.0.
    pub fn is_zero(&self, id: Id) -> bool {
        matches!(self.node(id), Node::Int(0) | Node::Real(0))
    }

    pub fn new_var(&mut self, extent: i64) -> Var {
        self.store.push_var(extent)
    }

    pub fn var_count(&self) -> usize {
        self.store.var_count()
    }

    pub fn extent(&self, var: Var) -> i64 {
        self.store.extent(var)
    }

    /// How many points the variables span together.
    pub fn points(&self, vars: &[Var]) -> i64 {
        let extents = vars.iter().map(|&var| self.extent(var));
        extents.fold(1, i64::saturating_mul)
    }

    /// The variable as an expression: the constant 0 if its extent is 0 or 1.
    pub fn var(&mut self, var: Var) -> Id {
        let range = Interval::new(0, self.extent(var).max(1) - 1);
        self.intern(Node::Var(var), Type::Int, range)
    }

    /// A launch-time integer. Every use of one position must give the same `range`.
    pub fn int_arg(&mut self, position: u32, range: Interval) -> Id {
        self.intern(Node::IntArg(position), Type::Int, range)
    }

    /// As [`Graph::int_arg`], for a length or a stride: a plan suits every value in its `range`.
    pub(super) fn length_arg(&mut self, position: u32, range: Interval) -> Id {
        let node = Node::IntArg(position);
        self.store.find(&node).unwrap_or_else(|| {
            self.store.push(Entry {
                node,
                ty: Type::Int,
                range,
                free: self.no_vars.clone(),
                is_unforeseen: false,
                has_lengths: true,
            })
        })
    }

    pub fn real_arg(&mut self, position: u32) -> Id {
        self.intern_real(Node::RealArg(position))
    }

    /// A new opaque value. `range` matters for integers only.
    pub fn external(&mut self, ty: Type, range: Interval) -> Id {
        self.external_of(ty, range, Vec::new())
    }

    /// A new opaque value that varies with `free`.
    pub fn external_of(&mut self, ty: Type, range: Interval, mut free: Vec<Var>) -> Id {
        free.sort_unstable();
        free.dedup();
        self.store.push(Entry {
            node: Node::External(self.node_count() as u32),
            ty,
            range,
            free: free.into(),
            is_unforeseen: true,
            has_lengths: false,
        })
    }

    pub fn tensor_count(&self) -> usize {
        self.tensors.len()
    }

    pub fn tensor_ids(&self) -> impl DoubleEndedIterator<Item = TensorId> + use<> {
        (0..self.tensors.len() as u32).map(TensorId)
    }

    pub fn tensor(&self, id: TensorId) -> &Tensor {
        &self.tensors[id.index()]
    }

    pub fn new_tensor(
        &mut self,
        name: impl Into<String>,
        dtype: DType,
        shape: Vec<i64>,
        source: Source,
    ) -> TensorId {
        let known = match &source {
            _ if dtype.is_float() => Interval::FULL,
            Source::Map { value, .. } => self.range(*value),
            Source::SortOrder { length, .. } => Interval::new(0, length - 1),
            Source::LastPlaces { keys } => Interval::new(0, self.tensor(*keys).elements() - 1),
            Source::Table(values) => {
                let points = values.iter().map(|value| Interval::point(value.int()));
                points.fold(Interval::point(0), Interval::union)
            }
            Source::Input(_) | Source::Scatter { .. } => Interval::FULL,
        };
        let storable = Interval::of(dtype);
        work::spend(work::STEPS_TO_KEEP);
        Arc::make_mut(&mut self.tensors).push(Tensor {
            name: name.into(),
            dtype,
            shape,
            lengths: Vec::new(),
            source,
            values: if known.within(storable) {
                known
            } else {
                storable
            },
        });
        TensorId(self.tensors.len() as u32 - 1)
    }

    /// A new map, whose shape follows from the extents of its variables.
    pub fn new_map(
        &mut self,
        name: impl Into<String>,
        dtype: DType,
        axes: Vec<Vec<Var>>,
        value: Id,
    ) -> TensorId {
        let shape = axes.iter().map(|axis| self.points(axis)).collect();
        self.new_tensor(name, dtype, shape, Source::Map { axes, value })
    }

    /// Replaces a tensor's definition by one that gives the same elements.
    pub fn redefine(&mut self, tensor: TensorId, source: Source) {
        Arc::make_mut(&mut self.tensors)[tensor.index()].source = source;
    }

    /// Makes an axis the product of `parts`, with room for all that they can be.
    pub fn set_parts(&mut self, tensor: TensorId, axis: usize, parts: &[Length]) {
        if parts.iter().any(|part| self.has_lengths(part.value)) {
            let tensor = &mut Arc::make_mut(&mut self.tensors)[tensor.index()];
            let capacities = parts.iter().map(|part| part.capacity);
            tensor.shape[axis] = capacities.fold(1, i64::saturating_mul);
            tensor.lengths.resize(tensor.shape.len(), Vec::new());
            tensor.lengths[axis] = parts.to_vec();
        }
    }

    /// Gives a tensor the lengths of another of its shape.
    pub fn copy_lengths(&mut self, from: TensorId, to: TensorId) {
        for (axis, parts) in self.tensor(from).lengths.clone().iter().enumerate() {
            self.set_parts(to, axis, parts);
        }
    }

    /// The element at `index`, or 0 outside the tensor.
    pub fn load(&mut self, tensor: TensorId, index: &[Id]) -> Id {
        let Tensor { dtype, values, .. } = *self.tensor(tensor);
        let mut axes = index.iter().zip(&self.tensor(tensor).shape);
        let misses = axes.any(|(&at, &size)| {
            let range = self.range(at);
            size == 0 || range.high < 0 || range.low >= size
        });
        if misses {
            return self.zero(Type::of(dtype));
        }
        let range = values.union(Interval::point(0));
        self.intern(Node::Load(tensor, index.into()), Type::of(dtype), range)
    }

    /// Whether `index` lies within `tensor`.
    pub fn in_bounds(&mut self, tensor: TensorId, index: &[Id]) -> Id {
        let mut conditions = Vec::new();
        for (axis, &at) in index.iter().enumerate() {
            let size = self.tensor(tensor).shape[axis];
            if !self.range(at).within(Interval::new(0, size - 1)) {
                conditions.push(self.in_range(at, size));
            }
        }
        self.all(conditions)
    }
}
