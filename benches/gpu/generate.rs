//! Everyday ops at the sizes of real models, each made from a seed.

use serde_json::{Value, json};

/// The elements of an op's largest tensor, which outweigh the L2 cache and every launch.
const ELEMENTS: std::ops::Range<usize> = 20 << 20..48 << 20;
const INDICES: [&str; 4] = ["a", "b", "c", "d"];
const ACTIVATIONS: [&str; 6] = [
    "y",
    "y",
    "y.max(0.0)",
    "y * y.sigmoid()",
    "0.5 * y * (1.0 + (y * 0.70710678).erf())",
    "y.tanh()",
];

struct Dice(u64);

impl Dice {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(0x5851_f42d_4c95_7f2d)
            .wrapping_add(0x1405_7b7e_f767_814f);
        ((self.0 ^ self.0 >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 33) as usize % end
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    /// `inner`, after as large a batch as makes it a large tensor.
    fn batched(&mut self, inner: &[usize]) -> Vec<usize> {
        let elements = ELEMENTS.start + self.below(ELEMENTS.len());
        let batch = (elements / inner.iter().product::<usize>()).max(1);
        [&[batch - batch % if batch > 16 { 8 } else { 1 }], inner].concat()
    }

    fn image(&mut self) -> [usize; 3] {
        let side = self.pick(&[7, 14, 28, 32, 56, 64, 112, 150, 256]);
        [self.pick(&[24, 32, 64, 96, 128, 320, 512]), side, side]
    }

    fn tokens(&mut self) -> [usize; 2] {
        [
            self.pick(&[77, 128, 197, 512, 1500, 2048]),
            self.pick(&[80, 384, 768, 1024, 1280, 4096, 5120]),
        ]
    }

    /// Images in either layout, tokens, or the heads of tokens.
    fn activations(&mut self) -> Vec<usize> {
        let ([c, h, w], [l, d]) = (self.image(), self.tokens());
        let heads = [l, self.pick(&[8, 12, 32]), self.pick(&[32, 64, 128])];
        let inner = self
            .pick(&[&[c, h, w][..], &[h, w, c], &[l, d], &heads])
            .to_vec();
        self.batched(&inner)
    }
}

/// A declaration. Its first tensor is `x`.
struct Op {
    kind: &'static str,
    tensors: Vec<(&'static str, Vec<usize>)>,
    /// How many `ids` it takes, each a row of `x`.
    ids: Option<usize>,
    result: Vec<usize>,
    body: String,
}

fn op(
    kind: &'static str,
    tensors: &[(&'static str, &[usize])],
    result: &[usize],
    body: String,
) -> Op {
    let tensors = tensors
        .iter()
        .map(|&(name, shape)| (name, shape.to_vec()))
        .collect();
    Op {
        kind,
        tensors,
        ids: None,
        result: result.to_vec(),
        body,
    }
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// Some axes of a tensor that are reduced, with indices of their own.
struct Reduced {
    shape: Vec<usize>,
    axes: Vec<usize>,
}

impl Reduced {
    fn new(dice: &mut Dice) -> Reduced {
        let shape = dice.activations();
        let choices: &[&[usize]] = match shape.len() {
            3 => &[&[2], &[2], &[1], &[0, 1]],
            _ => &[
                &[3],
                &[1],
                &[2, 3],
                &[1, 2],
                &[0, 2, 3],
                &[0, 1, 2],
                &[1, 2, 3],
            ],
        };
        Reduced {
            axes: dice.pick(choices).to_vec(),
            shape,
        }
    }

    fn index(&self) -> String {
        let name = |axis: usize| {
            INDICES[axis].to_owned() + if self.axes.contains(&axis) { "r" } else { "" }
        };
        listed((0..self.shape.len()).map(name))
    }

    fn over(&self, reduction: &str, term: &str) -> String {
        let ranges = listed(
            self.axes
                .iter()
                .map(|&axis| format!("0..{}", self.shape[axis])),
        );
        let names = listed(self.axes.iter().map(|&axis| format!("{}r", INDICES[axis])));
        format!("{reduction}({ranges}, |{names}| {term})")
    }

    fn mean(&self, term: &str) -> String {
        let count: usize = self.axes.iter().map(|&axis| self.shape[axis]).product();
        format!("{} / {count}.0", self.over("sum", term))
    }

    fn kept(&self) -> Vec<usize> {
        (0..self.shape.len())
            .filter(|axis| !self.axes.contains(axis))
            .collect()
    }
}

fn norm(dice: &mut Dice) -> Op {
    let reduced = Reduced::new(dice);
    let (shape, own) = (&reduced.shape, listed(&INDICES[..reduced.shape.len()]));
    let (each, axis) = (
        format!("x[[{}]]", reduced.index()),
        dice.pick(&[1, shape.len() - 1]),
    );
    let (at, activation) = (INDICES[axis], dice.pick(&ACTIVATIONS));
    let value = match dice.below(4) {
        0 => {
            let (peak, total) = (
                reduced.over("max", &each),
                reduced.over("sum", &format!("({each} - peak).exp()")),
            );
            let body = format!(
                "|{own}| {{ let peak = detach({peak}); (x[[{own}]] - peak).exp() / {total} }}"
            );
            return op("softmax", &[("x", shape)], shape, body);
        }
        1 => format!(
            "x[[{own}]] / ({} + 1e-6).sqrt()",
            reduced.mean(&format!("{each}.powi(2)"))
        ),
        _ => {
            let variance = reduced.mean(&format!("({each} - mean).powi(2)"));
            format!(
                "{{ let mean = {}; (x[[{own}]] - mean) / ({variance} + 1e-5).sqrt() }}",
                reduced.mean(&each)
            )
        }
    };
    let body = format!("|{own}| {{ let y = {value} * gain[[{at}]] + bias[[{at}]]; {activation} }}");
    op(
        "norm",
        &[
            ("x", shape),
            ("gain", &shape[axis..=axis]),
            ("bias", &shape[axis..=axis]),
        ],
        shape,
        body,
    )
}

fn loss(dice: &mut Dice) -> Op {
    let reduced = Reduced::new(dice);
    let [x, t] = ["x", "t"].map(|name| format!("{name}[[{}]]", reduced.index()));
    let sum = |term: String| reduced.over("sum", &term);
    let value = match dice.below(5) {
        0 => reduced.mean(&format!("({x} - {t}).powi(2)")),
        1 => reduced.mean(&format!(
            "{x}.max(0.0) - {x} * {t} + (-{x}.abs()).exp().ln_1p()"
        )),
        2 => format!(
            "{} / ({} * {}).sqrt()",
            sum(format!("{x} * {t}")),
            sum(format!("{x} * {x}")),
            sum(format!("{t} * {t}"))
        ),
        3 => format!(
            "{{ let peak = detach({}); peak + {}.ln() - {} }}",
            reduced.over("max", &x),
            sum(format!("({x} - peak).exp()")),
            reduced.mean(&format!("{x} * {t}")),
        ),
        _ => format!(
            "{} / {}",
            sum(format!("{x} * {t}.sigmoid()")),
            sum(format!("{t}.sigmoid()"))
        ),
    };
    let (kept, shape) = (reduced.kept(), &reduced.shape);
    let body = format!(
        "|{}| {value}",
        listed(kept.iter().map(|&axis| INDICES[axis]))
    );
    op(
        "loss",
        &[("x", shape), ("t", shape)],
        &Vec::from_iter(kept.iter().map(|&axis| shape[axis])),
        body,
    )
}

fn stencil(dice: &mut Dice) -> Op {
    let ([c, h, w], k) = (dice.image(), dice.pick(&[3, 3, 5, 7]));
    let (shape, half, activation) = (dice.batched(&[c, h, w]), k / 2, dice.pick(&ACTIVATIONS));
    let tap = |stride: usize| {
        format!("x.get([a, b, c * {stride} + i - {half}, d * {stride} + j - {half}])")
    };
    match dice.below(4) {
        0 => {
            let body = format!(
                "|a, b, c, d| {{ let y = sum(0..{k}, 0..{k}, |i, j| w[[b, i, j]] * {}.unwrap_or(0.0)); {activation} }}",
                tap(1)
            );
            op(
                "depthwise",
                &[("x", &shape), ("w", &[c, k, k])],
                &shape,
                body,
            )
        }
        1 => {
            let (reduction, outside) = dice.pick(&[("max", "NEG_INFINITY"), ("sum", "0.0")]);
            let body = format!(
                "|a, b, c, d| {reduction}(0..{k}, 0..{k}, |i, j| {}.unwrap_or({outside}))",
                tap(2)
            );
            op(
                "pool",
                &[("x", &shape)],
                &[shape[0], c, h.div_ceil(2), w.div_ceil(2)],
                body,
            )
        }
        2 => {
            let k = dice.pick(&[3, 5, 9, 11]);
            let pass = |of: &str, index: &str| {
                format!(
                    "|a, b, c, d| sum(0..{k}, |i| (i + 1) as real * {of}.get([a, b, {index}]).unwrap_or(0.0))"
                )
            };
            let (across, down) = (
                pass("x", &format!("c, d + i - {}", k / 2)),
                pass("rows", &format!("c + i - {}, d", k / 2)),
            );
            op(
                "separable",
                &[("x", &shape)],
                &shape,
                format!("let rows: [real; [{}]] = {across}; {down}", listed(&shape)),
            )
        }
        _ => {
            let tokens = dice.tokens();
            let shape = dice.batched(&tokens);
            let body = format!(
                "|a, b, c| {{ let y = sum(0..{k}, |i| w[[i, c]] * x.get([a, b - i, c]).unwrap_or(0.0)); {activation} }}"
            );
            op(
                "causal",
                &[("x", &shape), ("w", &[k, tokens[1]])],
                &shape,
                body,
            )
        }
    }
}

fn gather(dice: &mut Dice) -> Op {
    let ([l, width], bag) = (dice.tokens(), dice.pick(&[4, 8, 20]));
    let (table, shape) = (dice.batched(&[width]), dice.batched(&[l, width]));
    let count = table[0].min(shape[0] * l) / l.max(bag) * l.max(bag);
    let mut op = match dice.below(2) {
        0 => {
            let body = format!("|a, b, c| x[[ids[[a * {l} + b]], c]] * 3.0 + places[[b, c]]");
            op(
                "embedding",
                &[("x", &table), ("places", &[l, width])],
                &[count / l, l, width],
                body,
            )
        }
        _ => {
            let body = format!("|a, b| sum(0..{bag}, |i| x[[ids[[a * {bag} + i]], b]]) / {bag}.0");
            op("bag", &[("x", &table)], &[count / bag, width], body)
        }
    };
    op.ids = Some(count);
    op
}

fn layout(dice: &mut Dice) -> Op {
    let shape = dice.activations();
    let (rank, activation) = (shape.len(), dice.pick(&ACTIVATIONS));
    let (own, axis) = (listed(&INDICES[..rank]), 1 + dice.below(rank - 1));
    let shifted = |by: usize| {
        listed((0..rank).map(|at| format!("{} + {}", INDICES[at], if at == axis { by } else { 0 })))
    };
    let (mut result, half) = (shape.clone(), shape[axis] / 2);
    match dice.below(3) {
        0 => {
            let mut order = Vec::from_iter(0..rank);
            order[1 + dice.below(rank - 2)..].rotate_left(1);
            let names = listed(order.iter().map(|&at| INDICES[at]));
            let body = format!(
                "|{names}| {{ let y = x[[{own}]] + bias[[{}]]; {activation} }}",
                INDICES[axis]
            );
            let result = Vec::from_iter(order.iter().map(|&at| shape[at]));
            op(
                "permute",
                &[("x", &shape), ("bias", &shape[axis..=axis])],
                &result,
                body,
            )
        }
        1 => {
            result[axis] = half;
            let body = format!(
                "|{own}| {{ let y = x[[{own}]]; x[[{}]] * ({activation}) }}",
                shifted(half)
            );
            op("gate", &[("x", &shape)], &result, body)
        }
        _ => {
            let (first, at) = (INDICES[0], INDICES[axis]);
            let body = format!(
                "|{own}| {{ let y = x[[{own}]] * (1.0 + scale[[{first}, {at}]]) + shift[[{first}, {at}]]; {activation} }}"
            );
            let small = [shape[0], shape[axis]];
            op(
                "modulate",
                &[("x", &shape), ("scale", &small), ("shift", &small)],
                &shape,
                body,
            )
        }
    }
}

/// Scores with a bias by distance, or by pair.
fn biased(dice: &mut Dice) -> Op {
    let (heads, l) = (dice.pick(&[4, 8, 12]), dice.pick(&[49, 128, 197, 512]));
    let shape = dice.batched(&[heads, l, l]);
    let (table, bias) = match dice.below(2) {
        0 => (
            vec![heads, 2 * l - 1],
            format!("table[[b, k - c + {}]]", l - 1),
        ),
        _ => (vec![heads, l, l], "table[[b, c, k]]".to_owned()),
    };
    let body = format!(
        "|a, b, c, d| {{ let score = |k| x[[a, b, c, k]] + {bias}; let peak = detach(max(0..{l}, |k| score(k))); \
         (score(d) - peak).exp() / sum(0..{l}, |k| (score(k) - peak).exp()) }}"
    );
    op("biased", &[("x", &shape), ("table", &table)], &shape, body)
}

/// The row of a seed, as `workloads.json` would have it, with its declaration.
pub fn row(seed: u64) -> Value {
    let dice = &mut Dice(seed);
    let kinds: [fn(&mut Dice) -> Op; 10] = [
        norm, norm, norm, loss, loss, stencil, stencil, gather, layout, layout,
    ];
    let op = if dice.below(16) == 0 {
        biased(dice)
    } else {
        dice.pick(&kinds)(dice)
    };
    let tensors = op
        .tensors
        .iter()
        .map(|(name, shape)| format!("{name}: [T; [{}]]", listed(shape)));
    let parameters = listed(tensors.chain(op.ids.map(|count| format!("ids: [i64; [{count}]]"))));
    let (name, result) = (format!("{}_{seed}", op.kind), listed(&op.result));
    let others = op.tensors[1..]
        .iter()
        .map(|(name, shape)| (name.to_string(), json!(shape)));
    json!({
        "source": format!("#[op] fn {name}<T: Float>({parameters}) -> [T; [{result}]] {{ {} }}", op.body),
        "op": name,
        "x": op.tensors[0].1,
        "tensors": Value::Object(others.collect()),
        "ids": op.ids,
        "equal": 0,
        "dtype": dice.pick(&["f32", "f16", "bf16", "bf16"]),
        "pass": dice.pick(&["forward", "backward"]),
    })
}
