//! `ncl chat` in a real terminal.

use std::{path::PathBuf, process::Command};

use nacelle_schema::link::Api;

use crate::{
    harness::{Broker, NCL, eventually, until},
    model::{Answer, Model},
};

/// A tmux server of its own, running `ncl chat`.
struct Terminal(PathBuf);

impl Terminal {
    async fn open(broker: &Broker) -> Self {
        let terminal = Self(broker.dir.path().join("tmux"));
        let chat = format!("'{NCL}' --home '{}' chat; echo exit $?; sleep 600", broker.home.display());
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", &chat]);
        terminal.prompt().await;
        terminal
    }

    fn tmux(&self, args: &[&str]) -> String {
        let output = Command::new("tmux")
            .args(["-u", "-f", "/dev/null", "-S"])
            .arg(&self.0)
            .args(args)
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    fn keys(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p"])
    }

    async fn shows(&self, text: &str) -> String {
        eventually(text, async || Some(self.screen()).filter(|screen| screen.contains(text))).await
    }

    async fn prompt(&self) {
        until("an empty prompt", async || self.screen().trim_end().ends_with('›')).await;
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.screen());
        }
        self.tmux(&["kill-server"]);
    }
}

#[tokio::test]
#[ignore = "needs tmux"]
async fn a_conversation_shows_activity_renders_markdown_and_can_be_stopped() {
    let model = Model::start();
    let broker = Broker::new(&model.settings("default", Api::Anthropic)).await;
    let wait = serde_json::json!({ "command": "until [ -e go ]; do sleep 0.05; done" }).to_string();
    model.script([
        Answer::Says { text: "Let me **look**.".into(), calls: vec![("shell".into(), wait)] },
        Answer::text("It is **done**.\u{1b}]0;pwned\u{7}"),
        Answer::Hangs,
    ]);
    let terminal = Terminal::open(&broker).await;
    terminal.keys(&["hllo", "Left", "Left", "Left", "e", "Enter"]);
    assert!(
        terminal.shows("shell: until").await.contains("Let me look."),
        "text streams before the turn ends"
    );
    std::fs::write(broker.workspace("main").join("go"), "").unwrap();
    terminal.shows("It is done.").await;
    terminal.prompt().await;
    assert!(
        !terminal.screen().contains("shell: until")
            && terminal.tmux(&["capture-pane", "-p", "-e"]).contains("\u{1b}[1mdone")
    );
    assert!(!terminal.tmux(&["display-message", "-p", "#{pane_title}"]).contains("pwned"));

    terminal.keys(&["Up", "Enter"]);
    assert_eq!(terminal.shows("thinking").await.matches("› hello").count(), 2, "history");
    terminal.keys(&["C-c"]);
    terminal.shows("Stopped.").await;
    terminal.prompt().await;
    terminal.keys(&["C-d"]);
    terminal.shows("exit 0").await;
}

#[tokio::test]
#[ignore = "needs tmux"]
async fn a_card_appears_above_the_prompt_and_is_answered_by_typing() {
    let broker = Broker::start("").await;
    broker.ncl("roles revoke --user http:admin --role admin").await;
    let terminal = Terminal::open(&broker).await;
    broker.post(serde_json::json!({ "chat": "eve", "sender": "eve", "text": "hello", "direct": true })).await;
    terminal.shows("A new direct chat wants an agent").await;
    terminal.keys(&["Connect to main", "Enter"]);
    terminal.shows("Approved").await;
    broker.heard("eve", "hello").await;
}
