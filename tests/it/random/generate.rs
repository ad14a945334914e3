//! Random declarations, as text.

/// SplitMix64: a case is reproduced by its seed alone.
pub struct Rng(pub u64);

impl Rng {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// Both ends are included.
    pub fn int(&mut self, low: i64, high: i64) -> i64 {
        low + (self.next() % (high - low + 1) as u64) as i64
    }

    /// Between -1 and 1.
    pub fn real(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1_u64 << 52) as f64 - 1.0
    }

    pub fn one_in(&mut self, n: i64) -> bool {
        self.int(1, n) == 1
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.int(0, choices.len() as i64 - 1) as usize].clone()
    }
}

/// An op `f(x, w, ids)`, with two float tensors and one of integers.
pub struct RandomOp {
    pub text: String,
    pub shapes: [Vec<usize>; 3],
}

/// An index variable and about how many values it takes.
type Var = (String, i64);

struct Writer<'a> {
    rng: &'a mut Rng,
    tensors: Vec<(String, Vec<i64>)>,
    names: usize,
}

/// The most points that the loops around an expression may have, which keeps the oracle quick.
const MOST_POINTS: i64 = 1500;

pub fn random_op(rng: &mut Rng) -> RandomOp {
    let mut writer = Writer {
        rng,
        tensors: Vec::new(),
        names: 0,
    };
    let (x, w) = (writer.shape(), writer.shape());
    let ids = vec![writer.rng.pick(&[5, 24, 150, 400])];
    writer.tensors = vec![("x".into(), x.clone()), ("w".into(), w.clone())];
    let mut body = String::new();
    for stage in 0..writer.rng.pick(&[0, 0, 1, 1, 2]) {
        let shape = writer.shape();
        let definition = writer.tensor(&shape);
        body += &format!("    let t{stage}: [real; {shape:?}] = {definition};\n");
        writer.tensors.push((format!("t{stage}"), shape));
    }
    let out = writer.shape();
    let result = writer.tensor(&out);
    let text = format!(
        "#[op]\npub fn f<T: Float, I: Int>(x: [T; {x:?}], w: [T; {w:?}], ids: [I; {ids:?}]) \
         -> [T; {out:?}] {{\n{body}    {result}\n}}\n"
    );
    let shapes = [x, w, ids].map(|shape| shape.iter().map(|&size| size as usize).collect());
    RandomOp { text, shapes }
}

fn points(vars: &[Var]) -> i64 {
    vars.iter().map(|var| var.1).product()
}

fn names(vars: &[Var]) -> String {
    let names: Vec<&str> = vars.iter().map(|var| var.0.as_str()).collect();
    names.join(", ")
}

