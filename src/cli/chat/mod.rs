//! `ncl chat`: one reply for a script, or a conversation for a person.

mod conversation;
mod screen;

use std::{
    cell::RefCell,
    io::{IsTerminal, Read},
    process::ExitCode,
    time::Duration,
};

use nacelle_actors::home::Home;
use nacelle_schema::{Code, Result, entities::Provider, link::MAX_TEXT, refuse};
use serde_json::{Value, json};

use self::screen::Screen;
use super::{
    client::Client,
    init::{CONNECT_A_MODEL, Init},
    output,
};
use crate::{
    broker::Mode,
    channels::terminal::{ChatEvent, TurnEnd, TurnOutcome},
    config::Settings,
    resources::seed::FIRST_AGENT,
};

#[derive(clap::Args)]
pub struct Chat {
    /// The message. Without it, piped input is the message
    text: Vec<String>,
    /// The agent's id or folder
    #[arg(long, default_value = FIRST_AGENT)]
    group: String,
}

impl Chat {
    pub async fn run(self, home: Home, json: bool) -> Result<ExitCode> {
        let text = self.message()?;
        if !home.settings().try_exists()? || !home.central().try_exists()? {
            let runtime = Init::default().create(&home).await?.runtime.kind;
            eprintln!("Created a Nacelle home at {}, with {runtime} sandboxes.", home.root().display());
        }
        let client = Client::open(&home, Mode::Terminal).await?;
        let talk = Talk { client: &client, group: &self.group, screen: RefCell::new(Screen::new(json)) };
        let talked = async {
            talk.say_if_modelless(&home).await?;
            match text {
                Some(text) => talk.once(&text, json).await,
                None => conversation::hold(&talk, &home).await.map(|()| ExitCode::SUCCESS),
            }
        };
        let talked = talked.await;
        client.close().await;
        talked
    }

    /// `None` for a conversation.
    fn message(&self) -> Result<Option<String>> {
        let mut text = self.text.join(" ");
        if self.text.is_empty() {
            if std::io::stdin().is_terminal() {
                return Ok(None);
            }
            let read = std::io::stdin().take(MAX_TEXT as u64 + 4).read_to_string(&mut text);
            read.map_err(|error| {
                Code::Invalid
                    .because(format!("the input must be UTF-8 text of at most {MAX_TEXT} bytes: {error}"))
            })?;
            text =
                text.trim_start_matches('\u{feff}').replace("\r\n", "\n").trim_end_matches('\n').to_owned();
        }
        if text.trim().is_empty() {
            refuse!(Usage, "there is nothing to send: give a text, or run `ncl chat` in a terminal");
        }
        Ok(Some(text))
    }
}

struct Talk<'a> {
    client: &'a Client,
    group: &'a str,
    screen: RefCell<Screen>,
}

impl Talk<'_> {
    async fn say_if_modelless(&self, home: &Home) -> Result<()> {
        let config = self.client.call("groups config get", json!({ "id": self.group })).await?;
        // A script that talks to a served broker is spared the advice.
        let wants_advice = std::io::stderr().is_terminal() || self.client.runs_its_own();
        if wants_advice
            && config["provider"] == Provider::Basic.as_str()
            && Settings::load(home)?.models.is_empty()
        {
            eprintln!("{CONNECT_A_MODEL}\n");
        }
        Ok(())
    }

    async fn stream(&self, command: &str, args: Value) -> Result<Value> {
        self.client
            .stream(command, args, |event| {
                self.screen.borrow_mut().show(serde_json::from_value::<ChatEvent>(event)?)
            })
            .await
    }

    /// Ctrl-C stops the agent's turn, and a second one stops waiting.
    async fn turn(&self, text: &str) -> Result<TurnEnd> {
        let interrupted = async {
            tokio::signal::ctrl_c().await?;
            self.client.call("chat", json!({ "group": self.group, "text": "/stop" })).await?;
            tokio::signal::ctrl_c().await?;
            Ok(TurnEnd { outcome: TurnOutcome::Failed, reason: Some("stopped waiting".into()) })
        };
        let redraw = async {
            loop {
                tokio::time::sleep(Duration::from_millis(80)).await;
                self.screen.borrow_mut().redraw()?;
            }
        };
        let end = tokio::select! {
            end = self.stream("chat", json!({ "group": self.group, "text": text })) => end.and_then(|end| Ok(serde_json::from_value(end)?)),
            end = interrupted => end,
            end = redraw => end,
        };
        self.screen.borrow_mut().end_turn()?;
        end
    }

    async fn once(&self, text: &str, json: bool) -> Result<ExitCode> {
        let TurnEnd { outcome, reason } = self.turn(text).await?;
        if json {
            let messages = self.screen.borrow_mut().take_collected();
            output::print(&json!({ "outcome": outcome, "reason": reason, "messages": messages }), &[], true)?;
        }
        match (outcome, reason) {
            (_, Some(reason)) => refuse!(Unavailable, "{reason}"),
            (TurnOutcome::Failed, None) => Ok(ExitCode::FAILURE),
            (TurnOutcome::Answered | TurnOutcome::Silent, None) => Ok(ExitCode::SUCCESS),
        }
    }
}
