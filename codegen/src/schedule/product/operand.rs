//! The ways for a factor to reach shared memory, and the repacking maps that some of them need.

use rustc_hash::FxHashMap;

use super::address::{Address, Order, round_up};
use super::phases::Product;
use super::view::View;
use crate::DType;
use crate::ir::{Graph, Id, TensorId, Var};
use crate::schedule::Memory;

/// A matrix about this small costs no more to write out than the launch that does it.
const SMALL_BYTES: i64 = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// Sixteen bytes at a time, from where it lies.
    Direct,
    /// Sixteen bytes at a time, from a copy of its tensor in which the variable runs fastest.
    Relaid(Var),
    /// Sixteen bytes at a time, from the whole matrix, written out first.
    Packed,
    /// An element at a time, asynchronously, from where it lies.
    Gathered,
    /// An element at a time, through registers.
    Computed,
    /// Not at all: it is computed in the registers that the instructions take, from copies of what it reads.
    Decoded,
}

#[derive(Clone, Debug)]
pub struct Operand {
    pub route: Route,
    /// Whether the lines of its tile run along the summed axis, and not along its own.
    pub along_depth: bool,
    pub outer: Order,
    /// The bytes of its repacked form, and of what that is made from.
    pub scratch_bytes: i64,
    pub source_bytes: i64,
    /// Whether an earlier product has made that form already.
    pub at_hand: bool,
    /// If the copy engine can fetch it: what a box's rows and terms must divide, or 0 for anything.
    pub grain: Option<[i64; 2]>,
}

impl Operand {
    /// The window through which this reads `factor`, once that is repacked.
    pub fn view(
        &self,
        graph: &mut Graph,
        memory: &Memory,
        product: &Product,
        factor: Id,
        summed: &Order,
    ) -> Option<View> {
        let (address, batch) = (
            Address::of(graph, memory, factor)?,
            Order::of(graph, &product.batch),
        );
        let orders = match self.along_depth {
            true => [summed, &self.outer, &batch],
            false => [&self.outer, summed, &batch],
        };
        View::of(graph, memory, &address, orders, &product.summed)
    }
}

/// Relaid copies, by the tensor, the axis, the length of its stretches and the element type.
pub type Copies = FxHashMap<(TensorId, usize, i64, DType), TensorId>;

/// One factor of a product.
pub struct Factor<'a> {
    pub product: &'a Product,
    pub side: usize,
    pub access: Option<Address>,
    /// Where the product's results go.
    pub output: Address,
    /// The type that the products take.
    pub element: DType,
}

impl<'a> Factor<'a> {
    pub fn new(
        graph: &mut Graph,
        memory: &Memory,
        product: &'a Product,
        side: usize,
        element: DType,
    ) -> Self {
        let output = product.output(graph, memory);
        let access = Address::of(graph, memory, product.factors[side]);
        Factor {
            product,
            side,
            access,
            output,
            element,
        }
    }

    /// The elements in sixteen bytes.
    fn width(&self) -> i64 {
        16 / self.element.size() as i64
    }

    fn value(&self) -> Id {
        self.product.factors[self.side]
    }

    /// The orders of the summed variables that let this factor be read in runs.
    pub fn summed_orders(&self, graph: &Graph) -> Vec<Order> {
        let Some(access) = &self.access else {
            return Vec::new();
        };
        // The taps of a phase stay outermost, so that it can stop after its own.
        let summed = &self.product.summed;
        let pinned = usize::from(self.product.taps.is_some());
        let mut as_it_lies = Order::of(graph, &summed[..pinned]);
        as_it_lies
            .0
            .extend(access.by_stride(graph, &summed[pinned..]).0);
        let mut orders = vec![as_it_lies];
        let var = self.longest_stretch(graph, &summed[pinned..]);
        orders.extend(var.map(|var| Order::ending_with(graph, summed, var, self.width())));
        orders
    }

