//! Rendering the templates.

use std::sync::LazyLock;

use opforge_templates::TEMPLATES;
use tera::{Context, Tera};

static ENGINE: LazyLock<Result<Tera, String>> = LazyLock::new(|| {
    let mut tera = Tera::new();
    let added = tera.add_raw_templates(TEMPLATES.iter().copied());
    added.map_err(|error| format!("a CUDA template is broken: {error}"))?;
    Ok(tera)
});

pub fn render(name: &str, context: &Context) -> Result<String, String> {
    let rendered = ENGINE.as_ref()?.render(name, context);
    rendered.map_err(|error| format!("the CUDA template {name} is broken: {error}"))
}
