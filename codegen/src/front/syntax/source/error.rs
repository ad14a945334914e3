//! Mistakes in source text, and how they are shown.

use std::fmt;
use std::path::PathBuf;

use proc_macro2::Span;

use super::files::{File, FileId};

/// How many characters of a long line are shown on each side of the mistake's start.
const CONTEXT: usize = 100;

/// A mistake in source text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct SyntaxError {
    pub file: Option<PathBuf>,
    /// Lines and columns count from 1. Both are 0 if the mistake has no one place.
    pub line: usize,
    pub column: usize,
    pub message: String,
    /// The line, and carets beneath it.
    excerpt: String,
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self
            .file
            .as_ref()
            .map(|file| format!("{}:", file.display()));
        let place = (self.line > 0).then(|| format!("{}:{}:", self.line, self.column));
        let start: String = file.into_iter().chain(place).collect();
        let gap = if start.is_empty() { "" } else { " " };
        write!(f, "{start}{gap}{}{}", self.message, self.excerpt)
    }
}

pub(super) type Result<T> = std::result::Result<T, Mistake>;

/// A [`SyntaxError`] that is still cheap to drop.
#[derive(Clone)]
pub(super) struct Mistake {
    at: Option<(FileId, Span)>,
    pub message: String,
    /// Whether rustc, which sees other crates and expands macros, might accept the source.
    pub doubtful: bool,
}

impl Mistake {
    pub fn new(file: FileId, span: Span, message: impl ToString) -> Self {
        Self {
            at: Some((file, span)),
            ..Self::general(message)
        }
    }

    /// One that is about the source as a whole.
    pub fn general(message: impl ToString) -> Self {
        Self {
            at: None,
            message: message.to_string(),
            doubtful: false,
        }
    }

    /// An error at the end of the input has no token of its own, and is put at `start`.
    pub fn of_syntax(file: FileId, start: Span, error: &syn::Error) -> Self {
        let span = Some(error.span()).filter(|span| !span.byte_range().is_empty());
        Self::new(file, span.unwrap_or(start), error)
    }

    pub fn doubtful_if(self, doubtful: bool) -> Self {
        Self { doubtful, ..self }
    }

    /// One that has no place is put in the file `top`.
    pub fn shown_in(self, files: &[File], top: FileId) -> SyntaxError {
        let file = files.get(self.at.map_or(top, |(file, _)| file));
        let mut error = SyntaxError {
            file: file.and_then(|file| file.path.clone()),
            line: 0,
            column: 0,
            message: self.message,
            excerpt: String::new(),
        };
        if let (Some(file), Some((_, span))) = (file, self.at) {
            (error.line, error.column) = (span.start().line, span.start().column + 1);
            error.excerpt = excerpt(file.text(), span);
        }
        error
    }
}

fn excerpt(text: &str, span: Span) -> String {
    let (start, end) = (span.start(), span.end());
    let line = text.lines().nth(start.line.saturating_sub(1));
    let skipped = start.column.saturating_sub(CONTEXT);
    let indent = start.column - skipped;
    let shown = line.unwrap_or_default().chars().skip(skipped);
    // A tab would move the carets, and other control characters would command the terminal.
    let shown: String = (shown.take(indent + CONTEXT))
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect();
    let rest = shown.chars().count().saturating_sub(indent);
    let width = match end.line == start.line {
        true => rest.min(end.column.saturating_sub(start.column)),
        false => rest,
    };
    let (number, carets) = (start.line.to_string(), "^".repeat(width.max(1)));
    let margin = number.len();
    format!(
        "\n {number} | {shown}\n {:margin$} | {:indent$}{carets}",
        "", ""
    )
}
