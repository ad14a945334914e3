//! A model's files, in a folder or on the Hugging Face hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::{Environment, context};
use opforge::{Device, Float, Tensor};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::{Config, hub};

pub fn read_json(path: &Path) -> Result<Value> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| path.display().to_string())
}

pub struct Folder {
    path: PathBuf,
    hub_name: Option<String>,
    /// The file of each tensor, if they are in several.
    index: Value,
}

impl Folder {
    /// `model` is taken for a name on the hub if it has that form, and is no folder.
    pub fn open(model: &str) -> Result<Self> {
        let is_name = |(owner, name)| hub::is_plain(owner) && hub::is_plain(name);
        let on_hub = !Path::new(model).exists() && model.split_once('/').is_some_and(is_name);
        let mut folder = Self {
            path: if on_hub {
                hub::folder(model)?
            } else {
                model.into()
            },
            hub_name: on_hub.then(|| model.into()),
            index: Value::Null,
        };
        folder.config()?;
        if let Err(missing) = folder.file("model.safetensors") {
            folder.index = read_json(
                &folder
                    .file("model.safetensors.index.json")
                    .or(Err(missing))?,
            )?;
        }
        Ok(folder)
    }

    /// Downloads the file of a model on the hub, unless an earlier run has.
    fn file(&self, name: &str) -> Result<PathBuf> {
        ensure!(
            hub::is_plain(name),
            "`{name}` is no file of the model's own folder"
        );
        let path = self.path.join(name);
        if let (Some(model), false) = (&self.hub_name, path.exists()) {
            let missing =
                |error| anyhow!("there is no folder {model}, and the hub gave no {name}: {error}");
            hub::download(model, name, &self.path).map_err(missing)?;
        }
        ensure!(path.exists(), "there is no file {}", path.display());
        Ok(path)
    }

    fn optional_json(&self, name: &str) -> Result<Value> {
        self.file(name)
            .map_or(Ok(Value::Null), |path| read_json(&path))
    }

    pub fn config(&self) -> Result<Config> {
        Config::read(&self.file("config.json")?)
    }

    pub fn tensor<T: Float>(&self, device: &Device, name: &str) -> Result<Tensor<T>> {
        let file = match &self.index {
            Value::Null => "model.safetensors",
            index => index["weight_map"][name]
                .as_str()
                .with_context(|| format!("the index of the weights has no `{name}`"))?,
        };
        Ok(Tensor::load(device, self.file(file)?, name)?)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.file("tokenizer.json")?;
        Tokenizer::from_file(&path).map_err(|error| anyhow!("{}: {error}", path.display()))
    }

    /// The tokens that end an answer.
    pub fn stops(&self) -> Result<Vec<u32>> {
        let mut stops = Vec::new();
        for file in ["config.json", "generation_config.json"] {
            let given = &self.optional_json(file)?["eos_token_id"];
            let ids = given
                .as_array()
                .map_or(std::slice::from_ref(given), Vec::as_slice);
            stops.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        Ok(stops)
    }

    /// `text` as a user's turn of a chat; `None` if the model has no template for one.
    pub fn chat(&self, text: &str) -> Result<Option<String>> {
        let settings = self.optional_json("tokenizer_config.json")?;
        let template = match settings["chat_template"].as_str() {
            Some(template) => template.to_owned(),
            None if let Ok(path) = self.file("chat_template.jinja") => fs::read_to_string(path)?,
            None => return Ok(None),
        };
        let [bos_token, eos_token] = ["bos_token", "eos_token"].map(|key| {
            settings[key]
                .as_str()
                .or(settings[key]["content"].as_str())
                .unwrap_or("")
        });
        let mut jinja = Environment::new();
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        let messages = [context!(role => "user", content => text)];
        let values = context!(messages, bos_token, eos_token, add_generation_prompt => true);
        Ok(Some(
            jinja
                .render_str(&template, values)
                .context("the chat template")?,
        ))
    }
}