    /// The variable among `vars` that is best made the fastest in a copy of the tensor.
    fn longest_stretch(&self, graph: &Graph, vars: &[Var]) -> Option<Var> {
        let access = self.access.as_ref()?;
        let free = |var: &Var| access.axis_of(graph, *var).is_some();
        vars.iter()
            .copied()
            .filter(free)
            .max_by_key(|&var| graph.extent(var))
    }

    /// Every way to read the factor while the sum runs in the order `summed`.
    pub fn operands(&self, graph: &Graph, summed: &Order, copies: &Copies) -> Vec<Operand> {
        let (width, size) = (self.width(), self.element.size() as i64);
        let vars = &self.product.outer[self.side];
        let declared = Order::of(graph, vars);
        let read = graph.tensors_read(&[self.value()]).into_iter();
        let source_bytes = read.fold(0, |n: i64, id| n.saturating_add(graph.tensor(id).bytes()));
        let operand = |route, along_depth, outer: &Order, elements: i64| Operand {
            route,
            along_depth,
            outer: outer.clone(),
            scratch_bytes: elements.saturating_mul(size),
            source_bytes,
            grain: None,
            at_hand: match route {
                Route::Relaid(var) => copies.contains_key(&self.copy_key(graph, var)),
                _ => false,
            },
        };

        let mut found = Vec::new();
        let mut one_by_one = Route::Computed;
        if let Some(access) = &self.access {
            let tensor = graph.tensor(access.tensor);
            let relaid = |var: Var| {
                let extent = graph.extent(var);
                (tensor.elements() / extent).saturating_mul(round_up(extent, width))
            };
            let direct =
                |order| tensor.dtype == self.element && access.runs_along(graph, order, width);
            let as_it_lies = access.by_stride(graph, vars);
            let last = summed.0.last().filter(|&&(_, size)| size % width == 0);
            if direct(summed) {
                found.push(operand(Route::Direct, true, &declared, 0));
            } else if let Some(&(var, _)) = last.filter(|l| access.axis_of(graph, l.0).is_some()) {
                found.push(operand(Route::Relaid(var), true, &declared, relaid(var)));
            }
            if direct(&as_it_lies) {
                found.push(operand(Route::Direct, false, &as_it_lies, 0));
            } else if let Some(var) = self.longest_stretch(graph, vars) {
                let outer = Order::ending_with(graph, vars, var, width);
                found.push(operand(Route::Relaid(var), false, &outer, relaid(var)));
            }
            if tensor.dtype == self.element && size >= 4 {
                one_by_one = Route::Gathered;
            }
        }
        let matrices = graph.points(&self.batch(graph));
        let in_runs = !found.is_empty();
        for along_depth in [true, false] {
            let [outer, depth] = self.packed_sizes(&declared, summed, along_depth);
            let elements = matrices.saturating_mul(outer).saturating_mul(depth);
            // Where windows overlap, the whole matrix is a column buffer: a last resort.
            if !in_runs || elements.saturating_mul(size) / 2 <= source_bytes.max(SMALL_BYTES) {
                found.push(operand(Route::Packed, along_depth, &declared, elements));
            }
            found.push(operand(one_by_one, along_depth, &declared, 0));
        }
        found
    }

    /// [`Operand::grain`]. The maps that this tries out are left unread.
    pub fn grain(
        &self,
        graph: &mut Graph,
        memory: &Memory,
        operand: &Operand,
        summed: &Order,
    ) -> Option<[i64; 2]> {
        if matches!(operand.route, Route::Gathered | Route::Computed) {
            return None;
        }
        let factor = self.repacked(graph, operand, summed, &mut Copies::default());
        let [along, across] = operand
            .view(graph, memory, self.product, factor, summed)?
            .grain();
        Some(if operand.along_depth {
            [across, along]
        } else {
            [along, across]
        })
    }

    fn batch(&self, graph: &Graph) -> Vec<Var> {
        let mut vars = self.product.shared();
        vars.retain(|&var| graph.mentions(self.value(), var));
        vars
    }

