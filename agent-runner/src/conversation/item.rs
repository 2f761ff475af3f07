//! What a conversation is made of, in a form that belongs to no one protocol.

use std::{fmt::Write, path::PathBuf};

use nacelle_schema::message::RowKey;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::{clip::clip, tools::Output};

/// Too many tokens for English and about right for Chinese, so an estimate errs towards compacting early.
pub const BYTES_PER_TOKEN: usize = 3;
const IMAGE_TOKENS: usize = 1600;

pub struct Entry {
    pub id: i64,
    pub item: Item,
    /// The unsettled rows that it belongs to. None once its turn has ended.
    pub owners: Vec<RowKey>,
    /// An estimate.
    pub tokens: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    /// Framed rows, or a note from the runner. Images stay on disk, so the journal stays small.
    Input { text: String, images: Vec<PathBuf> },
    /// One answer from a model, with the results of the tools that it called.
    Step { model: String, parts: Vec<Part> },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Text(String),
    Call(Call),
    /// Goes back unchanged, and only to the model that made it.
    Reasoning(Map<String, Value>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// As the model's server knows it.
    pub id: String,
    /// Names whatever the call sends, so that a later runner can see whether it did.
    pub effect: Uuid,
    pub name: String,
    pub input: Map<String, Value>,
    /// A signature that some servers attach to a call and want back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extra_content: Option<Value>,
    pub result: Option<Output>,
}

impl Item {
    pub fn note(text: &str) -> Self {
        Self::Input { text: format!("<note>{text}</note>"), images: Vec::new() }
    }

    pub fn parts(&self) -> &[Part] {
        match self {
            Self::Input { .. } => &[],
            Self::Step { parts, .. } => parts,
        }
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.parts().iter().filter_map(|part| if let Part::Call(call) = part { Some(call) } else { None })
    }

    pub fn calls_mut(&mut self) -> impl Iterator<Item = &mut Call> {
        let parts = if let Self::Step { parts, .. } = self { parts.as_mut_slice() } else { &mut [] };
        parts.iter_mut().filter_map(|part| if let Part::Call(call) = part { Some(call) } else { None })
    }

    /// What was written, without reasoning or tool calls.
    pub fn text(&self) -> String {
        match self {
            Self::Input { text, .. } => text.clone(),
            Self::Step { parts, .. } => parts
                .iter()
                .filter_map(|part| if let Part::Text(text) = part { Some(&**text) } else { None })
                .collect(),
        }
    }

    pub fn images(&self) -> impl Iterator<Item = &PathBuf> {
        let own = if let Self::Input { images, .. } = self { images.as_slice() } else { &[] };
        own.iter().chain(self.calls().flat_map(|call| &call.result).flat_map(|result| &result.images))
    }

    pub fn drop_images(&mut self) {
        let hide = |text: &mut String, images: &mut Vec<PathBuf>| {
            if !std::mem::take(images).is_empty() {
                text.push_str("\n<note>The images here cannot be shown to you.</note>");
            }
        };
        if let Self::Input { text, images } = self {
            hide(text, images);
        }
        self.calls_mut()
            .flat_map(|call| &mut call.result)
            .for_each(|result| hide(&mut result.text, &mut result.images));
    }

    /// `json` is this item as it is stored.
    pub fn tokens(&self, json: &str) -> usize {
        json.len() / BYTES_PER_TOKEN + self.images().count() * IMAGE_TOKENS
    }

    /// Clips it to about this size.
    pub fn shrink(&mut self, tokens: usize) {
        if self.images().count() * IMAGE_TOKENS > tokens {
            self.drop_images();
        }
        let bytes = tokens * BYTES_PER_TOKEN / (1 + 2 * self.calls().count());
        let shorten = |text: &mut String| *text = clip(text, bytes).into_owned();
        match self {
            Self::Input { text, .. } => shorten(text),
            Self::Step { parts, .. } => parts.iter_mut().for_each(|part| match part {
                Part::Text(text) => shorten(text),
                Part::Call(call) => {
                    call.result.iter_mut().for_each(|result| shorten(&mut result.text));
                    for value in call.input.values_mut() {
                        if let Value::String(text) = value {
                            shorten(text);
                        }
                    }
                }
                Part::Reasoning(_) => {}
            }),
        }
    }

    /// What a search should find: the words of both sides, and not the output of tools.
    pub fn spoken(&self) -> String {
        let sent = self.calls().filter_map(|call| call.input.get("text")?.as_str().map(str::to_owned));
        let said: Vec<_> = sent.chain([self.text()]).filter(|text| !text.trim().is_empty()).collect();
        let speaker = if matches!(self, Self::Step { .. }) && !said.is_empty() { "You: " } else { "" };
        format!("{speaker}{}", said.join("\n"))
    }

    /// For a reader or a summariser, with each piece clipped to `limit` bytes.
    pub fn transcript(&self, limit: usize) -> String {
        let mut lines = match (self, self.text()) {
            (_, text) if text.trim().is_empty() => String::new(),
            (Self::Input { .. }, text) => format!("{}\n\n", clip(&text, limit)),
            (Self::Step { .. }, text) => format!("Agent: {}\n\n", clip(&text, limit)),
        };
        for call in self.calls() {
            let input = Value::from(call.input.clone()).to_string();
            let result = call.result.as_ref().map_or("(none yet)", |result| &result.text);
            // Writing to a string cannot fail.
            let _ = write!(
                lines,
                "Tool {}: {}\nResult: {}\n\n",
                call.name,
                clip(&input, limit),
                clip(result, limit)
            );
        }
        lines
    }
}