impl Writer<'_> {
    fn shape(&mut self) -> Vec<i64> {
        let sizes: &[&[i64]] = match self.rng.int(1, 3) {
            1 => &[&[1, 7, 16, 33, 96, 200]],
            2 => &[&[1, 2, 3, 6, 8], &[2, 5, 8, 12, 24, 37]],
            _ => &[&[1, 2, 3], &[2, 4, 5, 6], &[1, 3, 8, 9, 16]],
        };
        sizes.iter().map(|sizes| self.rng.pick(sizes)).collect()
    }

    fn new_var(&mut self, extent: i64) -> Var {
        self.names += 1;
        (format!("i{}", self.names), extent)
    }

    fn tensor(&mut self, shape: &[i64]) -> String {
        let depth = self.rng.int(0, 3);
        if !self.rng.one_in(5) {
            let vars: Vec<Var> = shape.iter().map(|&size| self.new_var(size)).collect();
            return format!("|{}| {}", names(&vars), self.value(&vars, depth));
        }
        let sources = self.shape();
        let vars: Vec<Var> = sources.iter().map(|&size| self.new_var(size)).collect();
        let (mut lets, mut inside, mut index) = (String::new(), Vec::new(), Vec::new());
        for (axis, &size) in shape.iter().enumerate() {
            lets += &format!("let a{axis} = {}; ", self.index(&vars, size, 1));
            inside.push(format!("0 <= a{axis} && a{axis} < {size}"));
            index.push(format!("a{axis}"));
        }
        let ranges: String = sources.iter().map(|size| format!("0..{size}, ")).collect();
        format!(
            "scatter_sum({ranges}|{}| {{ {lets}if {} {{ Some(([{}], {})) }} else {{ None }} }})",
            names(&vars),
            inside.join(" && "),
            index.join(", "),
            self.value(&vars, depth.min(1)),
        )
    }

    fn value(&mut self, vars: &[Var], depth: i64) -> String {
        if depth == 0 {
            return self.read(vars);
        }
        if self.rng.one_in(3) && 2 * points(vars) <= MOST_POINTS {
            return self.reduction(vars, depth);
        }
        let shallower = self.rng.int(0, depth - 1);
        let (a, b) = (self.value(vars, depth - 1), self.value(vars, shallower));
        match self.rng.int(0, 11) {
            0 | 1 => format!("({a} * {b})"),
            2 => format!("({a} + {b})"),
            3 => format!("({a} - 0.75 * {b})"),
            4 => format!("({a} / (2.0 + {b}.sin()))"),
            5 => format!("{a}.{}({b})", self.rng.pick(&["max", "min"])),
            6 | 7 => format!("(if {} {{ {a} }} else {{ {b} }})", self.condition(vars)),
            8 => format!("(if {} {{ {a} }} else {{ 0.0 }})", self.condition(vars)),
            9 => format!("(({} as real * 0.125 - 0.5) * {a})", self.affine(vars)),
            10 => {
                let method = self.rng.pick(&["sqrt()", "ln()", "ln_1p()", "powf(-1.5)"]);
                format!("({a}.abs() + 0.5).{method}")
            }
            _ => {
                let smooth = [
                    "tanh()",
                    "cos()",
                    "erf()",
                    "sigmoid()",
                    "sin().exp()",
                    "powi(2)",
                ];
                format!("{a}.{}", self.rng.pick(&smooth))
            }
        }
    }

    fn reduction(&mut self, outer: &[Var], depth: i64) -> String {
        let op = self.rng.pick(&["sum", "sum", "sum", "max", "min"]);
        let (mut own, mut ranges) = (Vec::new(), String::new());
        for _ in 0..self.rng.int(1, 2) {
            let room = MOST_POINTS / points(outer) / points(&own);
            let count = self.rng.pick(&[2, 2, 3, 3, 4, 7, 16, 70]).min(room);
            let start = self.rng.pick(outer).0;
            ranges += &match self.rng.int(0, 11) {
                0 => format!("{start} - 1..{start} + {}, ", count - 1),
                1 => format!("0..{start} % {count} + 1, "),
                2 if op == "sum" && own.is_empty() && room >= 10 => {
                    let end = format!("ids.get([{start} + 1]).unwrap_or(9)");
                    format!("ids.get([{start}]).unwrap_or(0)..{end}, ")
                }
                _ => format!("0..{count}, "),
            };
            own.push(self.new_var(count));
        }
        // Leaving out an outer variable makes the reduction one to hoist.
        let skipped = self.rng.int(0, 2 * outer.len() as i64) as usize;
        let mut vars = outer.to_vec();
        if skipped < vars.len() {
            vars.remove(skipped);
        }
        vars.extend(own.clone());
        let body = match self.rng.one_in(3) {
            true => format!("{} * {}", self.read(&vars), self.read(&vars)),
            false => self.value(&vars, depth - 1),
        };
        format!("{op}({ranges}|{}| {body})", names(&own))
    }

    fn condition(&mut self, vars: &[Var]) -> String {
        let (index, n) = (self.affine(vars), self.rng.int(2, 4));
        match self.rng.int(0, 4) {
            0 => format!("{index} % {n} == {}", self.rng.int(0, 1)),
            1 => format!("{index} < {}", self.affine(vars)),
            2 => format!("{index} >= {n} && {} != 1", self.rng.pick(vars).0),
            3 => format!("ids.get([{index}]).unwrap_or(0) > {n}"),
            _ => format!("{} > 0.125", self.read(vars)),
        }
    }

    fn read(&mut self, vars: &[Var]) -> String {
        let newest = self.tensors[self.tensors.len() - 1].clone();
        let (name, shape) = match self.rng.one_in(3) {
            true => newest,
            false => self.rng.pick(&self.tensors),
        };
        // Most axes follow one variable each, as in real ops; the others take any index.
        let index = shape.iter().enumerate().map(|(axis, &size)| {
            let own = &vars[axis % vars.len()..][..1];
            match self.rng.int(0, 5) {
                0 | 1 => own[0].0.clone(),
                2 => self.index(own, size, 2),
                3 => self.index(&[own, &vars[vars.len() - 1..]].concat(), size, 1),
                _ => self.index(vars, size, 1),
            }
        });
        let index = index.collect::<Vec<_>>().join(", ");
        let outside = self.rng.pick(&["0.0", "0.0", "0.0", "-0.5"]);
        format!("{name}.get([{index}]).unwrap_or({outside})")
    }

    fn affine(&mut self, vars: &[Var]) -> String {
        let mut text = format!("({}", self.rng.pick(&[0, 0, 0, -1, -2, 1, 5]));
        for _ in 0..self.rng.pick(&[1, 1, 2, 2, 3]) {
            let factor = self.rng.pick(&[1, 1, 1, 1, 2, 2, 3, 4, -1, -2]);
            text += &format!(" + {} * {factor}", self.rng.pick(vars).0);
        }
        text + ")"
    }

    fn index(&mut self, vars: &[Var], size: i64, depth: i64) -> String {
        if depth == 0 {
            return match self.rng.one_in(2) {
                true => self.rng.pick(vars).0,
                false => self.affine(vars),
            };
        }
        let inner = self.index(vars, size, depth - 1);
        let (last, n) = (size - 1, self.rng.int(2, 5));
        match self.rng.int(0, 13) {
            0 => format!("({inner} / {n})"),
            1 => format!("({inner} * {n} / {})", self.rng.int(2, 7)),
            2 => format!("({inner} % {})", self.rng.pick(&[size, n])),
            3 => format!("({inner} - {n}).clamp(0, {last})"),
            4 => format!("({last} - ({last} - ({inner} - {n}).abs()).abs())"),
            5 => format!(
                "(if {inner} < {n} {{ {inner} }} else {{ {} }})",
                self.affine(vars)
            ),
            6 => {
                let scale = self.rng.pick(&[0.5, 0.25, 0.37, 1.7]);
                let tap = self.rng.pick(&[vars[vars.len() - 1].0.as_str(), "0"]);
                format!("((({inner} as real + 0.5) * {scale} - 0.5).floor() as i64 + {tap})")
            }
            7 => format!("({inner} * {inner} % {size})"),
            8 | 9 => format!("ids.get([{inner}]).unwrap_or(0)"),
            10 => format!("(ids.get([{inner}]).unwrap_or(1) + {})", self.affine(vars)),
            _ => self.affine(vars),
        }
    }
}
