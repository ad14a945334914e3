//! A plan's predicted time, beside the least that its op could take.

use super::arithmetic::Arithmetic;
use crate::DType;
use crate::ir::{Graph, Id, Program, Source, TensorId};
use crate::schedule::{Memory, Request, Schedule, Step, cost};
use crate::target::Matrix;

/// The clock of the GPUs to which the cost model is fitted.
const CYCLES_PER_MICROSECOND: f64 = 1755.0;

#[derive(Clone, Copy, Debug)]
pub struct KernelForecast {
    pub arithmetic: Arithmetic,
    pub bytes: f64,
    pub microseconds: f64,
}

#[derive(Clone, Debug)]
pub struct Forecast {
    pub kernels: Vec<KernelForecast>,
    /// Each input read once, and each output written once.
    pub floor_bytes: u64,
    /// The fastest instruction that multiplies the op's data.
    pub matrix: Matrix,
    /// The op's own multiply-adds at that rate, or a copy of `floor_bytes` if that takes longer.
    pub least_microseconds: f64,
    /// The same with its other operations, at their full precision.
    pub fair_microseconds: f64,
}

impl Forecast {
    /// `graph`, `memory` and `steps` are what scheduling made of `prepared`.
    pub fn new(
        prepared: &Program,
        graph: &Graph,
        memory: &Memory,
        steps: &[Step],
        request: &Request,
    ) -> Forecast {
        let (own, tensors) = (&prepared.graph, prepared.live_tensors());
        let roots = tensors.iter().flat_map(|&id| own.tensor(id).source.roots());
        let roots = roots.chain(prepared.writes.iter().map(|write| write.value));
        let arithmetic = Arithmetic::of(own, &roots.collect::<Vec<Id>>());
        let is_input = |&id: &TensorId| matches!(own.tensor(id).source, Source::Input(_));
        let mut inputs: Vec<TensorId> = tensors.into_iter().filter(is_input).collect();
        let is_rewritten = |id: TensorId| {
            prepared
                .writes
                .iter()
                .any(|write| write.target == id && write.is_whole)
        };
        inputs.retain(|&id| is_rewritten(id) || !prepared.targets().contains(&id));
        let written = prepared.writes.iter().map(|write| {
            (own.points(&write.over) as u64)
                .saturating_mul(own.tensor(write.target).dtype.size() as u64)
        });

        let traffic = |&id: &TensorId| {
            let elements = own.tensor(id).elements().min(memory.span(own, id)) as u64;
            let passes = 1 + u64::from(request.accumulate && !is_input(&id));
            elements.saturating_mul(own.tensor(id).dtype.size() as u64 * passes)
        };
        let floor_bytes = inputs.iter().chain(&prepared.outputs).map(traffic);
        let floor_bytes = floor_bytes.chain(written).fold(0, u64::saturating_add);
        let matrix = fastest_matrix(own, &inputs, request);
        let kernels = Vec::from_iter(steps.iter().map(|step| of_kernel(graph, step)));
        // The largest input may mislead about the type in which the products are taken.
        let predicted = kernels.iter().map(|each| each.microseconds).sum::<f64>();
        let [least_microseconds, fair_microseconds] = [0.0, arithmetic.operations].map(|others| {
            let work = [arithmetic.multiply_adds, others];
            let cycles = cost::least(work, matrix, floor_bytes as f64, request.target);
            predicted.min(cycles / CYCLES_PER_MICROSECOND)
        });
        Forecast {
            kernels,
            floor_bytes,
            matrix,
            least_microseconds,
            fair_microseconds,
        }
    }

    pub fn microseconds(&self) -> f64 {
        self.kernels.iter().fold(0.0, |sum, k| sum + k.microseconds)
    }
}

/// The data's type is that of the two largest inputs if it has 8 bits, and else that of the largest
/// input of wider reals. So scales and biases may be wider.
fn fastest_matrix(graph: &Graph, inputs: &[TensorId], request: &Request) -> Matrix {
    let mut tensors = Vec::from_iter(inputs.iter().map(|&id| graph.tensor(id)));
    tensors.sort_by_key(|tensor| tensor.elements());
    let mut dtypes = tensors.iter().rev().map(|tensor| tensor.dtype);
    let data = match tensors[..] {
        [.., a, b] if a.dtype == b.dtype && a.dtype.size() == 1 => vec![a.dtype, DType::F16],
        _ => Vec::from_iter(dtypes.find(|dtype| dtype.is_float() && dtype.size() > 1)),
    };
    let allowed =
        |&dtype: &DType| graph.precision() == DType::F32 && (dtype != DType::F32 || request.tf32);
    let mut elements = data.into_iter().filter(allowed);
    let on_tensor_cores = elements.find_map(|element| request.target.matrix(element));
    on_tensor_cores.unwrap_or(Matrix::scalar(graph.precision()))
}

fn of_kernel(graph: &Graph, step: &Step) -> KernelForecast {
    let arithmetic = match &step.schedule {
        Schedule::Loops(group, _) => Arithmetic::of(graph, &group.values()),
        Schedule::Tiles(tiles) => {
            let product = &tiles.product;
            let vars = [product.shared(), product.outer.concat()].concat();
            let terms = graph.points(&product.summed) as f64 * product.taps.map_or(1.0, |t| t.1);
            Arithmetic {
                multiply_adds: graph.points(&vars) as f64
                    * terms
                    * tiles.company.sums().len() as f64,
                operations: 0.0,
            }
        }
        Schedule::Chain(pass) => Arithmetic {
            multiply_adds: pass.multiply_adds,
            operations: 0.0,
        },
        Schedule::Scan(scanning) => Arithmetic::of(graph, &[scanning.scan.value]),
        Schedule::Sort(_) => Arithmetic::default(),
    };
    KernelForecast {
        arithmetic,
        bytes: step.rating.bytes,
        microseconds: (step.rating.cycles - step.rating.compile_charge) / CYCLES_PER_MICROSECOND,
    }
}
