//! The interactive loop: a prompt with editing and history, above which unasked messages appear.

use std::{path::PathBuf, sync::mpsc};

use nacelle_actors::home::Home;
use nacelle_schema::{Code, Error, Result};
use rustyline::{Cmd, DefaultEditor, KeyCode, KeyEvent, Modifiers, error::ReadlineError};
use serde_json::json;
use tokio::sync::oneshot;

use super::Talk;
use crate::{channels::terminal::TurnOutcome, cli::output::printable};

fn terminal_error(error: ReadlineError) -> Error {
    Code::Unavailable.because(format!("terminal: {error}"))
}

pub(super) async fn hold(talk: &Talk<'_>, home: &Home) -> Result<()> {
    let mut editor = DefaultEditor::new().map_err(terminal_error)?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    // A dumb terminal has no printer, and messages then go below the prompt.
    talk.screen.borrow_mut().printer =
        editor.create_external_printer().ok().map(|printer| Box::new(printer) as _);
    eprintln!(
        "Talking to {}. Alt-Enter adds a line, Ctrl-C stops the agent, Ctrl-D leaves, /help says more.",
        talk.group
    );
    let (prompts, asked) = mpsc::channel();
    let history = home.root().join("chat-history");
    std::thread::spawn(move || read_lines(editor, history, asked));

    let converse = async {
        loop {
            let (reply, line) = oneshot::channel();
            talk.screen.borrow_mut().at_prompt = true;
            // If the thread has gone, the reply is dropped and that ends the conversation.
            let _ = prompts.send(reply);
            let line = line.await.unwrap_or(Err(ReadlineError::Eof));
            talk.screen.borrow_mut().at_prompt = false;
            match line {
                Ok(text) if ["/exit", "/quit"].contains(&text.trim()) => return Ok(()),
                Ok(text) if !text.trim().is_empty() => say(talk, &text).await,
                Ok(_) | Err(ReadlineError::Interrupted) => {}
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(terminal_error(error)),
            }
        }
    };
    let follow = async {
        loop {
            // A broker that restarts is found again. Meanwhile each turn says that it is away.
            let _ = talk.stream("chat follow", json!({ "group": talk.group })).await;
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    };
    tokio::select! { end = converse => end, end = follow => end }
}

async fn say(talk: &Talk<'_>, text: &str) {
    match talk.turn(text).await.map(|end| (end.outcome, end.reason)) {
        Ok((_, Some(reason))) | Err(Error { message: reason, .. }) => {
            eprintln!("ncl: {}\n", printable(&reason))
        }
        Ok((TurnOutcome::Silent, None)) => eprintln!("(no reply)\n"),
        Ok(_) => {}
    }
}

/// Reads one line for each request, on a thread of its own, since the editor blocks.
fn read_lines(
    mut editor: DefaultEditor,
    history: PathBuf,
    asked: mpsc::Receiver<oneshot::Sender<rustyline::Result<String>>>,
) {
    // History is a convenience: there is none at first, and a chat goes on without it.
    let _ = editor.load_history(&history);
    for reply in asked {
        let line = editor.readline("› ");
        if let Ok(text) = &line {
            let _ = editor.add_history_entry(text).and_then(|_| editor.append_history(&history));
        }
        // The conversation may have ended meanwhile.
        let _ = reply.send(line);
    }
}