    fn packed_sizes(&self, outer: &Order, summed: &Order, along_depth: bool) -> [i64; 2] {
        let mut sizes = [outer.size(), summed.size()];
        let fast = &mut sizes[usize::from(along_depth)];
        *fast = round_up(*fast, self.width());
        sizes
    }

    /// The factor as `operand` reads it, from a new map if it is repacked.
    pub fn repacked(
        &self,
        graph: &mut Graph,
        operand: &Operand,
        summed: &Order,
        copies: &mut Copies,
    ) -> Id {
        let (tensor, index, guard) = match (operand.route, &self.access) {
            (Route::Relaid(var), Some(access)) => {
                let key @ (_, axis, extent, _) = self.copy_key(graph, var);
                let relay = || self.relay(graph, access.tensor, axis, extent);
                let tensor = *copies.entry(key).or_insert_with(relay);
                let mut index = access.index.clone();
                let at = index.remove(axis);
                index.extend([graph.div_by(at, extent), graph.var(var)]);
                (tensor, index, access.guard)
            }
            (Route::Packed, _) => {
                let (tensor, index) = self.pack(graph, operand, summed);
                (tensor, index, graph.bool(true))
            }
            _ => return self.value(),
        };
        let value = graph.load(tensor, &index);
        graph.guarded(guard, value)
    }

    fn copy_key(&self, graph: &Graph, var: Var) -> (TensorId, usize, i64, DType) {
        let access = self.access.as_ref().expect("only a read is relaid");
        let axis = access.axis_of(graph, var).expect("the route was checked");
        (access.tensor, axis, graph.extent(var), self.element)
    }

    /// The tensor with stretches of `axis` innermost and padded: channels-last, for an image.
    fn relay(&self, graph: &mut Graph, tensor: TensorId, axis: usize, extent: i64) -> TensorId {
        let shape = graph.tensor(tensor).shape.clone();
        let mut vars: Vec<Var> = shape.iter().map(|&size| graph.new_var(size)).collect();
        let mut from: Vec<Id> = vars.iter().map(|&var| graph.var(var)).collect();
        let parts =
            [shape[axis] / extent, round_up(extent, self.width())].map(|n| graph.new_var(n));
        let [stretch, within] = parts.map(|var| graph.var(var));
        from[axis] = graph.flatten(&[stretch, within], &[shape[axis] / extent, extent]);
        vars.remove(axis);
        vars.extend(parts);
        let (real, value) = (graph.below(within, extent), graph.load(tensor, &from));
        let value = graph.guarded(real, value);
        let axes = vars.iter().map(|&var| vec![var]).collect();
        let name = format!("{}, relaid", graph.tensor(tensor).name);
        graph.new_map(name, self.element, axes, value)
    }

    /// The factor as a matrix for each batch, in the orders that the kernel walks.
    fn pack(&self, graph: &mut Graph, operand: &Operand, summed: &Order) -> (TensorId, Vec<Id>) {
        let batch = Order::of(graph, &self.batch(graph));
        let [outer, depth] = self.packed_sizes(&operand.outer, summed, operand.along_depth);
        let mut orders = [
            (&batch, batch.size()),
            (summed, depth),
            (&operand.outer, outer),
        ];
        orders.swap(1, 1 + usize::from(operand.along_depth));
        let (mut axes, mut pairs, mut real, mut index) = (vec![], vec![], vec![], vec![]);
        for (order, size) in orders {
            // Axes stay split unless padding ends them, which keeps divisions out of the map.
            let vars: Vec<Var> = if size == order.size() {
                order
                    .0
                    .iter()
                    .map(|&(_, size)| graph.new_var(size))
                    .collect()
            } else {
                vec![graph.new_var(size)]
            };
            let position = graph.flatten_vars(&vars);
            pairs.extend(order.at(graph, position));
            real.push(order.holds(graph, position));
            index.push(order.position(graph));
            axes.push(vars);
        }
        let (real, value) = (graph.all(real), graph.substitute(self.value(), &pairs));
        let value = graph.guarded(real, value);
        (
            graph.new_map("packed factor", self.element, axes, value),
            index,
        )
    }
}
