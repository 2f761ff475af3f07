//! A model's answer, put together from the pieces of either protocol.

use std::{collections::HashSet, ops::AddAssign};

use nacelle_schema::link::MAX_TEXT;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use super::Request;
use crate::{
    conversation::{Call, Item, Part},
    tools::{Output, wire_name},
};

const MAX_PIECES: usize = 256;

pub struct Reply {
    pub step: Item,
    pub stop: Stop,
    pub usage: Usage,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stop {
    Done,
    /// Cut off at a limit on its length.
    Length,
    Refused,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// Without `cached`.
    pub input: u64,
    pub cached: u64,
    pub output: u64,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.input = self.input.saturating_add(more.input);
        self.cached = self.cached.saturating_add(more.cached);
        self.output = self.output.saturating_add(more.output);
    }
}

#[derive(Default)]
pub struct Draft {
    /// Each under the index by which the stream adds to it.
    pub pieces: Vec<(u64, Piece)>,
    pub stop: Option<Stop>,
    pub usage: Usage,
    pub ended: bool,
    /// Bytes of text, reasoning and arguments so far.
    pub length: usize,
}

pub enum Piece {
    Text(String),
    Call { id: String, name: String, arguments: String, extra_content: Option<Value> },
    Reasoning(Map<String, Value>),
}

/// Adds to a text field of a piece of reasoning.
pub fn extend_field(fields: &mut Map<String, Value>, name: &str, more: &str) {
    match fields.get_mut(name) {
        Some(Value::String(text)) => text.push_str(more),
        _ => drop(fields.insert(name.to_owned(), more.into())),
    }
}

impl Draft {
    pub fn piece(&mut self, index: u64) -> Option<&mut Piece> {
        self.pieces.iter_mut().rev().find(|(known, _)| *known == index).map(|(_, piece)| piece)
    }

    pub fn is_overlong(&self) -> bool {
        self.length > 2 * MAX_TEXT || self.pieces.len() > MAX_PIECES
    }

    /// Whatever the model wrote, the step is one that either protocol accepts back.
    pub fn into_reply(self, request: &Request<'_>) -> Reply {
        let stop = self.stop.unwrap_or(Stop::Done);
        let mut ids: HashSet<_> = if self.pieces.iter().any(|(_, piece)| matches!(piece, Piece::Call { .. }))
        {
            request.items.iter().flat_map(|item| item.calls()).map(|call| call.id.clone()).collect()
        } else {
            HashSet::new()
        };
        let part = |(_, piece)| match piece {
            Piece::Text(text) => Part::Text(text),
            Piece::Reasoning(fields) => Part::Reasoning(fields),
            Piece::Call { id, name, arguments, extra_content } => {
                let effect = Uuid::new_v4();
                let usable = id == wire_name(&id) && ids.insert(id.clone());
                let id = if usable { id } else { format!("call_{}", effect.simple()) };
                let (input, result) = match input(&arguments, stop) {
                    Ok(input) => (input, None),
                    Err(fault) => (Map::new(), Some(Output::error(fault))),
                };
                Part::Call(Call { id, effect, name: wire_name(&name), input, extra_content, result })
            }
        };
        let parts = self.pieces.into_iter().map(part).collect();
        Reply { step: Item::Step { model: request.model.model.clone(), parts }, stop, usage: self.usage }
    }
}

fn input(arguments: &str, stop: Stop) -> Result<Map<String, Value>, String> {
    match serde_json::from_str(arguments) {
        Ok(input) => Ok(input),
        Err(_) if stop == Stop::Length => {
            Err("Not run: your answer reached its length limit inside this call. Do it in smaller parts."
                .into())
        }
        Err(_) if arguments.trim().is_empty() => Ok(Map::new()),
        Err(error) => Err(format!("Not run: the arguments must be one JSON object: {error}")),
    }
}
