//! A small model of random weights, against plain Rust. Nothing is downloaded.

use std::collections::BTreeMap;
use std::process::Command;

use opforge::{AnyTensor, Counters, Device, Float, Tensor, bf16, save_tensors};
use opforge_llm::{Config, Folder, Generation, Model, Sampling};
use serde_json::{Value, json};

const WIDTH: usize = 64;
const HEAD: usize = 16;
const WORDS: usize = 40;

struct Small {
    folder: tempfile::TempDir,
    weights: BTreeMap<String, Tensor<f32>>,
}

fn config() -> Value {
    json!({"model_type": "llama", "vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 96,
           "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
           "max_position_embeddings": 200, "rms_norm_eps": 1e-5, "rope_theta": 100.0})
}

impl Small {
    fn new() -> Self {
        let mut small = Self {
            folder: tempfile::tempdir().unwrap(),
            weights: BTreeMap::new(),
        };
        let vocab: BTreeMap<_, _> = (0..WORDS).map(|id| (format!("w{id}"), id)).collect();
        small.write("config.json", &config());
        small.write(
            "tokenizer.json",
            &json!({"pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"}}),
        );
        let template =
            "{{ bos_token }} {% for m in messages %}{{ m.content.strip() }}{% endfor %} w2";
        small.write(
            "tokenizer_config.json",
            &json!({"chat_template": template, "bos_token": "w1"}),
        );
        let (config, mut state) = (Config::read(&small.path("config.json")).unwrap(), 1_u32);
        let mut draw = |name: &str, shape: &[usize]| {
            let values = (0..shape.iter().product()).map(|_: usize| {
                state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                ((state >> 8) as f32 / 16_777_216.0 - 0.5) * 0.6 + f32::from(shape.len() == 1)
            });
            let tensor = Tensor::from_vec(&Device::cpu(), values.collect(), shape)?;
            small.weights.insert(name.to_owned(), tensor.clone());
            Ok(tensor)
        };
        Model::new(&Device::cpu(), config, &mut draw, false).unwrap();
        let all = small
            .weights
            .iter()
            .map(|(name, tensor)| (&**name, tensor as &dyn AnyTensor));
        save_tensors(small.path("model.safetensors"), &Vec::from_iter(all)).unwrap();
        small
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, json: &Value) {
        std::fs::write(self.path(name), json.to_string()).unwrap();
    }

    fn model<T: Float>(&self, device: &Device, four_bits: bool) -> Model<T> {
        let folder = Folder::open(self.folder.path().to_str().unwrap()).unwrap();
        Model::new(
            device,
            folder.config().unwrap(),
            &mut |name, _| folder.tensor(device, name),
            four_bits,
        )
        .unwrap()
    }

    /// The logits after each of `tokens`.
    fn reference(&self, tokens: &[u32]) -> Vec<Vec<f32>> {
        let weights: BTreeMap<_, _> = self
            .weights
            .iter()
            .map(|(name, tensor)| (name, tensor.to_vec().unwrap()))
            .collect();
        let weight = |name: &str| &weights[&format!("{name}.weight")];
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let times = |name: &str, x: &[f32]| {
            Vec::from_iter(weight(name).chunks(x.len()).map(|row| dot(row, x)))
        };
        let norm = |name: &str, x: &[f32]| {
            let root = (dot(x, x) / WIDTH as f32 + 1e-5).sqrt();
            Vec::from_iter(x.iter().zip(weight(name)).map(|(x, gain)| x / root * gain))
        };
        let turn = |mut heads: Vec<f32>, position: usize| {
            for head in heads.chunks_mut(HEAD) {
                for pair in 0..HEAD / 2 {
                    let (sin, cos) = (position as f32
                        * 100_f32.powf(-2.0 * pair as f32 / HEAD as f32))
                    .sin_cos();
                    let (a, b) = (head[pair], head[pair + HEAD / 2]);
                    (head[pair], head[pair + HEAD / 2]) = (a * cos - b * sin, b * cos + a * sin);
                }
            }
            heads
        };
        let (mut seen, mut logits) = (vec![Vec::new(); 2], Vec::new());
        for (position, &token) in tokens.iter().enumerate() {
            let mut x = weight("model.embed_tokens")[token as usize * WIDTH..][..WIDTH].to_vec();
            for (layer, seen) in seen.iter_mut().enumerate() {
                let at = |name: &str| format!("model.layers.{layer}.{name}");
                let h = norm(&at("input_layernorm"), &x);
                let [q, k, v] =
                    ["q", "k", "v"].map(|name| times(&at(&format!("self_attn.{name}_proj")), &h));
                seen.push((turn(k, position), v));
                let mut attended = Vec::new();
                for (head, q) in turn(q, position).chunks(HEAD).enumerate() {
                    let own = head / 2 * HEAD;
                    let shares = Vec::from_iter(
                        seen.iter()
                            .map(|(k, _)| f64::from(dot(q, &k[own..]) / 4.0).exp()),
                    );
                    let mean = |d| {
                        seen.iter()
                            .zip(&shares)
                            .map(|((_, v), share)| f64::from(v[own + d]) * share)
                            .sum::<f64>()
                    };
                    attended
                        .extend((0..HEAD).map(|d| (mean(d) / shares.iter().sum::<f64>()) as f32));
                }
                x.iter_mut()
                    .zip(times(&at("self_attn.o_proj"), &attended))
                    .for_each(|(x, change)| *x += change);
                let h = norm(&at("post_attention_layernorm"), &x);
                let gated = times(&at("mlp.gate_proj"), &h)
                    .into_iter()
                    .zip(times(&at("mlp.up_proj"), &h));
                let gated =
                    Vec::from_iter(gated.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up));
                x.iter_mut()
                    .zip(times(&at("mlp.down_proj"), &gated))
                    .for_each(|(x, change)| *x += change);
            }
            logits.push(times("lm_head", &norm("model.norm", &x)));
        }
        logits
    }

    /// For each token that the model gives, its reference logit and all of them from the greatest down.
    fn ranked<T: Float>(&self, model: &Model<T>, sampling: Sampling) -> Vec<(f32, Vec<f32>)> {
        let prompt = Vec::from_iter((0..50).map(|at| at * 7 % WORDS as u32));
        let answer = Vec::from_iter(
            Generation::new(model, &prompt, 30, sampling)
                .unwrap()
                .map(Result::unwrap),
        );
        assert!(answer.len() == 30 && answer.iter().any(|&token| token != answer[0]));
        let logits = self
            .reference(&[&prompt[..], &answer].concat())
            .split_off(prompt.len() - 1);
        let ranked = answer.iter().zip(logits).map(|(&token, mut logits)| {
            let own = logits[token as usize];
            logits.sort_by(|a, b| b.total_cmp(a));
            (own, logits)
        });
        ranked.collect()
    }

    /// The mean of how far each greedy token's logit is from the greatest.
    fn regret<T: Float>(&self, device: &Device, four_bits: bool) -> f32 {
        let ranked = self.ranked(&self.model::<T>(device, four_bits), Sampling::GREEDY);
        ranked.iter().map(|(own, all)| all[0] - own).sum::<f32>() / ranked.len() as f32
    }

    fn run(&self, prompt: &str) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_opforge-llm"));
        command
            .args(["--cpu", "--tokens", "3", "--prompt", prompt, "--model"])
            .arg(self.folder.path());
        let output = command.output().unwrap();
        let [out, error] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() {
            Ok(out)
        } else {
            Err(error)
        }
    }
}

