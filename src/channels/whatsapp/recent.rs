//! The last messages, because a reply names what it quotes only by id, and the API cannot look one up.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
};

use nacelle_schema::text::preview;

const KEPT: usize = 1000;
const KEPT_CHARS: usize = 1000;

#[derive(PartialEq)]
pub enum Author {
    Person,
    Bot,
}

struct Message {
    chat: String,
    id: String,
    text: String,
    author: Author,
}

/// Newest first.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<Message>>);

impl Recent {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Message>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, chat: &str, id: &str, text: &str, author: Author) {
        let mut messages = self.lock();
        messages.truncate(KEPT - 1);
        let text = preview(text, KEPT_CHARS).into_owned();
        messages.push_front(Message { chat: chat.to_owned(), id: id.to_owned(), text, author });
    }

    pub fn text(&self, chat: &str, id: &str) -> Option<String> {
        self.lock().iter().find(|it| it.chat == chat && it.id == id).map(|it| it.text.clone())
    }

    pub fn last_from_person(&self, chat: &str) -> Option<String> {
        self.lock().iter().find(|it| it.chat == chat && it.author == Author::Person).map(|it| it.id.clone())
    }
}
