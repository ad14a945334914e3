//! Filling in the template of a product's kernel.

use std::collections::BTreeMap;

use tera::{Context, Value};

use super::ProductKernel;
use super::indexing::{Block, Read, ReadSource, Write};
use super::schedule::Schedule;
use super::tile::{Engine, Tile};
use crate::DType;
use crate::emit::{FragmentPrinter, Launch, render};
use crate::ir::{Graph, TensorId, Var};
use crate::kernel::{Kernel, Place, Space, Statement};
use crate::lower::{Fragment, Stores};
use crate::schedule::{Memory, Request};

fn fields<const N: usize>(fields: [(&'static str, Value); N]) -> Value {
    BTreeMap::from(fields).into()
}

/// The launch of `kernel`, which writes `tensor`.
pub fn launch(
    mut graph: Graph,
    memory: &mut Memory,
    tensor: TensorId,
    kernel: &ProductKernel,
    request: &Request,
) -> Result<Launch, String> {
    let (g, schedule) = (&mut graph, &kernel.schedule);
    let block = Block::new(g, schedule, &kernel.product);
    let reads = [0, 1].map(|side| block.read(g, memory, side, kernel.factors[side]));
    let write = match schedule.splits {
        1 => block.write(g, memory),
        _ => block.write_partial(g, tensor),
    };
    let term = block.term(g);

    let named = |vars: &[Var], names: &[&'static str]| {
        let own = vars.iter().copied().zip(names.iter().copied());
        Fragment {
            vars: own.chain([(block.number, "block")]).collect(),
            ..Fragment::default()
        }
    };
    let steps = Fragment {
        results: block.steps.to_vec(),
        ..named(&[], &[])
    }
    .lowered(g, memory, None);
    let fills = reads.each_ref().map(|read| {
        let (results, encoding) = match read.source {
            ReadSource::Copy { offset, valid, .. } => (vec![offset, valid], None),
            ReadSource::Value(value) => (vec![value], Some(schedule.tile.element)),
        };
        Fragment {
            results,
            encoding,
            ..named(&read.vars, &["step", "outer", "k"])
        }
        .lowered(g, memory, None)
    });
    let store = store_fragment(g, memory, &write, named(&write.vars, &["line", "run"]));
    let term = term.map(|term| {
        let results = vec![term.value];
        Fragment {
            results,
            ..named(&term.vars, &["row", "column", "step", "k"])
        }
        .lowered(g, memory, None)
    });

    let fragments = [&steps, &fills[0], &fills[1], &store]
        .into_iter()
        .chain(&term);
    let mut body: Vec<Statement> = fragments.flat_map(|each| each.body.clone()).collect();
    body.extend(reads.iter().filter_map(copy_as_statement));
    let whole = Kernel {
        cluster: 1,
        block: block.number,
        thread: g.new_var(schedule.tile.threads()),
        graph,
        shared: Vec::new(),
        body,
    };
    let mut printer = FragmentPrinter::new(&whole, memory, request);
    let mut print = |fragment| {
        let (code, results) = printer.print(fragment);
        fields([("code", code.into()), ("results", results.into())])
    };
    let (steps, fills, store) = (
        print(&steps),
        fills.each_ref().map(&mut print),
        print(&store),
    );
    let term = term.as_ref().map(print);
    let operands = [0, 1].map(|side| {
        let (along_depth, read) = (schedule.operands[side].along_depth, &reads[side]);
        let (pitch, swizzle) = schedule.tile.line_layout(along_depth);
        let tensor = match read.source {
            ReadSource::Copy { tensor, .. } => printer.tensor(tensor),
            ReadSource::Value(_) => "",
        };
        fields([
            ("tile", ["Left", "Right"][side].into()),
            ("along_depth", along_depth.into()),
            ("pitch", pitch.into()),
            ("swizzle", swizzle.into()),
            ("width", read.width.into()),
            ("reread", schedule.rereads(side).into()),
            ("tensor", tensor.into()),
            ("fill", fills[side].clone()),
        ])
    });

    let (mut context, arguments) = printer.finish(request);
    context.insert_value("operands", operands.to_vec().into());
    context.insert_value("steps", steps);
    context.insert_value("store", store);
    context.insert_value("term", term.unwrap_or(false.into()));
    context.insert("store_along_columns", &(write.fast == 1));
    context.insert("store_width", &write.sums.len());
    describe_tile(&mut context, schedule, request.target.arch);
    Ok(Launch {
        source: render("contraction/kernel.cu", &context)?,
        arch_specific: schedule.tile.engine == Engine::Wgmma,
        grid: [schedule.blocks() as u32, 1, 1],
        block: schedule.tile.threads() as u32,
        shared_bytes: schedule.tile.shared_bytes() as u32,
        arguments,
    })
}

fn store_fragment(g: &mut Graph, memory: &Memory, write: &Write, fragment: Fragment) -> Fragment {
    let sums = write.sums.iter().enumerate();
    let inputs = sums
        .map(|(lane, &sum)| (sum, format!("sums.at[{lane}]")))
        .collect();
    let stores = Stores {
        tensor: write.tensor,
        offset: write.offset,
        guard: write.valid,
        values: &write.values,
    };
    Fragment { inputs, ..fragment }.lowered(g, memory, Some(stores))
}

/// A read that stands for the template's copy, so that its tensor becomes a parameter.
fn copy_as_statement(read: &Read) -> Option<Statement> {
    let ReadSource::Copy {
        tensor,
        offset,
        valid,
    } = read.source
    else {
        return None;
    };
    let place = Place {
        space: Space::Global(tensor),
        base: offset,
        offset: 0,
        guard: valid,
    };
    Some(Statement::Read(place, Vec::new()))
}

fn describe_tile(context: &mut Context, schedule: &Schedule, arch: u32) {
    let tile = &schedule.tile;
    let numbers = [
        ("rows", tile.size[0]),
        ("columns", tile.size[1]),
        ("own_rows", tile.own[0]),
        ("own_columns", tile.own[1]),
        ("team", tile.engine.team() / 32),
        ("stages", tile.stages),
        ("ahead", schedule.ahead()),
        ("resident", tile.resident),
        ("sum_padding", Tile::SUM_PADDING),
        ("element_bits", 8 * tile.element.size() as i64),
    ];
    for (name, number) in numbers {
        context.insert(name, &number);
    }
    context.insert("engine", tile.engine.name());
    context.insert("element", tile.element.name());
    context.insert("accumulator", tile.accumulator().name());
    context.insert("left_in_registers", &schedule.left_in_registers());

    let (element, terms) = match tile.element {
        DType::F32 => ("tf32", 8),
        element => (element.name(), if arch >= 80 { 16 } else { 8 }),
    };
    if tile.engine != Engine::Wgmma {
        context.insert(
            "instruction",
            &format!("m16n8k{terms}.row.col.f32.{element}.{element}.f32"),
        );
        return;
    }
    let sums = tile.own[1] / 2;
    let list = |from: i64, count: i64| {
        let operands: Vec<String> = (from..from + count).map(|at| format!("%{at}")).collect();
        operands.join(", ")
    };
    let factors = match schedule.left_in_registers() {
        true => format!("{{{}}}, {}", list(sums, 4), list(sums + 4, 1)),
        false => list(sums, 2),
    };
    // Add to the sums, negate neither factor, and for 16-bit elements say which are transposed.
    let mut flags = vec!["1"; 3];
    if tile.element != DType::F32 {
        flags.extend(
            schedule
                .operands
                .iter()
                .map(|o| if o.along_depth { "0" } else { "1" }),
        );
    }
    let shape = format!("m64n{}k{terms}.f32.{element}.{element}", tile.own[1]);
    let instruction = format!(
        "{shape} {{{}}}, {factors}, {}",
        list(0, sums),
        flags.join(", ")
    );
    context.insert("instruction", &instruction);
    let constraints: Vec<String> = (0..sums).map(|at| format!("\"+f\"(d[{at}])")).collect();
    context.insert("sum_constraints", &constraints.join(", "));
}