fn follows_the_reference(device: &Device) {
    let small = Small::new();
    assert_eq!(small.regret::<f32>(device, false), 0.0);
    // A token drawn blindly is about 3 from the greatest.
    assert!(small.regret::<bf16>(device, false) < 0.05);
    assert!(small.regret::<bf16>(device, true) < 0.8);

    let model = small.model::<f32>(device, false);
    let draw = |top_k, top_p, seed| {
        small.ranked(
            &model,
            Sampling {
                temperature: 2.0,
                top_k,
                top_p,
                seed,
            },
        )
    };
    let drawn = draw(3, 1.0, 5);
    assert!(
        drawn.iter().all(|(own, all)| *own >= all[2])
            && drawn.iter().any(|(own, all)| *own == all[2])
    );
    assert!(drawn == draw(3, 1.0, 5) && drawn != draw(3, 1.0, 6));
    let drawn = draw(WORDS, 0.3, 5);
    assert!(drawn.iter().any(|(own, all)| *own < all[0]));
    for (own, all) in drawn {
        let mass = |above: f32| {
            all.iter()
                .filter(|&&logit| logit > above)
                .map(|logit| (logit / 2.0).exp())
                .sum::<f32>()
        };
        assert!(mass(own) < 0.301 * mass(f32::MIN));
    }

    let mut tokens = Generation::new(&model, &[1, 2], usize::MAX, Sampling::GREEDY).unwrap();
    tokens.nth(2).unwrap().unwrap();
    let before = Counters::read();
    assert_eq!(tokens.map(Result::unwrap).count(), 200 - 1 - 3);
    assert_eq!(Counters::read().plans, before.plans);
}

fn the_command_streams_an_answer_and_names_what_is_wrong() {
    let small = Small::new();
    let logits = small.reference(&[1, 7, 8, 2]).pop().unwrap();
    let first = (0..WORDS)
        .max_by(|&a, &b| logits[a].total_cmp(&logits[b]))
        .unwrap();
    let answer = small.run(" w7 w8").unwrap();
    assert!(
        answer.starts_with(&format!("w{first} ")) && answer.split_whitespace().count() == 3,
        "{answer}"
    );

    let refuses = |prompt: &str, words: &str| {
        let error = small.run(prompt).unwrap_err();
        assert!(
            error.contains(words) && error.lines().count() == 1,
            "{error}"
        );
    };
    refuses(
        &"w3 ".repeat(199),
        "the prompt has 201 tokens, but the model's context is 200",
    );
    for (key, value, words) in [
        (
            "model_type",
            json!("gpt2"),
            "config.json: the architecture is \"gpt2\"",
        ),
        ("attention_bias", json!(true), "`attention_bias` is true"),
        (
            "intermediate_size",
            json!(95),
            "`model.layers.0.mlp.gate_proj.weight` has shape [96, 64]",
        ),
        (
            "num_hidden_layers",
            json!(3),
            "there is no tensor `model.layers.2.",
        ),
    ] {
        let mut changed = config();
        changed[key] = value;
        small.write("config.json", &changed);
        refuses("w3", words);
    }
    for file in ["tokenizer.json", "model.safetensors", "config.json"] {
        std::fs::remove_file(small.path(file)).unwrap();
        refuses("w3", file);
    }
}

/// One test, since the counters are the process's.
#[test]
fn on_the_cpu() {
    follows_the_reference(&Device::cpu());
    the_command_streams_an_answer_and_names_what_is_wrong();
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() {
    follows_the_reference(&Device::cuda(0).unwrap());
}
